"""Models whose states are clones of an observation, told apart by what is remembered."""
