"""An ε-greedy policy that keeps track of its belief after a random action too."""

import jax
import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.model.dynamics import dynamics
from omle_jax.model.policy import Policy
from omle_jax.model.pomdp import POMDP
from omle_jax.planning.point_based import blank_sketch, replan, softened

_NODES, _PASSES = 64, 3
_replan = jax.jit(replan)


def wandering_policy(
    model: POMDP, epsilon: float, rng: np.random.Generator
) -> tuple[Policy, float]:
    """The model's plan with a share `epsilon` of uniform actions, and the plan's own value."""
    process = dynamics(model)
    sketch = blank_sketch(process, _NODES)
    for noise in rng.random((_PASSES, process.horizon, 3, _NODES)).astype(float_type()):
        plan, value, sketch = _replan(process, sketch, np.minimum(noise, 1 - 1e-6))
    plan = softened(jax.device_get(plan), epsilon)
    observations, rewards, _ = model.spaces.symbol_shape
    # A learner's environment always shows an observation, so "not observed" copies the last one.
    columns = np.minimum(np.arange(observations + 1), observations - 1)
    successor = plan.successor.reshape(*plan.successor.shape[:3], observations, rewards)
    opening = plan.opening[:, columns * model.first_seen]
    policy = Policy(
        plan.weights, opening, plan.action_probs, successor[:, :, :, columns], model.spaces
    )
    return policy, float(value)
