"""Learn a tabular POMDP from experience and act well in it.

The public names load on first use, so importing the package does not wait for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omle_jax import learners as learners, plots as plots, problems as problems
    from omle_jax.analysis.alignment import align as align
    from omle_jax.analysis.operators import observable_operators as observable_operators
    from omle_jax.analysis.projection import project as project
    from omle_jax.analysis.revealing import revealing as revealing
    from omle_jax.data.episodes import Episodes as Episodes
    from omle_jax.environments.jax_env import JaxEnv as JaxEnv
    from omle_jax.environments.simulation import simulate as simulate
    from omle_jax.formats.policy_writer import write_policy as write_policy
    from omle_jax.formats.pomdp_reader import read_pomdp as read_pomdp
    from omle_jax.formats.pomdp_writer import write_pomdp as write_pomdp
    from omle_jax.formats.tables import read_episodes as read_episodes
    from omle_jax.inference.likelihood import log_likelihood as log_likelihood
    from omle_jax.inference.live import update_belief as update_belief
    from omle_jax.inference.posterior import (
        filter_beliefs as filter_beliefs,
        predict as predict,
        smooth_beliefs as smooth_beliefs,
        viterbi as viterbi,
    )
    from omle_jax.learners.omle import OMLE as OMLE
    from omle_jax.model.family import SoftmaxFamily as SoftmaxFamily
    from omle_jax.model.policy import Policy as Policy
    from omle_jax.model.pomdp import POMDP as POMDP
    from omle_jax.model.task import Task as Task
    from omle_jax.offline.decoding import decode as decode
    from omle_jax.offline.parameter_intervals import parameter_intervals as parameter_intervals
    from omle_jax.planning.evaluation import evaluate as evaluate
    from omle_jax.run.fitting import fit as fit
    from omle_jax.run.learning import learn as learn
    from omle_jax.run.searches import (
        cautious as cautious,
        choose_states as choose_states,
        optimistic as optimistic,
        plan as plan,
        value_interval as value_interval,
    )
    from omle_jax.run.training import train as train
    from omle_jax.storage.archive import load as load, save as save

__version__ = "0.2.0"

_HOMES = {
    "POMDP": "model.pomdp",
    "Episodes": "data.episodes",
    "Policy": "model.policy",
    "SoftmaxFamily": "model.family",
    "Task": "model.task",
    "revealing": "analysis.revealing",
    "project": "analysis.projection",
    "observable_operators": "analysis.operators",
    "align": "analysis.alignment",
    "log_likelihood": "inference.likelihood",
    "filter_beliefs": "inference.posterior",
    "smooth_beliefs": "inference.posterior",
    "viterbi": "inference.posterior",
    "predict": "inference.posterior",
    "update_belief": "inference.live",
    "plan": "run.searches",
    "evaluate": "planning.evaluation",
    "simulate": "environments.simulation",
    "read_pomdp": "formats.pomdp_reader",
    "write_pomdp": "formats.pomdp_writer",
    "write_policy": "formats.policy_writer",
    "read_episodes": "formats.tables",
    "decode": "offline.decoding",
    "fit": "run.fitting",
    "parameter_intervals": "offline.parameter_intervals",
    "choose_states": "run.searches",
    "optimistic": "run.searches",
    "value_interval": "run.searches",
    "cautious": "run.searches",
    "OMLE": "learners.omle",
    "learn": "run.learning",
    "train": "run.training",
    "JaxEnv": "environments.jax_env",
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
