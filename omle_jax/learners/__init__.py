"""Who plays what next: OMLE, the papers' other learners, and baselines."""
