"""A model and episodes in: likelihoods, expected counts and beliefs out."""
