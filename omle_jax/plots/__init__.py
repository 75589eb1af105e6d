"""Figures. Each function draws on `ax`, or on a new figure, and returns the matplotlib axes."""

from omle_jax.plots.curves import fit_progress, optimism, regret, returns
from omle_jax.plots.heat_maps import beliefs, emission, transition
from omle_jax.plots.policies import policy, value
from omle_jax.plots.sequences import series, state_shares, states

__all__ = [
    "beliefs",
    "emission",
    "fit_progress",
    "optimism",
    "policy",
    "regret",
    "returns",
    "series",
    "state_shares",
    "states",
    "transition",
    "value",
]
