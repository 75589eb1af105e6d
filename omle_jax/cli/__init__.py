"""The `omle` command."""
