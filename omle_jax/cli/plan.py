"""`omle plan`."""

from pathlib import Path

import omle_jax as om
from omle_jax.cli.sources import open_model, rewards_by_label
from omle_jax.cli.terminal import Result, facts


def run(
    *,
    model: str,
    horizon: int | None,
    discount: float | None,
    reward: list[str] | None,
    seconds: float | None,
    out: Path | None,
) -> Result:
    """Plan in the model, and give the policy's value beside the bound."""
    if out is not None and out.expanduser().exists():
        raise ValueError(f"{out} exists; give the path of a new file for the policy")
    found = open_model(model, horizon)
    planned = om.plan(
        found,
        horizon=horizon,
        discount=discount,
        reward=rewards_by_label(reward, found.spaces.observations),
        seconds="auto" if seconds is None else seconds,
    )
    if out is not None:
        om.save(planned.policy, out, overwrite=False)
    fields = {
        "value": planned.value,
        "upper_bound": planned.upper_bound,
        "converged": planned.converged,
        "status": planned.status,
        "horizon": planned.policy.horizon,
        "discount": found.discount if discount is None else discount,
        "out": out,
    }
    rows = {
        "horizon": fields["horizon"],
        "discount": f"{fields['discount']:g}",
        "policy's value": f"{planned.value:.7g}",
        "upper bound": f"{planned.upper_bound:.7g}",
        "status": planned.status,
        "policy saved": out,
    }
    return Result([facts(f"Planned in {model}", rows)], fields)
