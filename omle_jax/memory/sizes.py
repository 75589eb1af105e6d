"""The capacities that a round is compiled for. Few sizes mean few compilations."""

import math
from typing import Any, NamedTuple

import numpy as np

from omle_jax.base.checks import check_count

REWARDS = 10  # distinct rewards that the memory tells apart; each cell pays its own mean
REGISTERS = 5  # the last is only ever on trial
MOST_STATES = 256
MOST_ACTIONS = 1022  # an action has ten bits of a step's word
_SYMBOLS = 32, 128, 512, 1024, 2048, 4096
_SHORT_RUN = 8192  # steps


class Sizes(NamedTuple):
    """Capacities.

    Attributes:
        length: The observations of an episode.
        symbols: Observations that are told apart.
        states: Soft states.
        mesh: The devices that share the likelihood.
    """

    episodes: int
    length: int
    symbols: int
    actions: int
    states: int
    mesh: Any = None

    @property
    def outcomes(self) -> int:
        """The most outcomes of a row: symbols, rewards with endings, or next states."""
        return max(self.symbols, 2 * REWARDS, self.states)

    @property
    def values(self) -> int:
        """The joint values of the registers."""
        return int(np.clip(2**19 // self.symbols, 64, 1024))

    @property
    def cells(self) -> int:
        """Outcomes of contexts."""
        return max(4096, _doubling(5 * self.symbols * self.actions), self.soft_cells)

    @property
    def soft_cells(self) -> int:
        """Those of a model with soft states, each of which has a column for every state."""
        return max(8 * self.states, _doubling(5 * self.symbols * self.actions) // self.states, 512)

    @property
    def points(self) -> int:
        """Beliefs from the episodes that are nodes of a round's plan."""
        return max(128, 4 * self.states)

    @property
    def final_points(self) -> int:
        """Those of the plan that is recommended, which is made only once."""
        return min(4 * self.points, self.nodes // 2)

    @property
    def nodes(self) -> int:
        """All the nodes of a plan."""
        return 2048 if self.symbols <= 32 else max(4096, 2 * self.symbols)

    @property
    def slots(self) -> int:
        """The branches of a node's action."""
        return 64 if self.symbols <= 32 else 128

    @property
    def chunk(self) -> int:
        """Episodes that are read at once."""
        return int(np.clip(_doubling(1024 / self.length), 4, 64))

    @property
    def bytes(self) -> int:
        """An estimate of a round's memory."""
        by_step, graph = 160 * self.episodes * self.length, 40 * self.slots * self.nodes
        return by_step + self.actions * graph + 64 * self.cells * self.states


def most_symbols(actions: int) -> int:
    """The most observations that are told apart, which bounds a policy's table."""
    return max(size for size in _SYMBOLS if size == 32 or size**2 * max(actions, 4) <= 2**26)


def sizes_for(
    episodes: int, horizon: int, symbols: int, actions: int, states: int | None, mesh: Any
) -> Sizes:
    """Room for at least so much. Left out, the states are as many as such a run can inform."""
    check_count("the number of actions", actions, most=MOST_ACTIONS)
    length = max(16, min(n for n in np.array([3, 4]) * _doubling(horizon + 1) // 4 if n > horizon))
    symbols = min(size for size in _SYMBOLS if size >= min(symbols, most_symbols(actions)))
    episodes = max(_doubling(episodes), _doubling(_SHORT_RUN / length + 1) // 2)
    if states is None:
        small = symbols <= 32 and episodes * length > _SHORT_RUN
        states = 64 if small else 32 if symbols <= 128 else 8
    sizes = Sizes(episodes, int(length), symbols, max(actions, 4), max(_doubling(states), 8), mesh)
    block = math.lcm(sizes.chunk, 1 if mesh is None else mesh.size)
    return sizes._replace(episodes=episodes + -episodes % block)


def _doubling(least: float) -> int:
    """The first power of two that is at least this."""
    return 1 << max(math.ceil(least) - 1, 0).bit_length()
