from omle_jax.model.dynamics import mixed as mixed
