from omle_jax.model.tables import cost_table as cost_table
