"""`fit` and `learn` as people call them, with progress and checkpoints attached."""
