"""The layered graph of states that the deterministic learner uncovers, and its model."""

import equinox as eqx
import numpy as np
from jaxtyping import Int

from omle_jax.model.dynamics import dynamics
from omle_jax.model.pomdp import POMDP
from omle_jax.model.task import Task

UNKNOWN = -1


class StateGraph(eqx.Module):
    """The states found at each step, numbered from 0 within the step, in arrays of width W.

    Attributes:
        found: The number of states at each step; 0 for a step not yet explored.
        successor: The next state by step, state and action, or `UNKNOWN`.
        counts: How often each state emitted each symbol. The symbols are (observation, reward,
            ended), flattened, and always have both endings.
    """

    found: Int[np.ndarray, " horizon+1"]
    successor: Int[np.ndarray, "horizon W A"]
    counts: Int[np.ndarray, "horizon+1 W symbols"]

    @classmethod
    def start(cls, task: Task) -> "StateGraph":
        """Only the first state."""
        observations, rewards, _ = task.spaces.symbol_shape
        return cls(
            np.eye(1, task.horizon + 1, dtype=int)[0],
            np.full((task.horizon, 1, len(task.spaces.actions)), UNKNOWN),
            np.zeros((task.horizon + 1, 1, observations * rewards * 2), int),
        )

    def live(self, step: int) -> Int[np.ndarray, " states"]:
        """The states of a step from which an episode can go on."""
        goes_on = self.counts[step, :, ::2].any(1) if step else self.found[:1]
        return np.flatnonzero(goes_on)

    def route(self, step: int, state: int) -> list[int]:
        """Actions that lead from the start to a state."""
        actions = []
        for earlier in reversed(range(step)):
            state, action = np.argwhere(self.successor[earlier] == state)[0]
            actions.append(int(action))
        return actions[::-1]

    def trace(self, actions: Int[np.ndarray, "N L"]) -> Int[np.ndarray, "N L+1"]:
        """The states that episodes passed through; `UNKNOWN` once they leave the graph or end."""
        states = np.zeros((len(actions), actions.shape[1] + 1), int)
        for step, taken in enumerate(actions.T):
            known = (states[:, step] != UNKNOWN) & (taken >= 0)
            states[:, step + 1] = np.where(
                known, self.successor[step, states[:, step], taken], UNKNOWN
            )
        return states

    def with_layer(self, step: int, successor: Int[np.ndarray, "W A"], states: int) -> "StateGraph":
        """The graph with the moves from `step`, which lead to `states` states, filled in."""
        wider = ((0, 0), (0, max(states - len(successor), 0)), (0, 0))
        moves, found = np.pad(self.successor, wider, constant_values=UNKNOWN), self.found.copy()
        moves[step, : len(successor)], found[step + 1] = successor, states
        return StateGraph(found, moves, np.pad(self.counts, wider))

    def model(self, task: Task) -> POMDP:
        """The step-dependent POMDP of the graph, with as many states as its widest step.

        Until every move is known, one more state stands for the unknown. It emits uniformly, and
        so does a state that does not occur at a step.
        """
        horizon, width, actions = self.successor.shape
        open_moves = any(
            (self.successor[step, self.live(step)] == UNKNOWN).any() for step in range(horizon)
        )
        spare = ((0, 0), (0, int(open_moves)), (0, 0))
        states = width + open_moves
        # `UNKNOWN` is -1, so it picks the last state: the spare one, if any move can lead there.
        moves = np.pad(self.successor, spare, constant_values=UNKNOWN).swapaxes(1, 2)
        counts = np.pad(self.counts, spare)
        counts[~counts.any(-1), ::2] = 1
        ends = task.spaces.ends or bool(counts[..., 1::2].any())
        emission = (counts if ends else counts[..., ::2]) / counts.sum(-1, keepdims=True)
        if not task.first_seen:
            emission = np.repeat(emission[1:, None], actions, axis=1)
        return POMDP(
            np.eye(states)[0],
            np.eye(states, dtype=np.float32)[moves],
            emission,
            task.reward,
            horizon,
            task.discount,
            emission_given="state" if task.first_seen else "action",
            observation_labels=task.spaces.observations,
            action_labels=task.spaces.actions,
            reward_values=task.spaces.rewards,
            ends=ends,
            cost=task.cost,
        )


def best_actions(model: POMDP) -> list[int]:
    """The optimal actions in a `StateGraph`'s model, by dynamic programming.

    The actions so far fix the state, so observations have nothing to add.
    """
    process = dynamics(model)
    moves = np.asarray(process.transition).argmax(-1)
    reward, goes_on = np.asarray(process.reward), np.asarray(process.emission)[:, 0, 0].sum(-1)
    values, choices = np.zeros(model.states), []
    for step in reversed(range(process.horizon)):
        by_action = reward[step] + process.discount * (goes_on[step] * values)[moves[step]]
        values = by_action.max(0)
        choices.append(by_action.argmax(0))
    state, actions = 0, []
    for step, choice in enumerate(reversed(choices)):
        actions.append(int(choice[state]))
        state = moves[step, actions[-1], state]
    return actions
