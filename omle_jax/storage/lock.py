from omle_jax.formats.atomic import claimed_folder as claimed_folder
