"""A plan for other tools: pomdp-solve's `.alpha` and `.pg`, SARSOP's `.policy`, and JSON."""

import functools
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from omle_jax.base.checks import check_concrete
from omle_jax.formats.atomic import check_replaceable, opens_with, replacing
from omle_jax.model.policy import Horizon, Policy, check_policy


def write_policy(
    planned: Any, path: str | os.PathLike[str], *, overwrite: bool | None = None
) -> None:
    """Write a plan in the format that the file's extension names, whole or not at all.

    `.json` is the controller in the user's labels, for any horizon. `.alpha` is pomdp-solve's
    α-vectors; with a horizon, the first step's. `.pg` is its policy graph, whose node n is vector n
    of `.alpha`, and `.policy` is SARSOP's α-vectors; these two need a plan with no horizon.

    Args:
        planned: What `plan` returned. For `.json`, any `Policy` will do.
        path: The file. Missing folders are made.
        overwrite: True replaces any file, and False none. Left out, only one of this format.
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
    lines, opening = WRITERS[suffix]
    check_replaceable(path, overwrite, lambda: opens_with(path, opening))
    with replacing(path) as file:
        for line in lines(jax.device_get(policy) if suffix == ".json" else planned):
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
    places = [] if ends else list(range(count))
    numbers = {place: place for place in places}

    def numbered(reached: np.ndarray) -> Any:
        for place in reached.ravel().tolist():
            if place not in numbers:
                numbers[place] = len(places)
                places.append(place)
        return np.reshape([numbers[place] for place in reached.flat], reached.shape).tolist()

    def choices(chances: np.ndarray, fields: Callable[[int], dict[str, Any]]) -> list[Any]:
        drawn = np.flatnonzero(chances).tolist()
        return [{"probability": float(str(chances[at])), **fields(at)} for at in drawn]

    def move(place: int, action: int) -> dict[str, Any]:
        (step, node), ahead = divmod(place, count), None
        if step < layers - ends:
            by_action = policy.successor[step, node]
            reached = by_action[action % len(by_action)].astype(int) + (step + ends) * count
            ahead = numbered(reached if spaces.rewards else reached[:, 0])
        return {"action": spaces.actions[action], "next": ahead}

    numbered(policy.opening[policy.weights.argmax(), -1:])
    start = choices(policy.weights, lambda at: {"next": numbered(policy.opening[at])})
    nodes = [
        choices(policy.action_probs[divmod(place, count)], functools.partial(move, place))
        for place in places  # It grows as nodes are reached.
    ]
    drawn = any(len(own) > 1 for own in (start, *nodes))
    header = {
        "format": "omle-policy",
        "version": 1 + drawn,
        "horizon": policy.horizon if ends else None,
        "observations": [*spaces.observations, None],
        "rewards": spaces.rewards,
        "start": start if drawn else start[0]["next"],
    }
    yield "{"
    yield from (f'  "{name}": {_text(value)},' for name, value in header.items())
    sure = (own if drawn else {key: own[0][key] for key in ("action", "next")} for own in nodes)
    yield '  "nodes": [\n' + ",\n".join(f"    {_text(node)}" for node in sure) + "\n  ]\n}"


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)


# Each format's lines, and how a file in it opens.
WRITERS = {
    ".alpha": (_alpha, rb"\s*[0-9]+ *\r?\n[-+.0-9eE ]+\r?\n\r?\n"),
    ".pg": (_policy_graph, rb"0 [0-9]+  [-0-9X ]+\r?\n"),
    ".policy": (_sarsop, rb"(<\?xml[^>]*>)?\s*<Policy\b"),
    ".json": (_json, rb'\s*\{\s*"format": *"omle-policy"'),
}
