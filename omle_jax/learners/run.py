from omle_jax.learners.protocol import History as History, Run as Run
