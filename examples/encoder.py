"""Train a neural encoder as the emission of a hidden Markov model, with equinox and optax.

Each step shows a noisy picture of the hidden state. A network scores how well each state explains
it, and the sequence model says how the states follow each other. No state is ever labelled.

    python examples/encoder.py
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import omle_jax as om

STATES, PIXELS, EPISODES, LENGTH, BATCH = 2, 16, 512, 20, 32


class Model(eqx.Module):
    encoder: eqx.nn.MLP
    moves: jax.Array

    def __call__(self, pictures):
        """The sequence model, and `[N, L + 1, S]` log-densities of the pictures by state."""
        scores = jax.vmap(jax.vmap(self.encoder))(pictures)
        # Against the batch's own pictures, so that each state's densities add up to 1. Without
        # this, the likelihood would grow for ever with the scores.
        logs = scores - jax.nn.logsumexp(scores, (0, 1), b=1 / scores[..., 0].size, keepdims=True)
        chain = om.POMDP(jnp.ones(STATES) / STATES, jax.nn.softmax(self.moves)[None], None)
        return chain, logs


def loss(model, pictures):
    chain, logs = model(pictures)
    return -om.log_likelihood(chain, log_emissions=logs).mean() / LENGTH


rng = np.random.default_rng(0)
truth = (
    rng.integers(2, size=(EPISODES, 1)) + (rng.random((EPISODES, LENGTH)) < 0.05).cumsum(1)
) % 2
shapes = 0.4 * rng.normal(size=(STATES, PIXELS))
pictures = jnp.asarray(shapes[truth] + rng.normal(size=(EPISODES, LENGTH, PIXELS)))

key, first_key = jax.random.split(jax.random.key(0))
model = Model(eqx.nn.MLP(PIXELS, STATES, 16, 1, key=first_key), 2.0 * jnp.eye(STATES))
optimizer = optax.adam(0.01)
state = optimizer.init(eqx.filter(model, eqx.is_array))


@eqx.filter_jit
def train_step(model, state, key):
    batch = pictures[jax.random.choice(key, EPISODES, (BATCH,), replace=False)]
    value, gradient = eqx.filter_value_and_grad(loss)(model, batch)
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(model, updates), state, value


for step, own in enumerate(jax.random.split(key, 300)):
    model, state, value = train_step(model, state, own)
    if step % 100 == 0:
        print(f"step {step}: loss {value:.3f}")

chain, logs = eqx.filter_jit(model)(pictures)
agreement = np.mean(om.viterbi(chain, log_emissions=logs) == truth)
print(f"share of states decoded rightly: {max(agreement, 1 - agreement):.3f}")
