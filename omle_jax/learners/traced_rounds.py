"""A learner's round as the loop of `train` takes it, with `states` or without."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from omle_jax.base.arrays import choose, replaced
from omle_jax.data.episodes import Episodes
from omle_jax.environments.simulator import Trajectory
from omle_jax.families.base import Family
from omle_jax.inference.batch import Batch
from omle_jax.inference.encoding import encode
from omle_jax.learners import round as told
from omle_jax.memory import export, round as found, symbols
from omle_jax.memory.sizes import Sizes
from omle_jax.memory.steps import Log, World, log_of
from omle_jax.model.policy import Policy, in_spaces
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import nearest_reward
from omle_jax.model.task import Task, paid_by, returns_of
from omle_jax.planning.evaluation import Controller
from omle_jax.planning.point_based import as_policy
from omle_jax.search.ascent import Objective


def as_episodes(played: Trajectory, task: Task) -> Episodes:
    """Stacked trajectories as `Episodes`."""
    columns = *played[:2], played.steps, played.ending, task.spaces, played.rewards
    return Episodes(*columns, masks=played.masks)


class Told(eqx.Module):
    """With `states` or `family`. The state is the memory, the decision and a mixture's parts."""

    learner: Any
    family: Family
    objective: Objective
    final_refits: ClassVar[int] = told.FINAL_REFITS

    def rows(self, task: Task) -> int:
        """The episodes that there is room for."""
        total = task.episodes or 0
        return total + -total % (1 if task.mesh is None else task.mesh.size)

    def start(self, task: Task, key: Array) -> Any:
        """The state before any episode, which plays uniformly."""
        memory = told.first_memory(self.family, jax.random.bits(key, (2,), jnp.uint32))
        blank, kept = told.blank_decision(self.learner, self.family, self.objective), None
        if getattr(self.learner, "mixture", False):
            count = self._most_rounds(task.episodes or 0)
            kept = jax.tree.map(lambda leaf: jnp.stack([leaf] * count), blank.policy)
        return memory, blank, kept

    def policies(self, task: Task, state: Any) -> tuple[Policy, dict[str, Any]]:
        """The round's policies, stacked, and its metrics. They differ only in `action_probs`."""
        plan, metrics = state[1].policy, state[1].metrics

        def with_tail(switch: Any) -> Policy:
            probs = plan.action_probs
            probs = choose(np.arange(task.horizon) < switch, probs, 1 / probs.shape[-1] + 0 * probs)
            policy = as_policy(plan._replace(action_probs=probs), self.family.seen_template.spaces)
            return in_spaces(policy, task.spaces)

        return jax.vmap(with_tail)(np.asarray(self.learner.switches(task.horizon))), metrics

    def turn(self, task: Task, state: Any, size: Array, number: Array) -> Any:
        """Which policy plays an episode of the round."""
        count = len(self.learner.switches(task.horizon))
        return number // jnp.maximum(size // count, 1) % count if count > 1 else 0

    def decide(
        self, task: Task, state: Any, episodes: Trajectory, played: Array, rounds: Array
    ) -> tuple[Any, Array]:
        """The state after a round, and the size of the next."""
        (memory, last, kept), learner, family = state, self.learner, self.family
        kept = kept and jax.tree.map(lambda old, new: old.at[rounds].set(new), kept, last.policy)
        weights = (jnp.arange(self.rows(task)) < played).astype(family.origin.dtype)
        coded = encode(as_episodes(episodes, task), family.seen_template)
        batch = Batch(coded, weights, True, task.mesh)
        beta, exploring = learner.radius(task, family, played), played != task.episodes
        decision, memory = told.decide(
            learner, family, self.objective, memory, batch, played, beta, exploring
        )
        returns = self.objective.in_mapped_units(returns_of(task, *episodes[:3]))
        size = learner.round_size(decision.values, returns, played)
        count = len(learner.switches(task.horizon))
        return (memory, decision, kept), jnp.maximum(size // count, 1) * count

    def result(
        self, task: Task, state: Any, episodes: Trajectory, rounds: Array
    ) -> tuple[Policy, POMDP]:
        """The recommendation. `rounds` has each episode's."""
        memory, decision, kept = state
        plan = decision.policy if kept is None else _mixture(kept, rounds)
        fitted = replaced(self.family, structure=memory.structure).model(decision.parameters)
        return as_policy(plan, self.family.seen_template.spaces), self.objective.task(fitted)

    def _most_rounds(self, total: int) -> int:
        played, count = 1, 1
        while played < total:
            # Halved, since a round is cut to a whole number of episodes for each of its policies.
            played += max(int(self.learner.rules.shortest * self.learner.growth * played / 2), 1)
            count += 1
        return count


def _mixture(policies: Controller, episode_rounds: Array) -> Controller:
    """The policy of an episode drawn uniformly from those after the first round."""
    count, _, nodes = policies.action_probs.shape[:3]
    weights = jnp.bincount(episode_rounds - 1, length=count).astype(policies.weights.dtype)
    weights = weights.at[0].set(len(episode_rounds) == 1)
    first = nodes * np.arange(count, dtype=np.int32)
    return Controller(
        weights / weights.sum(),
        policies.opening[:, 0] + first[:, None],
        jnp.concatenate(policies.action_probs, 1),
        jnp.concatenate(policies.successor + first.reshape(-1, 1, 1, 1, 1), 1),
    )


class Found(eqx.Module):
    """The same steps without them. An observation's symbol is its index, and one more is none."""

    learner: Any
    sizes: Sizes = eqx.field(static=True)
    final_refits: ClassVar[int] = 1

    def rows(self, task: Task) -> int:
        return self.sizes.episodes

    def start(self, task: Task, key: Array) -> Any:
        memory = found.first_memory(self.sizes, jax.random.bits(key, (), jnp.uint32))
        return memory, found.blank_decision(self.sizes)

    def policies(self, task: Task, state: Any) -> tuple[Policy, dict[str, Any]]:
        uniform = np.full(len(task.spaces.actions), 1 / len(task.spaces.actions))
        metrics = {name: state[1].metrics[name] for name in self.learner.columns}
        return jax.vmap(self._policy, (None, None, 0, None))(
            task, state, state[1].probs, uniform
        ), metrics

    def turn(self, task: Task, state: Any, size: Array, number: Array) -> Any:
        return (number >= state[1].counts[0]).astype(jnp.int32)

    def decide(
        self, task: Task, state: Any, episodes: Trajectory, played: Array, rounds: Array
    ) -> tuple[Any, Array]:
        sizes, rules, last = self.sizes, self.learner.memory_rules, played == task.episodes
        settings = self.learner.settings(task, played, task.episodes, last)
        log = self._log(task, episodes, played)
        fitted, memory = found.refitted(sizes, rules, log, self._world(task), state[0], settings)
        decision, memory = found.decided(sizes, rules, fitted, memory, settings)
        return (memory, decision), decision.counts.sum(dtype=jnp.int32)

    def result(
        self, task: Task, state: Any, episodes: Trajectory, rounds: Array
    ) -> tuple[Policy, POMDP]:
        decision, actions = state[1], jnp.eye(self.sizes.actions, len(task.spaces.actions))
        policy = self._policy(task, state, actions[decision.best], actions[decision.best[0]])
        # Its size is fixed, so its states are not merged, and the rarest share one.
        codes, count = (
            decision.states[: len(rounds), : task.horizon + 1],
            2 * max(self.sizes.states, len(task.spaces.observations) + 1),
        )
        inside = np.arange(task.horizon + 1)[None] <= episodes.steps[:, None]
        taken, rewards = (
            jnp.pad(own, [(0, 0), (1, 0)]) for own in (episodes.actions.clip(0), episodes.rewards)
        )
        paid = nearest_reward(rewards, task.spaces.rewards)[0] if task.spaces.rewards else 0 * taken
        spaces, ended = dataclasses.replace(task.spaces, ends=True), inside & (codes < 0)
        moves, codes = (
            export.by_move(count, spaces),
            jnp.where(
                ended,
                -2 - episodes.observations,
                export.with_blanks(task, codes, episodes.observations),
            ),
        )
        states = export.commonest(codes, inside, count - 1)
        if not moves:
            states = export.commonest(states * spaces.symbol_shape[1] + paid, inside, count - 1)
        steps = episodes.observations, taken, paid, ended
        return policy, export.as_model(task, spaces, states, count, steps, moves)

    def _policy(self, task: Task, state: Any, probs: Array, lost: Any) -> Policy:
        spaces, values = task.spaces, task.spaces.rewards
        bins = None if values is None else export.bins_of(values, state[0].vocabulary.rewards)
        own = np.arange(len(spaces.observations) + 1)
        tables = export.controller(self.sizes, state[1].links, len(spaces.actions), own, bins)
        return export.as_policy(task, tables, probs, lost, spaces)

    def _world(self, task: Task) -> World:
        parts = symbols.parts_of([*task.spaces.observations, None])
        return symbols.world_of(task, self.sizes, parts, symbols.prices_of(task))

    def _log(self, task: Task, episodes: Trajectory, played: Array) -> Log:
        seen, rewards = episodes.observations, episodes.rewards
        if task.reward is not None:
            prices = jnp.asarray(symbols.prices_of(task))
            rewards = (paid_by(task.reward, seen) - prices[seen])[:, 1:]
        seen %= len(task.spaces.observations) + 1
        return log_of(self.sizes, as_episodes(episodes, task), seen, rewards, played)


Rounds = Told | Found
