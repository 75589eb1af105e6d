"""The learners by their command-line names."""

from typing import Any

# The value of --states that has the learner find them.
AUTO = "auto"
MODEL_CLASS = ("states", "alpha", "window", "stationary", "emission_given")
# Each learner's class in `omle_jax.learners`, and the settings that it takes.
LEARNERS = {
    "omle": ("OMLE", (*MODEL_CLASS, "beta")),
    "greedy": ("Greedy", MODEL_CLASS),
    "epsilon-greedy": ("EpsilonGreedy", MODEL_CLASS),
    "posterior-sampling": ("PosteriorSampling", MODEL_CLASS),
    "uniform-then-commit": ("UniformThenCommit", MODEL_CLASS),
    "explore-then-commit": ("ExploreThenCommit", (*MODEL_CLASS, "beta")),
    "boosted": ("Boosted", (*MODEL_CLASS, "beta")),
    "deterministic": ("Deterministic", ("xi",)),
    "oom-ucb": ("OOMUCB", ("states", "alpha", "stationary")),
}


def settings_of(name: str) -> tuple[str, ...]:
    """The settings that the learner of this name takes."""
    if name not in LEARNERS:
        raise ValueError(f"there is no learner {name!r}; the learners are {', '.join(LEARNERS)}")
    return LEARNERS[name][1]


def make_learner(name: str, **settings: Any) -> Any:
    """The learner of this name, with those of the settings that it takes."""
    from omle_jax import learners

    taken: dict[str, Any] = {key: settings.get(key) for key in settings_of(name)}
    taken = {key: value for key, value in taken.items() if value not in (None, AUTO)}
    kind = getattr(learners, LEARNERS[name][0])
    wraps = name in ("explore-then-commit", "boosted")
    return kind(learners.OMLE(**taken)) if wraps else kind(**taken)
