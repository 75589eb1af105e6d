"""Learn a tabular POMDP from experience and act well in it.

The public names load on first use, so importing the package does not wait for JAX.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "POMDP": "model.pomdp",
    "Episodes": "model.episodes",
    "Policy": "model.policy",
    "SoftmaxFamily": "model.family",
    "Task": "model.task",
    "revealing": "model.revealing",
    "project": "model.projection",
    "observable_operators": "model.operators",
    "align": "model.alignment",
    "log_likelihood": "inference.likelihood",
    "filter_beliefs": "inference.posterior",
    "smooth_beliefs": "inference.posterior",
    "viterbi": "inference.posterior",
    "predict": "inference.posterior",
    "update_belief": "inference.live",
    "plan": "planning.solver",
    "evaluate": "planning.evaluation",
    "simulate": "environments.simulation",
    "read_pomdp": "formats.pomdp_reader",
    "write_pomdp": "formats.pomdp_writer",
    "read_episodes": "formats.tables",
    "fit": "frontend.fitting",
    "choose_states": "estimation.selection",
    "optimistic": "estimation.optimism",
    "value_interval": "estimation.offline",
    "cautious": "estimation.offline",
    "OMLE": "learners.omle",
    "learn": "frontend.learning",
    "save": "storage.archive",
    "load": "storage.archive",
}
_PACKAGES = ("learners", "plots", "problems")

__all__ = [*_HOMES, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
