"""Run by test_sharding.py in processes of its own: `on_a_mesh.py [PORT PROCESS]`."""

import json
import sys

import jax
import numpy as np

import omle_jax as om
from omle_jax.inference.sharding import checked_mesh

together = len(sys.argv) > 1
jax.config.update("jax_num_cpu_devices", 2 if together else 4)
if together:
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)

key = jax.random.key(0)
lock = om.problems.revealing_lock(2, actions=2, key=key)
river = om.problems.river_swim(horizon=6)
data = om.simulate(river, None, episodes=101, key=key)
share = data if not together else data[:37] if jax.process_index() == 0 else data[37:]
mesh = jax.make_mesh((2, 2), ("episodes", "restarts"))


def fitted(data, mesh):
    result = om.fit(data, start=om.project(river, 0.3), iterations=5, key=key, mesh=mesh)
    searched = om.fit(data, states=2, restarts=5, key=key, mesh=mesh)
    return [
        result.log_likelihood,
        searched.log_likelihood,
        *np.ravel(result.model.transition).tolist(),
    ]


def counted(mesh):
    """One pass of the learner without `states`."""
    from test_memory import SIZES, soft_pass  # only now that the devices are set up

    total, counts = soft_pass(SIZES._replace(mesh=checked_mesh(mesh)))[-2:]
    return [float(total), *counts.ravel().tolist()]


def trained():
    """Four runs with their keys sharded, and one with its likelihood spread over the mesh."""
    seeds = jax.make_mesh((4,), ("seeds",))
    keys = jax.device_put(jax.random.split(key, 4), jax.NamedSharding(seeds, jax.P("seeds")))
    values = jax.vmap(lambda key: om.train(lock, learner, episodes=30, key=key))(keys).value
    one = om.train(lock, learner, episodes=61, key=key, mesh=mesh).value
    return {"trained": [*values.tolist(), float(one)], "devices": len(values.addressable_shards)}


def found():
    """Soft states of a noisy world, from episodes of which each process has a share."""
    # Thousands of passes end in a sum over the processes, which is far quicker for a device each.
    mesh = jax.make_mesh((2,), ("episodes",), devices=jax.devices()[::2])
    tiger, finder = om.problems.tiger(), om.learners.Greedy()
    log = om.simulate(tiger, om.Policy.uniform(tiger.spaces, tiger.horizon), episodes=400, key=key)
    task = om.Task(
        observations=tiger.spaces.observations, actions=tiger.spaces.actions, horizon=10,
        first_seen=tiger.first_seen, episodes=200, mesh=mesh,
    )  # fmt: skip
    own = log[:150] if jax.process_index() == 0 else log[150:]
    best = finder.recommend(finder.observe(finder.init(task, key=key), own))
    return {"states": best.model.states, "found": float(om.evaluate(tiger, best.policy))}


learner = om.OMLE(states=2, stationary=False, growth=0.5)
run = om.learn(lock, learner, episodes=30, key=key, mesh=mesh)
pooled = run.history[-1]["log_likelihood"]
print(
    json.dumps(
        {
            "sharded": fitted(share, mesh) + counted(mesh),
            "alone": fitted(data, None) + counted(None),
            "value": run.value,
            "pooled": pooled,
            **(found() if together else trained()),
        }
    )
)
