from omle_jax.model.parameters import entries_frame as entries_frame
