"""The family for an unknown world: a memory of sharp registers and soft hidden states.

`round.py` is the way in. All but `parts.py` and `folding.py` runs under `jit` and `vmap`.
"""
