"""The learner for deterministic transitions (Jin et al., Appendix D, Algorithm 2)."""

import math

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int

from omle_jax.base.arrays import replaced
from omle_jax.base.checks import check_count, check_memory, check_number
from omle_jax.data.episodes import Episodes, check_episodes, reindexed
from omle_jax.learners.protocol import Proposal, Recommendation, check_plain, exploiting
from omle_jax.model.dynamics import dynamics
from omle_jax.model.policy import Policy, then_uniform
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import nearest_reward
from omle_jax.model.task import Task

# The chance that N samples leave some move matched to the wrong state.
_FAILURE = 0.05
# Exploring takes at least this share of the budget, so the estimates sharpen as it grows.
_LEAST_SHARE = 0.1
# Deterministic moves give evidence this strong against themselves with probability e^-20 at most.
_LOG_EVIDENCE = 20.0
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
            reached = self.successor[step, states[:, step], taken]
            states[:, step + 1] = np.where(known, reached, UNKNOWN)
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


def _best_actions(model: POMDP) -> list[int]:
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


class DeterministicState(eqx.Module):
    """The graph so far, the number of steps whose moves were tried, and the episodes so far."""

    task: Task
    graph: StateGraph
    explored: int = 0
    played: int = 0


class Deterministic(eqx.Module):
    """Learns a POMDP with a fixed start and deterministic moves, and finds its number of states.

    Round h reaches each known state of step h, tries each action N times, and matches the next
    symbol's frequencies to a known state within `xi / 2`, or declares a new one. After `horizon`
    such rounds it plays its plan. Every episode that passes through a state adds to that state's
    emissions. The model is step-dependent, with as many states as its widest step.

    It raises ValueError if the episodes show that the start or a move is random.

    Args:
        xi: The least ℓ₂ distance between the emission rows of two states at one step, up to √2.
        samples: N. Left out, it is what `xi` calls for, or more if a tenth of the budget allows,
            or fewer if the budget would not last to the last step.
    """

    xi: float = eqx.field(static=True)
    samples: int | None = eqx.field(static=True)

    def __init__(self, *, xi: float, samples: int | None = None) -> None:
        self.xi = check_number("xi", xi, least=1e-6, most=math.sqrt(2))
        self.samples = None if samples is None else check_count("samples", samples)

    def init(self, task: Task, *, key: jax.Array) -> DeterministicState:
        """The state before any episode. The learner draws nothing, so `key` has no effect."""
        check_plain(task, "the deterministic learner")
        least = task.horizon * len(task.spaces.actions) * (self.samples or 1)
        if task.episodes is not None and task.episodes < least:
            raise ValueError(
                f"the deterministic learner tries every action at every step, which takes at least "
                f"{least:,} episodes, not {task.episodes:,}; use more episodes, or OMLE"
            )
        check_memory("the deterministic learner", 32 * task.horizon * task.spaces.symbols)
        return DeterministicState(task, StateGraph.start(task))

    def propose(self, state: DeterministicState) -> tuple[Proposal, DeterministicState]:
        """Every move of the next step, or the plan once all are known.

        The metric `states` is the most found at one step. While it explores, `samples` is N and
        `samples_needed` is what `xi` calls for; with fewer, states may be confused.
        """
        task, graph, step = state.task, state.graph, state.explored
        metrics = {"states": int(graph.found.max())}
        if not _exploring(state):
            policy = self.recommend(state).policy
            return exploiting(policy, state.played, task.episodes, metrics), state
        policies = [
            _open_loop(task, [*route, action])
            for route in (graph.route(step, source) for source in graph.live(step))
            for action in range(len(task.spaces.actions))
        ]
        samples, needed = self._samples(state)
        metrics |= {"samples": samples, "samples_needed": needed}
        return Proposal(policies, [samples] * len(policies), metrics), state

    def observe(self, state: DeterministicState, episodes: Episodes) -> DeterministicState:
        """The state after a round. A move that a shortened round did not try stays unknown."""
        check_episodes(episodes)
        task, graph, step = state.task, state.graph, state.explored
        symbols = _symbols(episodes, task)
        actions = reindexed(episodes.actions, episodes.spaces.actions, task.spaces.actions)
        if _exploring(state):
            if step < actions.shape[1]:
                graph = self._with_moves(graph, step, actions, symbols)
            step += 1
        visited = graph.trace(actions)
        rows, steps = np.nonzero((visited != UNKNOWN) & (symbols >= 0))
        counts = graph.counts.copy()
        np.add.at(counts, (steps, visited[rows, steps], symbols[rows, steps]), 1)
        graph = replaced(graph, counts=counts)
        return DeterministicState(task, graph, step, state.played + len(episodes))

    def recommend(self, state: DeterministicState) -> Recommendation:
        """The model so far, and the best sequence of actions in it."""
        model = state.graph.model(state.task)
        return Recommendation(_open_loop(state.task, _best_actions(model)), model)

    def _samples(self, state: DeterministicState) -> tuple[int, int]:
        """N for this round, and the N that keeps two estimates of one state within `xi / 2`."""
        task, graph = state.task, state.graph
        actions, width = len(task.spaces.actions), len(graph.live(state.explored))
        # The moves still to try, if no later step is twice as wide as the widest so far.
        moves, widest = 0, 2 * int(graph.found.max()) + 2
        for _ in range(state.explored, task.horizon):
            moves, width = moves + width * actions, min(width * actions, widest)
        # McDiarmid: the estimates differ by more than (1 + √log(1/p)) √(2/N) with chance below p.
        spread = 1 + math.sqrt(math.log(task.horizon * widest * actions / _FAILURE))
        needed = math.ceil(8 * (spread / self.xi) ** 2)
        if self.samples is not None or task.episodes is None:
            return self.samples or needed, needed
        ample = int(_LEAST_SHARE * task.episodes / (task.horizon * actions * graph.found.max()))
        affordable = (task.episodes - state.played) // moves
        return max(1, min(max(needed, ample), affordable)), needed

    def _with_moves(
        self, graph: StateGraph, step: int, actions: np.ndarray, symbols: np.ndarray
    ) -> StateGraph:
        """Match each move from `step` to a state of the next step (Algorithm 2, lines 8 to 14)."""
        sources = graph.trace(actions[:, :step])[:, step]
        usable = (sources != UNKNOWN) & (symbols[:, step + 1] >= 0)
        successor = graph.successor[step].copy()
        moves = np.where(usable, sources * successor.shape[1] + actions[:, step], -1)
        pooled: list[np.ndarray] = []
        for move in np.unique(moves[usable]):
            history = symbols[moves == move, : step + 2]
            _check_independent(history)
            counts = np.bincount(history[:, -1], minlength=graph.counts.shape[-1])
            target = self._match(counts, pooled)
            if target == len(pooled):
                pooled.append(np.zeros_like(counts))
            pooled[target] += counts
            successor.flat[move] = target
        size = 24.0 * successor.shape[1] * len(graph.successor) * len(pooled) ** 2
        check_memory(f"a model with the {len(pooled):,} states found at step {step + 1}", size)
        return graph.with_layer(step, successor, len(pooled))

    def _match(self, counts: np.ndarray, pooled: list[np.ndarray]) -> int:
        """The nearest state within `xi / 2`, or the number of a new one."""
        if not pooled:
            return 0
        rows = np.array([counts, *pooled])
        totals = rows.sum(1)
        frequencies = rows / totals[:, None]
        distances = np.linalg.norm(frequencies[1:] - frequencies[0], axis=1)
        # On a small budget noise alone exceeds xi / 2. Each false state would then take samples
        # from the next step, so a difference must also stand clear of its own standard error.
        variances = (1 - (frequencies**2).sum(1)) / np.maximum(totals - 1, 1)
        close = distances <= np.maximum(self.xi / 2, 2 * np.sqrt(variances[1:] + variances[0]))
        return int(np.where(close, distances, np.inf).argmin()) if close.any() else len(pooled)


def _exploring(state: DeterministicState) -> bool:
    return state.explored < state.task.horizon and len(state.graph.live(state.explored)) > 0


def _open_loop(task: Task, actions: list[int]) -> Policy:
    """These actions, by index, and uniform ones after them."""
    labels = [task.spaces.actions[a] for a in actions + [0] * (task.horizon - len(actions))]
    return then_uniform(Policy.from_actions(task.spaces, labels), len(actions))


def _symbols(episodes: Episodes, task: Task) -> Int[np.ndarray, "N L+1"]:
    """Each step's symbol as a `StateGraph` numbers it; negative where none was seen."""
    seen = reindexed(episodes.observations, episodes.spaces.observations, task.spaces.observations)
    paid, ended = np.zeros((2, *seen.shape), int)
    if task.spaces.rewards is not None:
        if episodes.rewards is None:
            raise ValueError("the task's rewards are symbols, but the episodes have no rewards")
        paid[:, 1:] = nearest_reward(episodes.rewards, task.spaces.rewards)[0]
    ended[np.arange(len(seen)), episodes.steps] = episodes.terminated
    return (seen * task.spaces.symbol_shape[1] + paid) * 2 + ended


def _check_independent(history: Int[np.ndarray, "N steps"]) -> None:
    """Refuse episodes of one action sequence whose last symbol depends on the one before it.

    With a fixed start and deterministic moves they are independent. The evidence is the ratio of a
    Dirichlet mixture over dependent models to the best independent one, which is valid at any N.
    """
    from scipy.special import gammaln

    before, after = (np.unique(column, return_inverse=True)[1] for column in history[:, -2:].T)
    table = np.zeros((before.max() + 1, after.max() + 1))
    np.add.at(table, (before, after), 1)
    prior, totals = table.shape[1] / 2, table.sum(0)
    dependent = (gammaln(table + 0.5) - gammaln(0.5)).sum()
    dependent -= (gammaln(table.sum(1) + prior) - gammaln(prior)).sum()
    if dependent - totals @ np.log(totals / totals.sum()) > _LOG_EVIDENCE:
        step = history.shape[1] - 1
        raise ValueError(
            "the deterministic learner needs a fixed start and deterministic moves, but under the "
            f"same actions what is seen at step {step} depends on what was seen at step "
            f"{step - 1}; use OMLE"
        )
