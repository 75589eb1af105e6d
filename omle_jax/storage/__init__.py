"""Saved files: the archive format and the folder of a run."""
