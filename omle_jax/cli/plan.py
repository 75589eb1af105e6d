"""`omle plan`."""

import contextlib
import math

import omle_jax as om
from omle_jax.cli.commands import Plan
from omle_jax.cli.interrupts import single_interrupt
from omle_jax.cli.sources import costs_in, covariates_in, horizon_in, open_model, rewards_in
from omle_jax.cli.terminal import Result, facts
from omle_jax.formats.policy_writer import WRITERS, check_format
from omle_jax.model.dynamics import goes_on_for_ever


def run(flags: Plan) -> Result:
    """Plan in the model, and give the policy's value beside the bound."""
    out, discount, seconds = flags.out, flags.discount, flags.seconds
    if out is not None and out.expanduser().exists():
        raise ValueError(f"{out} exists; give the path of a new file for the policy")
    steps = horizon_in(flags.horizon)
    found = open_model(flags.model, steps)
    found = found.at(covariates_in(flags.covariates, found.spaces))
    if steps is None:
        steps = math.inf if goes_on_for_ever(found, discount, None) else found.horizon
    foreign = out is not None and out.suffix.lower() in WRITERS
    if out is not None and foreign:
        check_format(out, steps or math.inf)
    with single_interrupt() if steps == math.inf else contextlib.nullcontext():
        planned = om.plan(
            found,
            horizon=steps,
            discount=discount,
            reward=rewards_in(flags.reward, found.spaces),
            cost=costs_in(flags.cost, found.spaces),
            tolerance=flags.tolerance,
            seconds="auto" if seconds is None else None if seconds == math.inf else seconds,
            beliefs=flags.beliefs,
            bins=flags.bins,
            progress=False if flags.quiet else None,
        )
    if out is not None and foreign:
        om.write_policy(planned, out, overwrite=False)
    elif out is not None:
        om.save(planned.policy, out, overwrite=False)
    fields = {
        "value": planned.value,
        "upper_bound": planned.upper_bound,
        "converged": planned.converged,
        "status": planned.status,
        "horizon": planned.policy.horizon,
        "nodes": planned.policy.nodes,
        "discount": found.discount if discount is None else discount,
        "out": out,
    }
    rows = {
        "horizon": fields["horizon"],
        "discount": f"{fields['discount']:g}",
        "policy's value": f"{planned.value:.7g}",
        "upper bound": f"{planned.upper_bound:.7g}",
        "nodes": planned.policy.nodes if steps == math.inf else None,
        "status": planned.status.replace("Raise ", "Raise --"),
        "policy saved": out,
    }
    return Result([facts(f"Planned in {flags.model}", rows)], fields)
