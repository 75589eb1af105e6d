from omle_jax.formats.atomic import strict_json as strict_json
