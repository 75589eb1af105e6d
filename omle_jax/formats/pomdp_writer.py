"""Writing Cassandra's `.POMDP` files."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from omle_jax.base.arrays import float_type
from omle_jax.base.checks import check_concrete
from omle_jax.formats.atomic import check_replaceable, opens_with, replacing
from omle_jax.formats.pomdp_conversion import Tables, convert
from omle_jax.formats.pomdp_syntax import MAX_BYTES, RESERVED, normalised
from omle_jax.model.core import joint
from omle_jax.model.pomdp import POMDP, check_model
from omle_jax.model.spaces import Labels

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
# Comments and a statement of the preamble, with a start line or a table further on.
_PREAMBLE = (
    rb"(\xef\xbb\xbf)?(?:\s|#[^\r\n]*+)*+(discount|values|states|actions|observations)\s*:"
    rb"(?s:.*?)\s(start\b|[TO]\s*:)"
)


def write_pomdp(
    model: POMDP,
    path: str | os.PathLike[str],
    *,
    opening_step: bool = False,
    overwrite: bool | None = None,
) -> list[str]:
    """Write a model in the `.POMDP` format of pomdp-solve, whole or not at all.

    What the format lacks (endings, emitted rewards, "move" emissions, step-dependent tables) is
    converted into extra states or observations that keep the optimal value. A label that is not a
    legal name is replaced. The format has no horizon, so that is only a comment.

    Args:
        model: The POMDP to write.
        path: The file.
        opening_step: The format shows nothing before the first action, so a model whose first
            observation is informative is refused. With this set, a model with a first observation
            gets one more action at the start to show it: plan the file for `horizon + 1`.
        overwrite: True replaces any file, and False none. Left out, only a `.POMDP` file.

    Returns:
        A note on each conversion and replaced label. They also head the file, as comments.
    """
    check_model(model)
    check_concrete("write_pomdp", "call it on the result", model)
    path = Path(path).expanduser().resolve()
    check_replaceable(path, overwrite, lambda: opens_with(path, _PREAMBLE))
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    tables, symbols, notes = convert(joint(model), opening_step)
    names = [
        _names(noun, labels, notes)
        for noun, labels in (
            ("state", tables.states),
            ("action", model.spaces.actions),
            ("observation", symbols),
        )
    ]
    comments = notes if model.horizon is None else [f"Model horizon: {model.horizon}", *notes]
    lines = itertools.chain(
        (f"# {comment}" for comment in comments), _statements(tables, model.discount, *names)
    )
    with replacing(path) as file:
        size = 0
        for line in lines:
            size += file.write(f"{line}\n".encode("ascii"))
            if size > MAX_BYTES:
                raise ValueError(f"{path} would be past the limit of {MAX_BYTES:,} bytes")
    return notes


def _names(noun: str, labels: Labels, notes: list[str]) -> Sequence[Any]:
    """A distinct legal name for each label, with a note for each that had to change."""
    if list(map(repr, labels)) == list(map(repr, range(len(labels)))):
        return range(len(labels))
    taken = {label for label in labels if _is_name(label)}
    names = []
    for label in labels:
        name = label
        if not _is_name(label):
            stem = re.sub(r"[^A-Za-z0-9_-]+", "_", _spelled(label))[:60]
            stem = stem if _is_name(stem) else f"{noun[0]}_{stem}"
            choices = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
            name = next(choice for choice in choices if choice not in taken)
            taken.add(name)
            notes.append(f"The {noun} {label!a} is written as {name}.")
        names.append(name)
    return names


def _is_name(label: Any) -> bool:
    return isinstance(label, str) and bool(_NAME.fullmatch(label)) and label not in RESERVED


def _spelled(label: Any) -> str:
    if isinstance(label, tuple):
        return "_".join(map(_spelled, label))
    return f"{label:g}" if isinstance(label, float) else str(label)


def _statements(
    tables: Tables,
    discount: float,
    states: Sequence[Any],
    actions: Sequence[Any],
    observations: Sequence[Any],
) -> Iterator[str]:
    yield f"discount: {_number(float(discount))}"
    yield "values: reward"
    declared = {"states": states, "actions": actions, "observations": observations}
    for keyword, names in declared.items():
        yield f"{keyword}: {len(names) if isinstance(names, range) else ' '.join(names)}"
    yield "start: " + " ".join(map(_number, normalised(tables.initial[None])[0]))
    yield ""
    yield from _rows("T", tables.transition, actions, states, states)
    yield ""
    yield from _rows("O", tables.emission[:, 0], actions, states, observations)
    yield ""
    yield "R: * : * : * : * 0.0"
    reward = tables.reward.astype(float_type())
    axes = _starred(reward, actions, states, states, observations)
    for index in np.argwhere(reward):
        place = " : ".join(str(names[i]) for names, i in zip(axes, index, strict=True))
        yield f"R: {place} {_number(reward[tuple(index)])}"


def _rows(keyword: str, table: np.ndarray, *axes: Sequence[Any]) -> Iterator[str]:
    """A table of distributions: a dense row whole, and a sparse one entry by entry."""
    table = normalised(table)
    actions, states, _ = _starred(table, *axes)
    for action, state in np.ndindex(table.shape[:2]):
        row, place = table[action, state], f"{keyword}: {actions[action]} : {states[state]}"
        entries = np.flatnonzero(row).tolist()
        if 4 * len(entries) > len(row):
            yield f"{place}\n" + " ".join(map(_number, row))
        else:
            yield from (f"{place} : {axes[2][entry]} {_number(row[entry])}" for entry in entries)


def _starred(table: np.ndarray, *axes: Sequence[Any]) -> list[Sequence[Any]]:
    return [names if size > 1 else ["*"] for size, names in zip(table.shape, axes, strict=True)]


def _number(value: Any) -> str:
    """The shortest decimal that reads back the same, and has digits round its point."""
    if value and not 1e-9 < abs(value) < 1e9:
        return np.format_float_scientific(value, trim="0")
    return np.format_float_positional(value, trim="0")
