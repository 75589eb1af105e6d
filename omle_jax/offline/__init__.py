"""What a fixed log supports: fits, intervals, and optimistic or cautious policies."""
