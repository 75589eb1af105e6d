"""Cheap learners and a faulty environment, for tests of what surrounds a learner."""

import dataclasses

import gymnasium
import jax
import numpy as np

import omle_jax as om


@dataclasses.dataclass(frozen=True)
class Bandit:
    """Repeats one action an episode: the best so far, and one drawn with its key.

    It changes its state in place, as users' learners do.
    """

    each: int = 2

    def init(self, task, *, key):
        return {"task": task, "key": key, "totals": np.zeros(len(task.spaces.actions)), "n": 0}

    def propose(self, state):
        state["n"] += 1
        rng = np.random.default_rng([*jax.random.key_data(state["key"]).tolist(), state["n"]])
        drawn = self._always(state, rng.integers(len(state["totals"])))
        metrics = {"drawn": rng.random(), "unknown": float("nan"), "n": np.int32(state["n"])}
        policies = [self.recommend(state).policy, drawn]
        return om.learners.Proposal(policies, [self.each] * 2, metrics), state

    def observe(self, state, episodes):
        np.add.at(state["totals"], episodes.actions[:, 0], episodes.rewards.sum(1) - 0.1)
        return state

    def recommend(self, state):
        return om.learners.Recommendation(self._always(state, state["totals"].argmax()))

    def _always(self, state, action):
        task = state["task"]
        uniform = om.Policy.uniform(task.spaces, task.horizon)
        probs = 0 * uniform.action_probs + (np.arange(len(task.spaces.actions)) == action)
        return dataclasses.replace(uniform, action_probs=probs)


class Memory(dict):
    """A user's own class, which a checkpoint cannot hold."""


class PrivateBandit(Bandit):
    def init(self, task, *, key):
        return Memory(super().init(task, key=key))


class Failing(gymnasium.Wrapper):
    """Raises `error` in place of starting episode number `at`, from 0."""

    def __init__(self, env, at, error):
        super().__init__(env)
        self.at, self.error, self.started = at, error, 0

    def reset(self, **options):
        if self.started == self.at:
            raise self.error
        self.started += 1
        return super().reset(**options)


def stop_at(round, error=KeyboardInterrupt):
    """A callback that raises after one round."""

    def callback(metrics):
        if metrics["round"] == round:
            raise error

    return callback


def assert_same_run(one, other):
    np.testing.assert_equal(list(one.history), list(other.history))
    assert one.value == other.value
    for name in ("data", "policy", "model"):
        np.testing.assert_equal(
            *(jax.device_get(jax.tree.leaves(getattr(run, name))) for run in (one, other))
        )
