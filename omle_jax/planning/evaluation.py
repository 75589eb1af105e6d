"""The exact expected return of a policy in a model."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array, ArrayLike, Float, Int

from omle_jax.base.arrays import (
    AnyArray,
    at_step,
    contract,
    float_type,
    is_traced,
    replaced,
    summed,
    take,
)
from omle_jax.model.core import emitting, learner_spaces
from omle_jax.model.dynamics import Dynamics, dynamics, planning_task
from omle_jax.model.policy import Horizon, Policy, check_policy, in_spaces
from omle_jax.model.pomdp import POMDP, Reward, check_model, step_tables
from omle_jax.planning.numerics import blocks, solve
from omle_jax.planning.problem import exact_dynamics

# Up to this many unknowns the matrix is formed and inverted.
DIRECT_UP_TO = 256
_MOST_EDGES = 2**25  # of the chain on pairs of node and state
_MOST_LOOKED_UP = 2**22  # values of successors that are held at once


def evaluate(
    model: POMDP,
    policy: Policy,
    *,
    horizon: Horizon | None = None,
    discount: float | None = None,
    reward: Reward | None = None,
    cost: Reward | None = None,
    covariates: Any = None,
) -> Float[Array, ""]:
    """The exact expected return of `policy` in `model`, in the rewards' units.

    It works under `jit`, `vmap` and `grad`. The policy may come from any model with the same
    spaces. `horizon`, `discount`, `reward` and `cost` override the model's; a model with no
    horizon takes the policy's, which may be `math.inf`. `covariates` are as for `plan`.
    """
    check_model(model)
    check_policy(policy, 1)
    if horizon is None and model.horizon is None:
        horizon = policy.default_horizon
    model = model.at(covariates)
    task = planning_task(model, horizon, discount, reward, cost, like=policy.spaces)
    read = policy.spaces.rewards
    if read is None or model.hidden_reward is None:
        return jnp.asarray(_value(task, task, policy), float_type())
    # The policy reads the hidden rewards as symbols, even where `reward` replaces what is paid.
    if policy.spaces.open_rewards and not is_traced(model):
        read = learner_spaces(model).rewards
    shown = planning_task(model, task.horizon or math.inf, task.discount, like=policy.spaces)
    return jnp.asarray(_value(emitting(shown, read), task, policy), float_type())


class Controller(NamedTuple):
    """A policy's arrays, indexed as one model's `Dynamics` are. With cycles it has one layer."""

    weights: Float[AnyArray, " K"]
    opening: Int[AnyArray, "K first"]
    action_probs: Float[AnyArray, "#horizon N A"]
    successor: Int[AnyArray, "#moves N #A seen"]


def controller(policy: Policy, model: POMDP) -> Controller:
    """The policy as a controller for the model's horizon, or for ever if it has none."""
    horizon: Horizon = model.horizon or math.inf
    check_policy(policy, horizon)
    policy = in_spaces(policy, model.spaces)
    probs, successor = policy.action_probs, policy.successor
    if policy.horizon < math.inf:
        probs, successor = probs[:horizon], successor[: horizon - 1]
    successor = successor[:, :, :, :-1]
    return Controller(
        policy.weights,
        policy.opening[:, :-1] if model.first_seen else policy.opening[:, -1:],
        probs,
        successor.reshape(*successor.shape[:3], successor.shape[3] * successor.shape[4]),
    )


def padded_controller(policy: Policy, model: POMDP, least: int) -> Controller:
    """`controller` with idle nodes that bring it to one of a few sizes, each compiled once."""
    arrays = controller(policy, model)
    extra = next(4**k for k in range(32) if 4**k >= max(policy.nodes, least)) - policy.nodes
    return arrays._replace(
        action_probs=np.pad(arrays.action_probs, [(0, 0), (0, extra), (0, 0)]),
        successor=np.pad(arrays.successor, [(0, 0), (0, extra), (0, 0), (0, 0)]),
    )


def host_value(model: POMDP, policy: Policy) -> float:
    """`evaluate` for a loop that meets policies of many sizes, in a model that emits symbols."""
    return float(_value(model, model, policy, functools.partial(padded_controller, least=64)))


def _value(shown: POMDP, paid: POMDP, policy: Policy, indexed: Callable = controller) -> Any:
    """The return of a policy that sees the symbols of one model and earns the rewards of another.

    Where it can, it solves on the host, in float64 and over only what the policy can reach.
    """

    def process(reduced: Callable[[POMDP], Dynamics]) -> Dynamics:
        own = reduced(shown)
        other = own if paid is shown else reduced(paid)
        return replaced(own, reward=other.reward, opening_reward=other.opening_reward)

    if policy.horizon == math.inf and not is_traced(shown, paid, policy) and not step_tables(paid):
        exact = process(exact_dynamics)
        value = _reachable_value(exact, jax.device_get(controller(policy, shown)))
        if value is not None:
            return value
        if paid.horizon is None:
            moves = exact.transition / exact.transition.sum(-1, np.float64, keepdims=True)
            with jax.enable_x64(True):
                return float(
                    controller_value(replaced(exact, transition=moves), indexed(policy, shown))
                )
    return controller_value(process(dynamics), indexed(policy, shown))


def _reachable_value(process: Dynamics, policy: Controller) -> float | None:
    """The value by the Markov chain on the pairs of node and state that can occur, or None if that
    has so many edges that the dense sums are quicker."""
    from scipy import sparse

    chain = _Chain(process, policy)
    nodes, states = policy.successor.shape[1], process.opening.shape[1]
    chances = policy.weights[:, None, None] / policy.weights.sum(dtype=np.float64) * process.opening
    first = (policy.opening[..., None].astype(np.int64) * states + np.arange(states))[chances > 0]
    dense = process.horizon * nodes * process.reward.size * process.emission.shape[-1]
    room = min(_MOST_EDGES, max(dense / 100, 2**20))
    number, pairs = np.full(nodes * states, -1, np.int32), np.unique(first)
    known, depth, parts = 0, 0, []
    while len(pairs) and depth < process.horizon:
        number[pairs], known, depth = known + np.arange(len(pairs)), known + len(pairs), depth + 1
        found = []
        for rows in blocks(len(pairs), -(-chain.most_edges // 16)):
            parts.append(chain.rows(pairs[rows], ends=depth == process.horizon))
            _, to_arrivals, to_pairs = parts[-1]
            found.append(np.unique(to_pairs.indices[number[to_pairs.indices] < 0]))
            if (room := room - to_arrivals.nnz - to_pairs.nnz) < 0:
                return None
        pairs = np.unique(np.concatenate(found))

    rewards, moves, symbols = zip(*parts, strict=True)
    paid, to_arrivals = np.concatenate(rewards), sparse.block_diag(moves, "csr")
    to_pairs, values = sparse.vstack(symbols, "csr"), paid
    entries = process.discount * to_pairs.data, number[to_pairs.indices], to_pairs.indptr
    to_pairs = sparse.csr_array(entries, (to_pairs.shape[0], known))
    if process.horizon == math.inf:
        values = solve(
            lambda ahead: to_arrivals @ (to_pairs @ ahead), paid, paid, 1e-12 * np.ptp(paid)
        )
    else:
        for _ in range(process.horizon - 1):
            values = paid + to_arrivals @ (to_pairs @ values)
    return float(process.opening_reward + chances[chances > 0] @ values[number[first]])


class _Chain:
    """A stationary model under a policy with cycles. Pair n S + s is node n in state s.

    A step is two sparse products, from pairs to arrivals and from those to pairs. An arrival is a
    node, an action, the state left if emissions depend on it, and the state reached.
    """

    def __init__(self, process: Dynamics, policy: Controller) -> None:
        from scipy.sparse import csr_array

        transition, emission = process.transition[0], process.emission[0]
        probs, self._given = policy.action_probs[0], emission.shape[:3]
        self._reward, self._successor = process.reward[0].T, policy.successor[0]
        self._probs = probs / probs.sum(1, np.float64, keepdims=True)
        moves = csr_array(transition.reshape(-1, len(self._reward))).astype(np.float64)
        self._moves = (moves / moves.sum(1)[:, None]).tocsr()
        self._symbols = csr_array(emission.reshape(-1, emission.shape[-1]))
        widest = (max(np.diff(table.indptr).max(), 1) for table in (self._moves, self._symbols))
        self.most_edges = int(np.count_nonzero(probs, axis=1).max()) * math.prod(map(int, widest))

    def rows(self, pairs: np.ndarray, ends: bool) -> tuple[np.ndarray, Any, Any]:
        """Some pairs' rewards, and their part of each product, which is empty if time `ends`."""
        from scipy.sparse import csr_array

        states, arrivals = len(self._reward), (*self._probs.shape, *self._given[1:])
        node, state = np.divmod(pairs, states)
        rewards = (self._probs[node] * self._reward[state]).sum(1)
        pair, action = np.nonzero(self._probs[node] * (not ends))
        moved = self._moves[action * states + state[pair]].tocoo()
        pair, action = pair[moved.row], action[moved.row]
        # "clip" puts any index at 0 on an axis that emissions do not depend on.
        keys = np.ravel_multi_index((node[pair], action, state[pair], moved.col), arrivals, "clip")
        keys, arrival = np.unique(keys, return_inverse=True)
        weights = moved.data * self._probs[node[pair], action]
        to_arrivals = csr_array((weights, (pair, arrival)), (len(pairs), len(keys)))

        node, action, left, state = np.unravel_index(keys, arrivals)
        given = np.ravel_multi_index((action, left, state), self._given, "clip")
        seen, action = self._symbols[given].tocoo(), action % self._successor.shape[1]
        later = self._successor[node[seen.row], action[seen.row], seen.col]
        later = later.astype(np.int64) * states + state[seen.row]
        shape = len(keys), len(self._probs) * states
        return rewards, to_arrivals, csr_array((seen.data, (seen.row, later)), shape)


@jax.jit
def controller_value(process: Dynamics, policy: Controller) -> Float[Array, ""]:
    """The exact expected return, from the value of each first node in each state."""

    def later(values: Array, step: Any) -> Float[Array, "N S"]:
        def of_nodes(probs: Array, successor: Array) -> Array:
            return (probs[..., None] * expected(process, step, values, successor)).sum(1)

        layer = at_step(policy.action_probs, step), at_step(policy.successor, step)
        size = _MOST_LOOKED_UP // (process.reward[0].size * layer[1].shape[-1])
        if size >= len(values):
            return process.discount * of_nodes(*layer)
        of_one = jax.checkpoint(lambda node: of_nodes(*take(node, None))[0])
        return process.discount * jax.lax.map(of_one, layer, batch_size=max(size, 1))

    def paid(step: Any) -> Float[Array, "N S"]:
        probs = at_step(policy.action_probs, step)
        return contract("na,as->ns", probs, at_step(process.reward, step))

    def back_up(values: Array, step: Array) -> tuple[Float[Array, "N S"], None]:
        return paid(step) + later(values, step), None

    if process.horizon == math.inf:
        values = fixed_point(lambda ahead: later(ahead, 0), paid(0), process.discount)
    else:
        values = paid(last := process.horizon - 1)
        if last:
            values = jax.lax.scan(back_up, values, jnp.arange(last), reverse=True)[0]
    total = (policy.weights[:, None, None] * process.opening * values[policy.opening]).sum()
    return process.opening_reward + total


def expected(
    process: Dynamics, step: Array, values: Float[Array, "_ S"], successor: Int[Array, "N #A seen"]
) -> Float[Array, "N A S"]:
    """Carry the values of each node's successors back through one step, for every action."""
    transition, emission = at_step(process.transition, step), at_step(process.emission, step)
    if emission.shape[1] > 1:
        # The look-up is the large array, so it is made in the order that the product reads.
        shape = len(transition), len(successor), successor.shape[2]
        ahead = values[jnp.broadcast_to(jnp.swapaxes(successor, 0, 1), shape)]
        joint = jnp.transpose(transition[..., None] * emission, (0, 3, 2, 1))
        by_action = contract(
            "ank,aks->ans",
            ahead.reshape(*shape[:2], -1),
            joint.reshape(shape[0], -1, values.shape[1]),
        )
        return jnp.swapaxes(by_action, 0, 1)
    arrived = summed(jnp.swapaxes(emission[:, 0], 1, 2) * values[successor], 2)
    arrived = jnp.broadcast_to(arrived, (len(successor), *transition.shape[:2]))
    return contract("ast,nat->nas", transition, arrived)


def fixed_point(later: Callable[[Array], Array], paid: Array, discount: ArrayLike) -> Array:
    """The `v` with `v = paid + later(v)`, where `later` is linear and contracts by `discount`.

    Derivatives come from the transposed system, so no iteration is stored. A traced discount of 1,
    which cannot be refused, gives NaN.
    """
    paid = jnp.where(jnp.less(discount, 1), paid, jnp.nan)

    def system(values: Array) -> Array:
        return values - later(values)

    def solve(system: Callable[[Array], Array], right: Array) -> Array:
        rounding = 4 * jnp.finfo(right.dtype).eps
        values = gmres(system, right, tol=rounding, restart=30, maxiter=8)[0]
        values = jnp.where(jnp.isfinite(values), values, 0)

        # GMRES can stall. The series of the residual always converges, so it finishes the work.
        def unsettled(state: tuple[Array, Array]) -> Array:
            return jnp.abs(state[1]).max() > rounding * jnp.abs(state[0]).max()

        def add_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
            return state[0] + state[1], state[1] - system(state[1])

        start = add_term((values, right - system(values)))
        return jax.lax.while_loop(unsettled, add_term, start)[0]

    if paid.size > DIRECT_UP_TO:
        return jax.lax.custom_linear_solve(system, paid, solve, solve)
    units = jnp.eye(paid.size, dtype=paid.dtype).reshape(-1, *paid.shape)
    matrix = jax.vmap(system)(units).reshape(paid.size, paid.size).T
    # One inverse serves the derivative too. Two batched LAPACK solves that do not depend on each
    # other can each wait for the other's thread, and then never return.
    inverse = jnp.linalg.inv(jax.lax.stop_gradient(matrix))

    def by(pattern: str) -> Callable[[Callable[[Array], Array], Array], Array]:
        return lambda _, right: contract(pattern, inverse, right.ravel()).reshape(right.shape)

    return jax.lax.custom_linear_solve(system, paid, by("ij,j->i"), by("ji,j->i"))
