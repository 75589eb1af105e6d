"""The kinds of model that a search ranges over."""
