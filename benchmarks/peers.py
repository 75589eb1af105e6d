"""Other ways to get a likelihood and its gradient. Each returns (total, transition counts)."""

import jax
import jax.numpy as jnp
import numpy as np


def dynamax_gradient(model):
    from dynamax.hidden_markov_model import hmm_filter

    def total(tables, observations):
        initial, transition, emission = tables
        scores = jnp.log(emission).T

        def one(seen):
            return hmm_filter(initial, transition, scores[seen]).marginal_loglik

        return jax.vmap(one)(observations).sum()

    @jax.jit
    def run(tables, observations, _actions):
        value, slopes = jax.value_and_grad(total)(tables, observations)
        return value, (slopes[1] * tables[1])[None], slopes

    return run, (model.initial, model.transition[0], model.emission)


def dynamax_e_step(model):
    from dynamax.hidden_markov_model import hmm_two_filter_smoother

    @jax.jit
    def run(tables, observations, _actions):
        initial, transition, emission = tables
        scores = jnp.log(emission).T
        posterior = jax.vmap(
            lambda seen: hmm_two_filter_smoother(initial, transition, scores[seen])
        )(observations)
        emitted = jnp.zeros_like(scores).at[observations].add(posterior.smoothed_probs)
        return posterior.marginal_loglik.sum(), posterior.trans_probs.sum(0)[None], emitted

    return run, (model.initial, model.transition[0], model.emission)


def hmmlearn_e_step(model):
    from hmmlearn.hmm import CategoricalHMM

    states, symbols = model.emission.shape
    peer = CategoricalHMM(states, n_features=symbols, implementation="scaling")
    tables = (np.asarray(t, float) for t in (model.initial, model.transition[0], model.emission))
    peer.startprob_, peer.transmat_, peer.emissionprob_ = tables

    def run(_tables, observations, _actions):
        count, length = observations.shape
        counts, total = peer._do_estep(np.asarray(observations).reshape(-1, 1), [length] * count)
        return total, counts["trans"][None]

    return run, None


def plain_scan(model):
    """`grad` of `vmap` of `scan`: what one would write first."""

    def one(tables, seen, taken):
        initial, transition, emission = tables

        def step(belief, pair):
            mass = (belief @ transition[pair[0]]) * emission[:, pair[1]]
            return mass / mass.sum(), jnp.log(mass.sum())

        start = initial * emission[:, seen[0]]
        return (
            jnp.log(start.sum())
            + jax.lax.scan(step, start / start.sum(), (taken, seen[1:]))[1].sum()
        )

    @jax.jit
    def run(tables, observations, actions):
        value, slopes = jax.value_and_grad(
            lambda t: jax.vmap(one, (None, 0, 0))(t, observations, actions).sum()
        )(tables)
        return value, slopes[1] * tables[1], slopes

    return run, (model.initial, model.transition, model.emission)
