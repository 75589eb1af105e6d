"""`omle plan`."""

import contextlib
import math
import signal
from collections.abc import Iterator
from pathlib import Path

import omle_jax as om
from omle_jax.cli.sources import costs_by_label, covariates_in, open_model, rewards_in
from omle_jax.cli.terminal import Result, facts
from omle_jax.formats.policy_writer import WRITERS, check_format
from omle_jax.model.dynamics import goes_on_for_ever
from omle_jax.model.policy import Horizon


def run(
    *,
    model: str,
    horizon: str | None,
    discount: float | None,
    reward: list[str] | None,
    cost: list[str] | None,
    covariates: list[str] | None,
    bins: int | None,
    tolerance: float,
    seconds: float | None,
    beliefs: int | None,
    out: Path | None,
    quiet: bool,
) -> Result:
    """Plan in the model, and give the policy's value beside the bound."""
    if out is not None and out.expanduser().exists():
        raise ValueError(f"{out} exists; give the path of a new file for the policy")
    steps = _horizon(horizon)
    found = open_model(model, None if steps == math.inf else steps)
    found = found.at(covariates_in(covariates, found.spaces))
    if steps is None:
        steps = math.inf if goes_on_for_ever(found, discount, None) else found.horizon
    foreign = out is not None and out.suffix.lower() in WRITERS
    if out is not None and foreign:
        check_format(out, steps or math.inf)
    with _single_interrupt() if steps == math.inf else contextlib.nullcontext():
        planned = om.plan(
            found,
            horizon=steps,
            discount=discount,
            reward=rewards_in(reward, found.spaces),
            cost=costs_by_label(cost, found.spaces.actions),
            tolerance=tolerance,
            seconds="auto" if seconds is None else None if seconds == math.inf else seconds,
            beliefs=beliefs,
            bins=bins,
            progress=False if quiet else None,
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
    return Result([facts(f"Planned in {model}", rows)], fields)


def _horizon(text: str | None) -> Horizon | None:
    if text is not None and text.strip().lower() in ("inf", "infinite", "infinity"):
        return math.inf
    try:
        return None if text is None else int(text)
    except ValueError:
        raise ValueError(f"--horizon takes a whole number or inf, not {text!r}") from None


@contextlib.contextmanager
def _single_interrupt() -> Iterator[None]:
    """Raise Ctrl-C once, for `plan` to catch. Elsewhere it is repeated until the command ends."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or usual is signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
