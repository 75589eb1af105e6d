"""A model's tables as text, with their labels."""

import itertools
from typing import Any

import numpy as np

from omle_jax.cli.sources import label_text
from omle_jax.cli.terminal import grid
from omle_jax.model.joint import channel_models
from omle_jax.model.pomdp import POMDP

_MOST_ROWS, _MOST_COLUMNS = 40, 12


def model_tables(model: POMDP) -> list[str]:
    """Each of a stationary model's tables, if it is small enough to read."""
    states, actions = (list(map(label_text, x)) for x in (model.state_labels, model.spaces.actions))
    acting = {"action": actions} if model.spaces.actions != range(1) else {}
    given = {
        "state": {"state": states},
        "action": {**acting, "state": states},
        "move": {**acting, "from": states, "to": states},
    }[model.emission_given]
    tables = [
        ("First state", model.initial, {}, states),
        ("Next state", model.transition, {**acting, "from": states}, states),
    ]
    for name, part in (channel_models(model) if model.spaces.channels else {None: model}).items():
        spaces, of = part.spaces, "" if name is None else f" of {label_text(name)}"
        observations = list(map(label_text, spaces.observations))
        paid = [""] if spaces.rewards is None else [f" {reward:+g}" for reward in spaces.rewards]
        symbols = itertools.product(observations, paid, ["", " ends"][: 1 + spaces.ends])
        tables += [
            (f"First observation{of}", part.first_emission, {"state": states}, observations),
            (f"Emission{of}", part.emission, given, list(map("".join, symbols))),
        ]
    return [_table(*parts) for parts in tables if parts[1] is not None]


def _table(title: str, values: Any, axes: dict[str, list[str]], columns: list[str]) -> str:
    rows = np.reshape(np.asarray(values), (-1, len(columns)))
    if len(rows) > _MOST_ROWS or len(columns) > _MOST_COLUMNS:
        return f"{title}: {len(rows):,} by {len(columns):,} is too large to print; --out writes it"
    lines = [
        [*labels, *(f"{p:.3f}" for p in row)]
        for labels, row in zip(itertools.product(*axes.values()), rows, strict=True)
    ]
    return grid(title, [*axes, *columns], lines, len(axes))
