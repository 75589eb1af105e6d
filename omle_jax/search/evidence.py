"""From episodes to the batch that a model space is scored on."""

import numpy as np
from jax.sharding import Mesh

from omle_jax.families.space import ModelSpace
from omle_jax.inference.batch import Batch, make_batch, merge_equal
from omle_jax.inference.encoding import Coded, encode
from omle_jax.model.episodes import Episodes
from omle_jax.model.symbols import emitting


def distinct_episodes(
    space: ModelSpace, data: Episodes, weights: np.ndarray | None = None
) -> tuple[Coded, np.ndarray]:
    """The episodes in the space's indices, with equal ones merged into weights."""
    return merge_equal(encode(data, emitting(space.template, space.rewards)), weights)


def growing_batch(space: ModelSpace, data: Episodes, mesh: Mesh | None) -> Batch:
    """A learner's episodes so far, in a shape that seldom changes."""
    return make_batch(*distinct_episodes(space, data), mesh=mesh, width=space.horizon)
