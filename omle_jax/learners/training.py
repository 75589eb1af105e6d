"""A whole run as one pure function: play, decide, and again until the episodes are spent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from omle_jax.base.arrays import is_traced, replaced, take
from omle_jax.base.compilation import quick_jit, with_one_vmap
from omle_jax.base.display import Summarised
from omle_jax.data.episodes import Episodes
from omle_jax.environments.simulator import rollout
from omle_jax.learners.traced_rounds import Rounds, as_episodes
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task, returns_of
from omle_jax.planning.evaluation import evaluate

# A round is simulated in batches of this share of the run, so few episodes are thrown away.
_BATCHES = 256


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
        means = {"mean return": self.returns, "policy's value": self.value}
        known = {} if is_traced(self.returns) else means
        return {
            "runs": int(np.prod(runs)) if runs else None,
            "episodes": episodes,
            **{name: float(np.mean(own)) for name, own in known.items() if own is not None},
        }


class Progress(NamedTuple):
    """Where a run stands. The arrays by episode are filled up to `played`.

    Attributes:
        state: The learner's, with what to play next for `size` episodes.
        episodes, metrics: A stacked `Trajectory`, and the columns of `Trained.metrics`.
    """

    state: Any
    size: Array
    played: Array
    rounds: Array
    refits: Array
    episodes: Any = None
    metrics: Any = None


@quick_jit
@with_one_vmap
def run(env: Any, task: Task, rounds: Rounds, key: Array, callback: Callable | None) -> Trained:
    """Play the task's episodes in a POMDP or a `JaxEnv`."""
    assert task.episodes is not None
    total, batch = task.episodes, max(task.episodes // _BATCHES, 1)
    learner_key, play_key = jax.random.split(key)

    def player(now: Progress) -> Callable[[Any], tuple]:
        """From the numbers of some episodes within the round to those, with their metrics."""
        policies, metrics = rounds.policies(task, now.state)
        metrics, values = {**metrics, "round": now.rounds + 1}, None
        if isinstance(env, POMDP):
            values = jax.vmap(evaluate, (None, 0))(env, policies)

        def episode(number: Array) -> tuple:
            turn = rounds.turn(task, now.state, now.size, number)
            key = jax.random.fold_in(play_key, now.played + number)
            own = metrics if values is None else {**metrics, "value": values[turn]}
            # The successors, which are large, are not copied for each episode.
            policy = replaced(take(policies, 0), action_probs=policies.action_probs[turn])
            return rollout(env, policy, task.horizon, key), own

        return jax.vmap(episode)

    def step(now: Progress) -> Progress:
        """One round. After the last episode, it only refits."""
        play = player(now)

        def play_batch(index: Array, kept: tuple) -> tuple:
            numbers = index * batch + np.arange(batch, dtype=np.int32)
            places = jnp.where(numbers < now.size, now.played + numbers, rounds.rows(task))
            return jax.tree.map(
                lambda old, new: old.at[places].set(new, mode="drop"), kept, play(numbers)
            )

        kept = jax.lax.fori_loop(0, -(-now.size // batch), play_batch, (now.episodes, now.metrics))
        played, count = now.played + now.size, now.rounds + (now.size > 0)
        if callback is not None:
            _report(callback, task, kept[0], kept[1], now.played, played)
        state, size = rounds.decide(task, now.state, kept[0], played, now.rounds)
        size, refits = jnp.minimum(size, total - played), now.refits + (played == total)
        return Progress(state, size, played, count, refits, *kept)

    def by_episode(like: Any) -> Array:
        return jnp.zeros((rounds.rows(task), *like.shape[1:]), like.dtype)

    # With no data every policy is as good as any other, so the first episode is uniform.
    zero = jnp.int32(0)
    start = Progress(rounds.start(task, learner_key), zero + 1, zero, zero, zero)
    shapes = jax.eval_shape(lambda now: player(now)(zero[None]), start)
    start = Progress(*start[:5], *jax.tree.map(by_episode, shapes))
    end = jax.lax.while_loop(lambda now: now.refits < rounds.final_refits, step, start)

    episodes, metrics = take((end.episodes, end.metrics), slice(total))
    policy, model = rounds.result(task, end.state, episodes, metrics["round"])
    value = evaluate(env, policy) if isinstance(env, POMDP) else None
    returns = returns_of(task, *episodes[:3])
    return Trained(returns, policy, model, value, as_episodes(episodes, task), metrics)


def _report(
    callback: Callable, task: Task, episodes: Any, metrics: Any, first: Any, end: Any
) -> None:
    """Give the host a round's row, as `learn` has it. A round without episodes has none."""
    returns = returns_of(task, *episodes[:3])
    own = (np.arange(len(returns)) >= first) & (np.arange(len(returns)) < end)
    means = {"return": returns, **({"value": metrics["value"]} if "value" in metrics else {})}
    row = take(metrics, first) | {name: each.mean(where=own) for name, each in means.items()}

    def call(row: dict[str, Any], real: Any) -> None:
        if real:
            order = dict.fromkeys(["round", "episodes", "return", *row])
            callback({name: row[name].item() for name in order})

    jax.debug.callback(call, row | {"episodes": end}, end > first)
