"""Who plays what next: OMLE, the papers' other learners, and baselines."""

from omle_jax.learners.baselines import EpsilonGreedy, Greedy, PosteriorSampling, UniformThenCommit
from omle_jax.learners.deterministic import Deterministic
from omle_jax.learners.omle import OMLE
from omle_jax.learners.oom_ucb import OOMUCB
from omle_jax.learners.protocol import Proposal, Recommendation
from omle_jax.learners.wrappers import Boosted, ExploreThenCommit

__all__ = [
    "OMLE",
    "OOMUCB",
    "Boosted",
    "Deterministic",
    "EpsilonGreedy",
    "ExploreThenCommit",
    "Greedy",
    "PosteriorSampling",
    "Proposal",
    "Recommendation",
    "UniformThenCommit",
]
