"""Other tools' files: `.POMDP` models and tables of episodes."""
