from omle_jax.model.core import (  # noqa: F401
    as_learner_sees,
    emitting,
    has_reward,
    learner_spaces,
    opening_emission,
    stacked,
    step_emission,
    step_reward,
)
