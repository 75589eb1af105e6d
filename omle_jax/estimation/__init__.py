"""Searches over models: fitting, and optimism or caution within a confidence set."""
