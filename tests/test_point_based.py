import jax
import numpy as np
import pytest

import omle_jax as om
from omle_jax.model.core import emitting
from omle_jax.model.dynamics import dynamics
from omle_jax.planning import point_based

KEY = jax.random.key(0)
hedged_plan = jax.jit(point_based.hedged_plan, static_argnums=2)


def planned(initial, flip, rewards):
    """The policy for a coin that is shown, and turns over by chance. Naming it pays 1."""
    moves = [[[1 - flip, flip], [flip, 1 - flip]]] * 2
    coin = om.POMDP(initial, moves, np.eye(2), hidden_reward=np.eye(2), horizon=2)
    model = emitting(coin, rewards)
    process, count = dynamics(model), model.spaces.symbol_shape[1]
    plan, values = hedged_plan(process, process, count, np.array(0.02), np.array(-np.inf), KEY)
    policy = point_based.as_policy(plan, model.spaces)
    np.testing.assert_allclose([*values, om.evaluate(model, policy)], 2, rtol=1e-5)
    return policy


@pytest.mark.parametrize("likelier", [0, 1])
@pytest.mark.parametrize("flip", [0.1, 0.9])
def test_a_missing_observation_leaves_the_belief_that_the_past_gives(likelier, flip):
    policy = planned(0.2 + 0.6 * np.eye(2)[likelier], flip, None)
    assert policy.act(policy.start(), None)[0] == likelier
    for side in 0, 1:
        named, node = policy.act(policy.start(), side)
        assert (named, policy.act(node, None)[0]) == (side, side ^ (flip > 0.5))


@pytest.mark.parametrize("likelier", [0, 1])
def test_a_reward_is_still_read_where_the_observation_is_missing(likelier):
    policy = planned(0.2 + 0.6 * np.eye(2)[likelier], 0.1, (0.0, 1.0))
    named, node = policy.act(policy.start(), None)
    assert named == likelier
    assert [policy.act(node, None, reward=paid)[0] for paid in (1, 0)] == [named, 1 - named]
