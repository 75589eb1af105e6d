import dataclasses
import itertools
import math
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import random_model

import omle_jax as om
from omle_jax.base.compilation import quick_jit
from omle_jax.model.policy import in_spaces, then_uniform, unrolled
from omle_jax.model.spaces import Spaces

SPACES = Spaces(("dry", "wet", (1, 2)), ("stay", "go"))
PAYING = Spaces(SPACES.observations, SPACES.actions, (-1.0, 0.1))


@pytest.fixture(scope="module")
def keys():
    return [np.array([0, n], np.uint32) for n in range(600)]


def random_policy(seed, spaces, horizon=3, nodes=4):
    horizon, moves = (1, 1) if horizon == math.inf else (horizon, horizon - 1)
    rng = np.random.default_rng(seed)
    seen, paid, _ = spaces.symbol_shape
    actions = len(spaces.actions)
    return om.Policy(
        np.ones(1),
        rng.integers(nodes, size=(1, seen + 1)),
        np.eye(actions)[rng.integers(actions, size=(horizon, nodes))],
        rng.integers(nodes, size=(moves, nodes, actions, seen + 1, paid)),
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


def scanned(policy, seen, paid, key):
    def step(node, inputs):
        return policy.step(node, inputs[0], reward=inputs[1], key=key)[::-1]

    return jax.lax.scan(step, policy.start(), (seen, paid))[1]


@pytest.mark.parametrize("horizon", [1, 3, math.inf])
def test_step_under_jit_vmap_and_scan_does_what_act_does(horizon):
    policies = [random_policy(seed, PAYING, horizon) for seed in range(20)]
    rng = np.random.default_rng(0)
    seen, paid = rng.integers(-1, 3, (20, 4)), rng.choice(PAYING.rewards, (20, 4))
    paid[:, 0] = 7
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *policies)
    assert stack.horizon == horizon
    taken = quick_jit(jax.vmap(scanned))(stack, seen, paid, None).tolist()
    for policy, indices, rewards, actions in zip(policies, seen, paid, taken, strict=True):
        labels = [(*SPACES.observations, None)[index] for index in indices[: min(horizon, 4)]]
        right = [SPACES.actions.index(action) for action in play(policy, labels, rewards)]
        assert actions == right + [-1] * (4 - len(right))


def test_step_draws_a_controller_once_and_an_action_at_every_step(keys):
    mixture = om.Policy.mixture([om.Policy.from_actions(SPACES, ["go"] * 2), UNIFORM])
    play = quick_jit(jax.vmap(lambda key: scanned(mixture, np.zeros(2, int), None, key)))
    counts = np.bincount(np.asarray(play(np.array(keys))) @ np.array([2, 1]))
    assert (abs(counts - [75, 75, 75, 375]) < 45).all()


def test_an_open_policy_reads_what_it_has_no_label_for():
    spaces = dataclasses.replace(PAYING, open_observations=True, open_rewards=True)
    policy = dataclasses.replace(READING, spaces=spaces)
    wider = Spaces(("fog", "wet"), SPACES.actions, (-0.8, 0.0, 9.0))
    for seen in itertools.product(["fog", "wet"], repeat=3):
        for paid, nearest in zip(wider.rewards, (-1, 0.1, 0.1), strict=True):
            right = play(READING, [None if y == "fog" else y for y in seen], [nearest] * 3)
            assert play(policy, seen, [paid] * 3) == right
            assert play(in_spaces(policy, wider), seen, [paid] * 3) == right


def test_a_masked_actions_probability_goes_to_the_allowed_ones(keys):
    uniform = om.Policy.uniform(Spaces(range(1), range(5)), math.inf)
    policy = dataclasses.replace(uniform, action_probs=np.array([[[0.6, 0.3, 0.1, 0, 0]]]))
    masks = np.array([[0, 1, 1, 1, 0], [0, 0, 0, 1, 1]], np.int8)
    step = jax.vmap(
        lambda key, mask: policy.step(policy.start(), 0, key=key, mask=mask)[0], (0, None)
    )
    step = quick_jit(step)
    for mask, shares in zip(
        masks, np.array([[0, 0.75, 0.25, 0, 0], [0, 0, 0, 0.5, 0.5]]), strict=True
    ):
        acted = [policy.act(policy.start(), 0, key=key, mask=mask)[0] for key in keys]
        for taken in (acted, step(np.array(keys), mask)):
            counts = np.bincount(taken, minlength=5)
            assert (abs(counts - 600 * shares) <= 50 * (shares > 0)).all()
    assert policy.act(policy.start(), 0, mask=masks[1])[0] == 3
    assert policy.act(policy.start(), 0, mask=[False, False, True, True, True])[0] == 2


@pytest.mark.parametrize("nodes", [4, 100])
def test_the_value_for_ever_and_its_gradient_are_those_of_a_long_horizon(nodes):
    model = random_model(0, reward=[0, 1, 5])
    policy = random_policy(0, model.spaces, math.inf, nodes)

    def value_and_grad(policy):
        return quick_jit(jax.value_and_grad(lambda m: om.evaluate(m, policy, discount=0.8)))(model)

    long, for_ever = value_and_grad(unrolled(policy, 80)), value_and_grad(policy)
    for got, right in zip(jax.tree.leaves(for_ever), jax.tree.leaves(long), strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-4, atol=1e-4)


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
        (lambda: jax.jit(lambda y: FIXED.act(FIXED.start(), y))(0), "use policy.step"),
        (lambda: FIXED.act(FIXED.start(), "dry", mask=[1]), "0 or 1 for each of 2 actions"),
        (lambda: FIXED.act(FIXED.start(), "dry", mask=[0, 0]), "step 0: .* allows no action"),
        (lambda: FIXED.step(FIXED.start(), "dry"), "use act for labels"),
        (lambda: FIXED.step(FIXED.start(), 3), "observation 3 is out of range"),
        (lambda: UNIFORM.step(UNIFORM.start(), 0), "stochastic here; pass key="),
        (lambda: scanned(READING, np.zeros(2, int), None, None), "reads rewards; pass reward="),
        (lambda: play(jax.tree.map(lambda x: jnp.stack([x, x]), FIXED), ["dry"]), "a stack of 2"),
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
