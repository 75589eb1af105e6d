"""Searches over a population of models: the best fit, and the best value near it."""
