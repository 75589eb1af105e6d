"""The log-likelihood of episodes."""

import jax
from jaxtyping import Array, Float

from omle_jax.inference.blocks import episode_scores
from omle_jax.inference.encoding import Coded, encode, tables
from omle_jax.model.episodes import Episodes
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.symbols import emitting


def log_likelihood(model: POMDP, data: Episodes) -> Float[Array, " N"]:
    """log P(observations | actions) of each episode, in nats; -inf if the model rules it out.

    It works under `jit`, `vmap`, `grad` and `hessian`, in memory that does not grow with the number
    of episodes. Rewards and endings count as observations where the model emits them. The policy's
    own factor does not depend on the model and is left out.
    """
    check_model(model)
    model = emitting(model)
    return _scores(model, encode(data, model))


@jax.jit
def _scores(model: POMDP, coded: Coded) -> Float[Array, " N"]:
    return episode_scores(jax.tree.map(lambda table: table[..., None], tables(model)), coded)[:, 0]
