"""Where episodes come from: a model, an environment written in JAX, or Gymnasium."""
