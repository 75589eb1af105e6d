"""A model in: a policy, its exact value and an upper bound out."""
