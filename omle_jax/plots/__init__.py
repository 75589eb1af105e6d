"""Figures. Each function draws on `ax`, or on a new figure, and returns the matplotlib axes."""

from omle_jax.plots.curves import fit_progress, optimism
from omle_jax.plots.graph import policy
from omle_jax.plots.heat_maps import beliefs, emission, transition
from omle_jax.plots.learning_curves import regret, returns
from omle_jax.plots.sequences import state_shares, states
from omle_jax.plots.values import value

__all__ = [
    "beliefs",
    "emission",
    "fit_progress",
    "optimism",
    "policy",
    "regret",
    "returns",
    "state_shares",
    "states",
    "transition",
    "value",
]
