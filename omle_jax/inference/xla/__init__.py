"""The likelihood and its gradient in plain JAX, for any device."""
