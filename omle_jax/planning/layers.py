"""The lower bound for a finite horizon: a layer of controller nodes for each step."""

from collections.abc import Callable

import numpy as np

from omle_jax.planning.lower_bound import Nodes, blind_links
from omle_jax.planning.steps import Step


class Layer(Nodes):
    """One step's nodes, in a plan with a horizon.

    `links` keeps every node made, since earlier steps may point to it. Only those that are best at
    some belief, their witness, are live and can be chosen.

    Attributes:
        ids: `[N]`, the live nodes' rows in `links`.
    """

    def __init__(self, step: Step, ahead: "Layer | None") -> None:
        """The nodes that repeat one action to the end."""
        self.ids = np.arange(step.actions)
        self.links = blind_links(step)
        self._witnesses = np.empty((0, step.states))
        if ahead is None:
            self._use(step.reward)
        else:
            self._use(step.back_up(self.ids, np.repeat(ahead.vectors[:, None], step.seen, 1)))

    def action(self, beliefs: np.ndarray) -> np.ndarray:
        """The best node's action at each belief."""
        return self.links[self.ids[self.best(beliefs)], 0]

    def improve(
        self, step: Step, beliefs: np.ndarray, ahead: "Layer", check: Callable[[], None]
    ) -> None:
        """Take in the best node for each of `beliefs`, and retire those outdone."""
        _, links, made = ahead.made(step, beliefs, ahead.choose(step, beliefs, check)[0])
        links[:, 1:] = ahead.ids[links[:, 1:]]

        # New nodes stand first and so win ties: they have seen more of the later steps' nodes.
        self._use(np.concatenate([made, self.vectors]))
        witnesses = np.concatenate([beliefs, self._witnesses])
        live, first = np.unique(self.best(witnesses), return_index=True)
        new, old = live[live < len(links)], live[live >= len(links)] - len(links)
        self.ids = np.append(len(self.links) + np.arange(len(new)), self.ids[old])
        self.links = np.concatenate([self.links, links[new]])
        self._witnesses = witnesses[first]
        self._use(self.vectors[live])
