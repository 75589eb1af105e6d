"""A whole run as one pure function: play, decide, and again until the episodes are spent."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omle_jax.base.arrays import choose, replaced, take
from omle_jax.base.compilation import quick_jit, with_one_vmap
from omle_jax.base.display import Summarised
from omle_jax.data.episodes import Episodes
from omle_jax.environments.simulator import Trajectory, rollout
from omle_jax.families.base import Family
from omle_jax.inference.batch import Batch
from omle_jax.inference.encoding import encode
from omle_jax.learners import round as rounds
from omle_jax.learners.likelihood_based import LikelihoodLearner
from omle_jax.model.core import emitting
from omle_jax.model.policy import Policy, in_spaces
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task, returns_of
from omle_jax.planning.evaluation import Controller, evaluate
from omle_jax.planning.point_based import as_policy
from omle_jax.search.ascent import Objective


class Trained(Summarised, eqx.Module):
    """What `train` returns. Under `vmap`, every array has the mapped axis in front.

    Attributes:
        returns: `[episodes]`, each episode's discounted return. It is NaN where a `JaxEnv` left
            its spaces or paid other than was declared.
        policy: The recommended policy.
        model: The best-fitting model.
        value: The policy's exact expected return, if the environment is a model; else None.
        data: The episodes.
        metrics: For each episode, its `round`, from 1, and the learner's columns of `learn`'s
            history. If the environment is a model, also the exact `value` of what was played.
    """

    returns: Float[Array, "*runs episodes"]
    policy: Policy
    model: POMDP
    value: Float[Array, "*runs"] | None
    data: Episodes
    metrics: dict[str, Float[Array, "*runs episodes"]]

    def _facts(self) -> dict[str, Any]:
        *runs, episodes = self.returns.shape
        known = not isinstance(self.returns, jax.core.Tracer)
        return {
            "runs": int(np.prod(runs)) if runs else None,
            "episodes": episodes,
            "mean return": float(np.mean(self.returns)) if known else None,
            "policy's value": float(np.mean(self.value))
            if known and self.value is not None
            else None,
        }


class Progress(NamedTuple):
    """Where a run stands. The arrays by episode are filled up to `played`.

    Attributes:
        decision: What to play next, for `size` episodes.
        episodes, metrics: A stacked `Trajectory`, and the columns of `Trained.metrics`.
        policies: For a mixture, every round's controller.
    """

    memory: rounds.Memory
    decision: rounds.Decision
    size: Array
    played: Array
    rounds: Array
    refits: Array
    episodes: Any = None
    metrics: Any = None
    policies: Any = None


@quick_jit
@with_one_vmap
def run(
    env: Any,
    task: Task,
    learner: LikelihoodLearner,
    family: Family,
    objective: Objective,
    key: Array,
) -> Trained:
    """Play the task's episodes in a POMDP or a `JaxEnv`."""
    assert task.episodes is not None
    total, switches = task.episodes, np.asarray(learner.switches(task.horizon))
    seen = emitting(family.template, family.rewards)
    most = min(max(int(learner.growth * total) + 1, len(switches)), total)
    rows = total + -total % (1 if task.mesh is None else task.mesh.size)
    learner_key, play_key = jax.random.split(key)

    def with_tail(plan: Controller, switch: Any) -> Policy:
        probs = plan.action_probs
        probs = choose(np.arange(task.horizon) < switch, probs, 1 / probs.shape[-1] + 0 * probs)
        return in_spaces(as_policy(plan._replace(action_probs=probs), seen.spaces), task.spaces)

    def play(now: Progress) -> tuple[Trajectory, dict[str, Array]]:
        """A round's episodes and their metrics, for as many as a round can have."""
        share: Any = np.arange(most) // jnp.maximum(now.size // len(switches), 1) % len(switches)
        policies = jax.vmap(with_tail, (None, 0))(now.decision.policy, switches)
        keys = jax.random.split(jax.random.fold_in(play_key, now.rounds), most)
        share = share if len(switches) > 1 else None

        def episode(index: Any, key: Array) -> Trajectory:
            return rollout(env, take(policies, 0 if index is None else index), task.horizon, key)

        metrics = {**now.decision.metrics, "round": now.rounds + 1}
        if isinstance(env, POMDP):
            values = jax.vmap(evaluate, (None, 0))(env, policies)
            metrics["value"] = values[0 if share is None else share]
        metrics = {name: jnp.broadcast_to(value, most) for name, value in metrics.items()}
        return jax.vmap(episode)(share, keys), metrics

    def decide(memory: rounds.Memory, data: Episodes, played: Array) -> tuple:
        weights = (jnp.arange(rows) < played).astype(family.origin.dtype)
        batch = Batch(encode(data, seen), weights, True, task.mesh)
        try:
            beta = learner.radius(task, family, played)
        except jax.errors.JAXTypeError as error:
            raise ValueError(
                "train traces the function beta, so write it with jax.numpy, or use learn"
            ) from error
        return rounds.decide(
            learner, family, objective, memory, batch, played, beta, played < total
        )

    def step(now: Progress) -> Progress:
        """One round. After the last episode, it only refits."""
        place = jnp.arange(rows) - now.played
        new = take(play(now), jnp.clip(place, 0, most - 1))
        episodes, metrics = choose(
            (place >= 0) & (place < now.size), new, (now.episodes, now.metrics)
        )
        played, data = now.played + now.size, _as_episodes(episodes, task)
        policies = now.policies and jax.tree.map(
            lambda kept, new: kept.at[now.rounds].set(new), now.policies, now.decision.policy
        )
        decision, memory = decide(now.memory, data, played)
        returns = objective.in_mapped_units(returns_of(task, *episodes[:3]))
        size = learner.round_size(decision.values, returns, played)
        size = jnp.minimum(jnp.maximum(size // len(switches), 1) * len(switches), total - played)
        return Progress(
            memory, decision, size, played, now.rounds + 1, now.refits + (played == total),
            episodes, metrics, policies,
        )  # fmt: skip

    def by_episode(like: Any) -> Array:
        return jnp.zeros((rows, *like.shape[1:]), like.dtype)

    memory = rounds.first_memory(family, jax.random.bits(learner_key, (2,), jnp.uint32))
    zero, blank = jnp.int32(0), rounds.blank_decision(learner, family, objective)
    # With no data every policy is as good as any other, so the first episode is uniform.
    start = Progress(memory, blank, zero + 1, played=zero, rounds=zero, refits=zero)
    episodes, metrics = jax.tree.map(by_episode, jax.eval_shape(play, start))
    policies = None
    if getattr(learner, "mixture", False):
        count = _most_rounds(learner, total)
        policies = jax.tree.map(lambda leaf: jnp.stack([leaf] * count), start.decision.policy)
    start = start._replace(episodes=episodes, metrics=metrics, policies=policies)
    end = jax.lax.while_loop(lambda now: now.refits < rounds.FINAL_REFITS, step, start)

    episodes, metrics = take((end.episodes, end.metrics), slice(total))
    plan = end.decision.policy if policies is None else _mixture(end.policies, metrics["round"])
    policy, data = as_policy(plan, seen.spaces), _as_episodes(episodes, task)
    fitted = replaced(family, structure=end.memory.structure).model(end.decision.parameters)
    value = evaluate(env, policy) if isinstance(env, POMDP) else None
    return Trained(
        returns_of(task, *episodes[:3]), policy, objective.task(fitted), value, data, metrics
    )


def _as_episodes(played: Trajectory, task: Task) -> Episodes:
    return Episodes(*played[:2], played.steps, played.ending, task.spaces, played.rewards)


def _most_rounds(learner: LikelihoodLearner, total: int) -> int:
    played, count = 1, 1
    while played < total:
        # Halved, since a round is cut to a whole number of episodes for each of its policies.
        played += max(int(learner.rules.shortest * learner.growth * played / 2), 1)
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
