"""A plan for other tools: pomdp-solve's `.alpha` and `.pg`, SARSOP's `.policy`, and JSON."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from omle_jax.base.checks import check_concrete
from omle_jax.formats.atomic import replacing
from omle_jax.model.policy import Horizon, Policy, check_policy


def write_policy(planned: Any, path: str | os.PathLike[str]) -> None:
    """Write a plan in the format that the file's extension names, whole or not at all.

    `.json` is the controller in the user's labels, for any horizon. `.alpha` is pomdp-solve's
    α-vectors; with a horizon, the first step's. `.pg` is its policy graph, whose node n is vector n
    of `.alpha`, and `.policy` is SARSOP's α-vectors; these two need a plan with no horizon.

    Args:
        planned: What `plan` returned. For `.json`, any deterministic `Policy` will do.
        path: The file, which is replaced if it exists. Missing folders are made.
    """
    policy = getattr(planned, "policy", planned)
    check_policy(policy, 1)
    check_concrete("write_policy", "call it on the result", policy)
    path = Path(path).expanduser()
    check_format(path, policy.horizon)
    suffix = path.suffix.lower()
    if suffix != ".json" and not hasattr(planned, "alpha_vectors"):
        raise ValueError(
            f"a {suffix} file needs α-vectors, which only a plan has; pass what plan returned, "
            "or write .json"
        )
    with replacing(path) as file:
        for line in WRITERS[suffix](jax.device_get(policy) if suffix == ".json" else planned):
            file.write(f"{line}\n".encode())


def check_format(path: Path, horizon: Horizon) -> None:
    """Refuse an extension that names no format, or one that cannot hold such a policy."""
    suffix = path.suffix.lower()
    if suffix not in WRITERS:
        raise ValueError(
            f"the name {path.name!r} must end in one of {', '.join(WRITERS)}; "
            "om.save writes this package's own files"
        )
    if suffix in (".pg", ".policy") and horizon < math.inf:
        raise ValueError(
            f"a {suffix} file holds a policy that acts for ever, and this one ends after "
            f"{horizon} actions; plan with an infinite horizon, or write .json"
        )


def _alpha(planned: Any) -> Iterator[str]:
    for action, values in _vectors(planned):
        yield f"{action}\n{values}\n"


def _sarsop(planned: Any) -> Iterator[str]:
    count, states = planned.alpha_vectors.shape
    yield '<?xml version="1.0" encoding="ISO-8859-1"?>'
    yield '<Policy version="0.1" type="value">'
    yield f'<AlphaVector vectorLength="{states}" numObsValue="1" numVectors="{count}">'
    for action, values in _vectors(planned):
        # SARSOP's reader splits at white space, so the last number needs some after it.
        yield f'<Vector action="{action}" obsValue="0">{values} </Vector>'
    yield "</AlphaVector> </Policy>"


def _vectors(planned: Any) -> Iterator[tuple[int, str]]:
    for action, vector in zip(planned.alpha_actions, planned.alpha_vectors, strict=True):
        yield action, " ".join(map(repr, vector.tolist()))


def _policy_graph(planned: Any) -> Iterator[str]:
    policy = planned.policy
    # The columns are the observations of `write_pomdp`, which also tell rewards and endings.
    successors = policy.successor[0, :, 0, :-1].reshape(policy.nodes, -1)
    successors = np.repeat(successors, 1 + policy.spaces.ends, 1).tolist()
    for node, (action, ahead) in enumerate(zip(planned.alpha_actions, successors, strict=True)):
        yield f"{node} {action}  {' '.join(map(str, ahead))}"


def _json(policy: Policy) -> Iterator[str]:
    """One node a line. With a horizon, the nodes that all steps reach form one list."""
    spaces, layers, count = policy.spaces, len(policy.action_probs), policy.nodes
    ends = policy.horizon < math.inf
    start = policy.opening[policy.weights.argmax()].tolist()
    places = list(dict.fromkeys([start[-1], *start]) if ends else range(count))
    numbers, lines = {place: number for number, place in enumerate(places)}, []
    for place in places:
        step, node = divmod(place, count)
        probs = policy.action_probs[step, node]
        if np.count_nonzero(probs) > 1 or np.count_nonzero(policy.weights) > 1:
            raise ValueError("this policy is stochastic, which .json cannot hold; use om.save")
        action, ahead = int(probs.argmax()), None
        if step < layers - ends:
            by_action = policy.successor[step, node]
            reached = by_action[action % len(by_action)].astype(int) + (step + ends) * count
            for other in reached.ravel().tolist():
                if other not in numbers:
                    numbers[other] = len(places)
                    places.append(other)
            numbered = np.reshape([numbers[other] for other in reached.flat], reached.shape)
            ahead = (numbered if spaces.rewards else numbered[:, 0]).tolist()
        lines.append(f"    {_text({'action': spaces.actions[action], 'next': ahead})}")
    header = {
        "format": "omle-policy",
        "version": 1,
        "horizon": policy.horizon if ends else None,
        "observations": [*spaces.observations, None],
        "rewards": spaces.rewards,
        "start": [numbers[place] for place in start],
    }
    yield "{"
    yield from (f'  "{name}": {_text(value)},' for name, value in header.items())
    yield '  "nodes": [\n' + ",\n".join(lines) + "\n  ]\n}"


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)


WRITERS = {".alpha": _alpha, ".pg": _policy_graph, ".policy": _sarsop, ".json": _json}
