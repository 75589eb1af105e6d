"""Logs as tables. `reader.py` is the place to start.

A file becomes `columns` (`sources`), whose rows are put in order of episode and step (`steps`),
and whose `cells` then become labels and numbers.
"""
