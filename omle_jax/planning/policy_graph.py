"""The lower bound with no horizon: a controller with cycles, improved by policy iteration."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from omle_jax.planning.lower_bound import Nodes, blind_links, dominators
from omle_jax.planning.numerics import solve
from omle_jax.planning.problem import Step

# The linear system is swept in blocks of nodes, of at least this many nodes and unknowns.
_BLOCK_NODES, _BLOCK_UNKNOWNS, _MOST_BLOCKS = 32, 4096, 32


class PolicyGraph(Nodes):
    """Nodes whose successors are all among them, so that each α-vector is a policy's value.

    Backups add nodes that lead into the older ones, and gain one step's worth each. Turning links
    back to the new nodes closes cycles, which gain that at every turn (Hansen, 1998). That can
    also lose, since a link serves more beliefs than the one it was chosen for, so it makes a new
    graph, to be compared with this one.

    Attributes:
        links: `[N, Y + 2]`, as for `Nodes`.
        witnesses: `[N, S]`, the belief that each node was made for.
        error: No entry of `vectors` is further than this from the true value.
    """

    def __init__(
        self,
        step: Step,
        links: np.ndarray,
        witnesses: np.ndarray,
        vectors: np.ndarray,
        error: float,
    ) -> None:
        super().__init__(vectors)
        self._step, self.links, self.error = step, links, error
        self._witnesses, self._inherited = [witnesses], len(links)

    @classmethod
    def blind(cls, step: Step) -> "PolicyGraph":
        """The nodes that repeat one action, not yet evaluated. Their witnesses are uniform."""
        uniform = np.broadcast_to(1 / step.states, step.reward.shape)
        return cls(step, blind_links(step), uniform, step.reward.copy(), np.inf)

    @property
    def witnesses(self) -> np.ndarray:
        self._witnesses = [np.concatenate(self._witnesses)]
        return self._witnesses[0]

    def grow(self, beliefs: np.ndarray) -> None:
        """Add the best node for each belief at which it beats those there are."""
        links, values = self.best_backups(self._step, beliefs)
        better = np.flatnonzero(values > self.value(beliefs) + 1e-12 * (1 + np.abs(values)))
        if len(better):
            made, links, vectors = self.distinct_nodes(self._step, beliefs[better], links[better])
            self.links = np.concatenate([self.links, links])
            self._witnesses.append(beliefs[better[made]])
            self._extend(vectors)

    def evaluated(
        self, error: float, abandon: Callable[[Nodes], bool] = lambda _: False
    ) -> "PolicyGraph":
        """The graph with its linear system solved to within `error`.

        Nodes mostly lead to earlier ones, so a Gauss-Seidel sweep in their order carries values
        along a whole chain at once. It has the same fixed point, and contracts at least as fast.
        Values that turn out `abandon` are left unfinished, with an infinite error.
        """
        if self.error <= error:
            return self
        step, count = self._step, len(self.links)
        size = max(_BLOCK_NODES, _BLOCK_UNKNOWNS // step.states, count // _MOST_BLOCKS)
        cuts = [slice(first, first + size) for first in range(0, count, size)]
        parts = [(rows, step.later(self.links[rows], count)) for rows in cuts]

        def sweep(values: np.ndarray, paid: np.ndarray | None = None) -> np.ndarray:
            values = values.copy()
            for rows, later in parts:
                values[rows] = later(values) if paid is None else later(values) + paid[rows]
            return values

        paid = sweep(np.zeros(self.vectors.shape), step.reward[self.links[:, 0]])
        residual = error * (1 - step.discount)
        vectors = solve(sweep, paid, self.vectors, residual, lambda x: abandon(Nodes(x)))
        error = np.inf if abandon(Nodes(vectors)) else error
        return PolicyGraph(step, self.links, self.witnesses, vectors, error)

    def relinked(self, beliefs: np.ndarray, weight: np.ndarray) -> "PolicyGraph":
        """The nodes that are best at some of the beliefs, with every link chosen anew among them.

        Each node's links are chosen for the mean of the beliefs at which it is best.
        """
        live, node = np.unique(self.best(beliefs), return_inverse=True)
        means = sparse.csr_array((weight, (node, np.arange(len(node))))) @ beliefs
        means /= means.sum(1, keepdims=True)
        step, nodes = self._step, Nodes(self.vectors[live])
        taken = np.eye(step.actions, dtype=bool)[self.links[live, 0]]
        links = nodes.completed(step, means, nodes.best_backups(step, means, taken)[0])
        return PolicyGraph(step, links, means, nodes.vectors, np.inf)

    def looped(self, beliefs: np.ndarray) -> "PolicyGraph":
        """The graph with each inherited node replaced by the best at its witness.

        Chains of new nodes stay whole. Where beliefs drift slowly, those count the steps, and
        `relinked` would fold them into a node that waits for ever.
        """
        replacement = np.arange(len(self.links))
        replacement[: self._inherited] = self.best(self.witnesses[: self._inherited])
        replacement = dominators(self.vectors, self.witnesses, 0)[replacement]
        return self._replaced(replacement, self.best(beliefs))

    def undominated(self, starts: np.ndarray, slack: float) -> "PolicyGraph":
        """The graph without the nodes that another equals in every state. That cannot lose."""
        replacement = dominators(self.vectors, self.witnesses, slack)
        same = (replacement == np.arange(len(replacement))).all()
        return self.reached(starts) if same else self._replaced(replacement, starts)

    def reached(self, starts: np.ndarray, nearest_first: bool = False) -> "PolicyGraph":
        """The nodes that can be reached from `starts`, in their own order or from `starts[-1]`."""
        depth, frontier = np.full(len(self.links), np.inf), np.unique(starts)
        for steps in range(len(self.links)):
            depth[frontier] = steps
            frontier = np.unique(self.links[frontier, 1:])
            frontier = frontier[np.isinf(depth[frontier])]
            if not len(frontier):
                break
        depth[starts[-1]] = -1
        kept = np.flatnonzero(depth < np.inf)
        kept = kept[np.argsort(depth[kept], kind="stable")] if nearest_first else kept
        number = np.zeros(len(self.links), np.int32)
        number[kept] = np.arange(len(kept))
        links = self.links[kept].astype(np.int32)
        links[:, 1:] = number[links[:, 1:]]
        return PolicyGraph(self._step, links, self.witnesses[kept], self.vectors[kept], self.error)

    def _replaced(self, replacement: np.ndarray, starts: np.ndarray) -> "PolicyGraph":
        links = np.column_stack([self.links[:, 0], replacement[self.links[:, 1:]]])
        graph = PolicyGraph(self._step, links, self.witnesses, self.vectors, np.inf)
        return graph.reached(replacement[starts])
