"""A training loop of a user's own, over a learner's four steps."""

import jax

from omle_jax.data.episodes import Episodes
from omle_jax.environments.environment import open_environment


def run_learner(env, learner, episodes, seed=0, stop=None, **settings):
    """The last state, the episodes and the proposals. `stop` ends the run before its budget."""
    source = open_environment(env, episodes=episodes, **settings)
    state = learner.init(source.task, key=jax.random.key(seed))
    left, rounds, proposals = stop or episodes, [], []
    while left:
        proposal, state = learner.propose(state)
        played = []
        for policy, count in zip(proposal.policies, proposal.episodes, strict=True):
            if left:
                key = jax.random.fold_in(jax.random.key(seed), left)
                source.play(policy, min(count, left), key, played)
                left -= len(played[-1])
        rounds.append(Episodes.join(played))
        proposals.append(proposal)
        state = learner.observe(state, rounds[-1])
    return state, Episodes.join(rounds), proposals
