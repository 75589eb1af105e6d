import itertools
from collections import Counter

import jax
import numpy as np
import pytest
from oracles import random_model

import omle_jax as om
from omle_jax.model.policy import in_spaces, then_uniform
from omle_jax.model.spaces import Spaces

SPACES = Spaces(("dry", "wet", (1, 2)), ("stay", "go"))
PAYING = Spaces(SPACES.observations, SPACES.actions, (-1.0, 0.1))


@pytest.fixture(scope="module")
def keys():
    return [np.array([0, n], np.uint32) for n in range(600)]


def random_policy(seed, spaces, horizon=3, nodes=4):
    rng = np.random.default_rng(seed)
    seen, paid, _ = spaces.symbol_shape
    actions = len(spaces.actions)
    return om.Policy(
        np.ones(1),
        rng.integers(nodes, size=(1, seen + 1)),
        np.eye(actions)[rng.integers(actions, size=(horizon, nodes))],
        rng.integers(nodes, size=(horizon - 1, nodes, actions, seen + 1, paid)),
        spaces,
    )


def play(policy, observations, rewards=(None,) * 3, key=None):
    node, actions = policy.start(), []
    for observation, reward in zip(observations, rewards, strict=False):
        action, node = policy.act(node, observation, reward=reward, key=key)
        actions.append(action)
    return tuple(actions)


def test_a_controller_acts_on_labels():
    # It goes if the last observation was wet or missing; a reward of 0.1 makes it stay.
    by_observation = np.array([0, 1, 0, 1])
    successor = np.tile(np.stack([by_observation, np.zeros(4, int)], -1), (2, 2, 1, 1, 1))
    probs = np.tile(np.eye(2), (3, 1, 1))
    policy = om.Policy(np.ones(1), by_observation[None], probs, successor, PAYING)
    assert play(policy, ["wet", np.array([1, 2]), None], [None, -1, -1]) == ("go", "stay", "go")
    assert play(policy, [None, "wet"], [None, np.float32(0.1)]) == ("go", "stay")


def test_fixed_actions_ignore_what_is_seen():
    policy = om.Policy.from_actions(PAYING, ["go", "go", "stay"])
    assert play(policy, [None, "wet", "dry"]) == ("go", "go", "stay")


def test_uniform_play_is_independent_across_steps_and_repeats_for_a_key(keys):
    policy = om.Policy.uniform(SPACES, 2)
    plays = [play(policy, ["dry"] * 2, key=key) for key in keys]
    # Four standard deviations of a count of 600 draws at 1/4.
    assert all(abs(count - 150) < 43 for count in Counter(plays).values())
    assert plays[:20] == [play(policy, ["dry"] * 2, key=key) for key in keys[:20]]


def test_a_mixture_follows_one_policy_for_a_whole_episode(keys):
    go, stay = (om.Policy.from_actions(SPACES, [action] * 3) for action in ("go", "stay"))
    mixture = om.Policy.mixture([go, om.Policy.mixture([go, stay])])
    counts = Counter(play(mixture, ["dry"] * 3, key=key) for key in keys)
    assert set(counts) == {("go",) * 3, ("stay",) * 3} and abs(counts[("stay",) * 3] - 150) < 43


def test_a_mixtures_value_is_the_mean_of_its_parts():
    model = random_model(0, reward=[0, 1, 5])
    parts = [random_policy(0, model.spaces), om.Policy.uniform(model.spaces, 3)]
    parts.append(random_policy(1, model.spaces, nodes=2))
    mean = np.mean([om.evaluate(model, part) for part in parts])
    np.testing.assert_allclose(om.evaluate(model, om.Policy.mixture(parts)), mean, rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_behaviour_is_the_same_in_reordered_spaces(seed):
    policy = random_policy(seed, PAYING)
    other = in_spaces(policy, Spaces(("wet", "dry"), ("jump", "go", "stay"), (0.1,)))
    for seen in itertools.product(["wet", "dry", None], repeat=3):
        assert play(other, seen, [0.1] * 3) == play(policy, seen, [0.1] * 3)


def test_a_uniform_tail_leaves_the_first_steps_alone():
    policy = then_uniform(om.Policy.from_actions(SPACES, ["go"] * 3), 1)
    assert policy.action_probs[:, 0].tolist() == [[0, 1], [0.5, 0.5], [0.5, 0.5]]


def test_two_policies_of_one_shape_have_one_structure():
    first, second = (jax.tree.structure(random_policy(seed, SPACES)) for seed in (0, 1))
    assert first == second and hash(first) == hash(second)


FIXED, UNIFORM = om.Policy.from_actions(SPACES, ["go"]), om.Policy.uniform(SPACES, 2)
READING = random_policy(0, PAYING)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: play(FIXED, ["dry", "dry"]), "taken all 1 actions of its horizon"),
        (lambda: play(FIXED, ["damp"]), "observation 'damp' is not among"),
        (lambda: FIXED.act("dry", FIXED.start()), "node must come from start"),
        (lambda: play(UNIFORM, ["dry"]), "stochastic here; pass key="),
        (lambda: play(UNIFORM, ["dry"], key=0), "key must be one JAX key"),
        (lambda: play(READING, ["dry"] * 2), "step 1: this policy reads rewards"),
        (lambda: play(READING, ["dry"] * 2, [None, 3]), "reward 3 is not among the declared"),
        (lambda: om.Policy.from_actions(SPACES, ["fly"]), "action 'fly' is not among"),
        (lambda: om.Policy.uniform(SPACES, 0), "horizon must be"),
        (lambda: om.Policy.uniform(random_model(0), 2), r"\.spaces, not a POMDP"),
        (lambda: om.Policy.mixture([]), "at least one policy"),
        (lambda: om.Policy.mixture([FIXED, UNIFORM]), "the same horizon"),
        (lambda: om.Policy.mixture([FIXED, "go"]), "expected a Policy, not a str"),
        (lambda: in_spaces(READING, SPACES), "the policy reads rewards, but the model does not"),
        (lambda: in_spaces(FIXED, Spaces(("fog",), SPACES.actions)), "the observation 'fog'"),
        (lambda: in_spaces(FIXED, Spaces(("dry",), ("go",))), "the action 'stay'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
