"""The long calls as people call them, with progress and checkpoints attached."""
