"""The weights of a round's rules. benchmarks/finding_ablation.py takes each out."""

from typing import Any, NamedTuple


class Rules(NamedTuple):
    """Pay is scaled to a range of 1, and evidence is in nats.

    Attributes:
        matters: The prior log odds that a register matters to a context.
        size_cost: What a register pays for the square root of the nodes that it adds.
        effect: The share of a symbol's entropy that a register must explain.
        novelty: The weight, in a register's claim to a trial, of values that are untested.
        cues: The share of a near trial's candidates that hold what chance last showed. Other
            searches draw a quarter as many.
        tenure: The nats an episode that a register has beside soft states, once it has a place and
            tells of a reward. Playing it well takes away the failures that would speak for it.
        sharing: The counts that a soft state's row borrows from its other rows during a fit.
        momentum: Whether a fit has any.
        starts: New starts for the soft states whenever all members are refitted.
        variations: Merges and splits that are then tried, at least.
        occam: The share of their Occam penalty that soft states pay. The whole would choose the
            likeliest model, which has too few states to act well.
        spare: What they gain for the logarithm of their number, so that a small model has a few
            states to spare.
        explains: The log-likelihood that soft states must add to that of registers alone.
        veto: How much worse than those they may predict the rewards, beyond a fifth.
        impatience: The share of pay that a plan loses by waiting a whole horizon. It makes one
            policy serve every step.
        clock: What a plan must gain by counting its steps, which makes it larger.
        errors: Whether to correct values for the distance between a belief and its node.
        caution: The standard errors that the fit's plan takes off each row's value.
        margin: What a branch that was never shown pays beyond the best reward.
        reach: The most by which a far round multiplies that, so that a costly action is tried too.
        untried: The priority of a row that was never tried, for each step of the horizon. It must
            repay a way there on which every step pays the least.
        mix: The share of uniform actions where a row is all but unknown.
        warmth: What near-greedy play may lose in episode n, times √n.
        trials: The share of rounds that are trials, while they are cheap.
        far: The share of rounds that hope for outcomes better than any shown. The near ones
            hope only that memory tells when the best known outcome will come.
        skip: A trial is dropped if it hopes for less than this share of what trials usually do.
        again: The chance that one that hopes for more is repeated.
        proof: The most nats that a register gets for a trial that keeps paying.
        persistence: The least share of a round that a full hope gets in episode n, times √n.
        stray: The uniform actions in each of those episodes, which would otherwise all be alike.
        credit: What trials may lose in episode n, times √n.
        doubt: The deviations of the return that make a difference notable. Rounds are short while
            returns fall so far below their promise, and a trial that promises so much is played.
        haste: What a round that falls so short adds to the impatience. A wrong model promises most
            for long plans, such as waiting for luck that never comes.
    """

    matters: Any = -2.2
    size_cost: Any = 1.0
    effect: Any = 0.1
    novelty: Any = 2.0
    cues: Any = 0.6
    tenure: Any = 0.02
    sharing: Any = 10.0
    momentum: Any = 1.0
    starts: Any = 1.0
    variations: Any = 3.0
    occam: Any = 0.7
    spare: Any = 12.0
    explains: Any = 3.0
    veto: Any = 10.0
    impatience: Any = 0.3
    clock: Any = 0.003
    errors: Any = 1.0
    caution: Any = 0.5
    margin: Any = 0.2
    reach: Any = 10.0
    untried: Any = 1.5
    mix: Any = 0.5
    warmth: Any = 0.3
    trials: Any = 0.7
    far: Any = 0.5
    skip: Any = 0.5
    again: Any = 0.8
    proof: Any = 20.0
    persistence: Any = 3.0
    stray: Any = 1.0
    credit: Any = 0.4
    doubt: Any = 0.3
    haste: Any = 0.25
