"""Each step's episodes, reordered into tiles that share an action and so a transition matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

_LARGEST_TILE = 32
_WORD = 32  # episodes whose actions are counted by the bits of one integer


class Packing(NamedTuple):
    """Where the B episodes stand among the P slots of each step.

    Attributes:
        slot: Each episode's slot.
        episode: Each slot's episode; B if it is empty.
        action: Each tile's action.
    """

    slot: Int[Array, "L B"]
    episode: Int[Array, "L P"]
    action: Int[Array, "L tiles"]

    def to_slots(self, values: Array, empty: int = 0) -> Array:
        """From `[L, B]` to `[L, P]`."""
        return _picked(jnp.pad(values, ((0, 0), (0, 1)), constant_values=empty), self.episode)

    def to_episodes(self, values: Array) -> Array:
        """From `[L, P]` to `[L, B]`."""
        return _picked(values, self.slot)

    def links(self, shift: int) -> Int[Array, "L P"]:
        """The slot that each slot's episode has `shift` steps later."""
        return self.to_slots(jnp.roll(self.slot, -shift, 0))


def pack(taken: Int[Array, "L B"], actions: int) -> Packing:
    """A counting sort of every step, with each action's episodes starting a new tile."""
    length, size = taken.shape
    step, place = jnp.arange(length)[:, None], jnp.arange(size, dtype=jnp.int32)
    # Smaller tiles for few episodes, so that empty slots never outnumber them.
    tile, words = min(max(size // actions, 1), _LARGEST_TILE), -(-size // _WORD)
    word, bit = taken * words + place // _WORD, 1 << (place % _WORD).astype(jnp.uint32)
    members = jnp.zeros((length, actions * words), jnp.uint32)
    members = members.at[step, word].add(
        jnp.broadcast_to(bit, word.shape), mode="promise_in_bounds"
    )
    counts = jax.lax.population_count(members).astype(jnp.int32).reshape(length, actions, words)
    running = jnp.cumsum(counts, -1)
    needed = -(-running[..., -1] // tile)
    ends = jnp.cumsum(needed, 1)
    first = ((ends - needed)[..., None] * tile + running - counts).reshape(length, -1)
    earlier = jax.lax.population_count(_picked(members, word) & (bit - 1))
    slot = _picked(first, word) + earlier.astype(jnp.int32)

    tiles = (size + actions * (tile - 1)) // tile
    episode = jnp.full((length, tiles * tile), size, jnp.int32)
    episode = episode.at[step, slot].set(place, mode="promise_in_bounds", unique_indices=True)
    return Packing(slot, episode, (jnp.arange(tiles)[:, None] >= ends[:, None, :-1]).sum(-1))


def _picked(values: Array, places: Array) -> Array:
    return jnp.take_along_axis(values, places, 1, mode="promise_in_bounds")
