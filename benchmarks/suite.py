"""The problems of the learning benchmark. Only their facts differ; no learner is tuned to one."""

import dataclasses
from collections.abc import Callable

import omle_jax as om
from omle_jax.cli.choices import make_learner, model_class

TRAINED = ["omle", "greedy", "epsilon-greedy", "posterior-sampling"]
LIKELIHOOD_LEARNERS = [*TRAINED, "uniform-then-commit"]
PUBLIC = ["paint.95", "shuttle.95", "cheese.95", "tmaze5", "network"]


@dataclasses.dataclass(frozen=True)
class Case:
    """A problem drawn from a key, its budget, and the facts that `model_class` does not choose."""

    build: Callable
    episodes: int
    facts: dict = dataclasses.field(default_factory=dict)
    slack: float = 0.01  # how far below the optimum a round may be and still count as optimistic
    others: tuple = ()
    only: tuple = ()

    @property
    def learners(self):
        return list(self.only) or [*LIKELIHOOD_LEARNERS, *self.others]

    def learner(self, name, model):
        facts = {key: value for key, value in self.facts.items() if key != "xi"}
        return make_learner(name, **model_class(model, **facts), xi=self.facts.get("xi"))


def cases(folder=None):
    """By name. With a `folder` of .POMDP files, the public models too."""
    p, lock = om.problems, {"alpha": 0.25}
    found = {
        "lock-7": Case(lambda key: p.revealing_lock(7, key=key), 600, lock),
        "lock-12": Case(lambda key: p.revealing_lock(12, key=key), 1000, lock),
        "tiger": Case(lambda key: p.tiger(10), 300, {"alpha": 1.0}, slack=0.1),
        "river-swim": Case(lambda key: p.river_swim(), 200, slack=0.1),
        "random-overcomplete": Case(
            lambda key: p.random_overcomplete(key=key),
            3000,
            {"alpha": 0.2, "window": 2},
            others=("explore-then-commit",),
        ),
        "random-deterministic": Case(
            lambda key: p.random_deterministic(key=key),
            100_000,
            {"xi": 0.5},
            only=("deterministic",),
        ),
        "random-revealing": Case(
            lambda key: p.random_revealing(key=key),
            3000,
            {"alpha": 0.25},
            others=("oom-ucb", "boosted"),
        ),
        "lock-2": Case(
            lambda key: p.revealing_lock(2, actions=2, alpha=0.45, key=key),
            6000,
            {"alpha": 0.4},
            only=("omle", "oom-ucb"),
        ),
        "multistep-lock": Case(lambda key: p.multistep_lock(key=key), 200),
        "blind-lock": Case(lambda key: p.blind_lock(key=key), 200),
        "overcomplete-lock": Case(lambda key: p.overcomplete_lock(key=key), 200),
        "undercomplete-lock": Case(lambda key: p.undercomplete_lock(key=key), 200),
    }
    for name in PUBLIC if folder else ():
        path = folder / f"{name}.POMDP"
        found[name] = Case(lambda key, path=path: om.read_pomdp(path, horizon=10, discount=1), 300)
    return found


def quick_cases():
    """One small problem that every learner can run."""
    case = Case(
        lambda key: om.problems.revealing_lock(2, actions=2, alpha=0.45, key=key),
        60,
        {"alpha": 0.4, "xi": 0.6},
        others=("explore-then-commit", "boosted", "oom-ucb", "deterministic"),
    )
    return {"lock-2": case}
