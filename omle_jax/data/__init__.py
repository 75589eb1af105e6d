"""Episodes: what was done and seen, padded or end to end."""
