"""The constants of a round without `states`."""

from typing import Any, NamedTuple


class Rules(NamedTuple):
    promising: Any = 4.0
    matters: Any = -2.2
    size_cost: Any = 1.0
    most_support: Any = 2.0
    stay: Any = 0.2
    sample: Any = 6000.0
    sharing: Any = 10.0
    momentum: Any = 0.7
    due: Any = 1.3
    challenges: Any = 1.0
    small: Any = 10000.0
    per: Any = 8.0
    skew: Any = 0.5
    cycles: Any = 3.0
    splitting: Any = 0.4
    visible: Any = 0.15
    search: Any = 40000.0
    batches: Any = 4.0
    work: Any = 40000.0
    rough: Any = 10.0
    occam: Any = 1.0
    symmetry: Any = 1.0
    handicap: Any = 2.0
    least: Any = 0.02
    impatience: Any = 0.3
    surprise: Any = 1.0
    margin: Any = 0.2
    lenient: Any = 1.0
    exacta: Any = 1.0
    allow: Any = 0.4
    fine: Any = 10.0
    rare: Any = 0.5
    novelty: Any = 2.0
    ridge: Any = 0.5
    informed: Any = 1.0
    distinct: Any = 0.5
    telling: Any = 4.0
    budget: Any = 0.3
    untried: Any = 1.0
    short: Any = 0.2
    long: Any = 0.6
    kcap: Any = 2.0
    trial: Any = 0.7
    trial_soft: Any = 0.2
    temp: Any = 0.03
    mix: Any = 0.5
    explore: Any = 1.0
    beta: Any = 1.0
    veto: Any = 10.0
    settled: Any = 1e-4
    effect: Any = 0.1
    own: Any = 0.5
    faint: Any = 0.02
    skip: Any = 0.5
    again: Any = 0.8
    idle: Any = 1.0
    explains: Any = 6.0
    pays: Any = 10.0
    x1: Any = 0.4
    x2: Any = 0.0
    x3: Any = 0.0
    x4: Any = 0.0
