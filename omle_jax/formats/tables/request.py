"""Checks the arguments of `read_episodes`, and fills in those that were left out."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from omle_jax.formats.tables.columns import folded
from omle_jax.formats.tables.sources import plain
from omle_jax.formats.tables.steps import GAPS
from omle_jax.formats.tables.values import number
from omle_jax.formats.tables.wide import wave_names
from omle_jax.model.pomdp import POMDP
from omle_jax.model.spaces import Labels, Spaces, show
from omle_jax.model.symbols import learner_spaces


@dataclasses.dataclass(frozen=True)
class Request:
    """What to read, as `read_episodes` describes it, with lists where there may be several.

    Attributes:
        missing: The codes for not observed of each variable; None where `NA` is only presumed.
    """

    key: list[Hashable]
    observed: list[Hashable]
    action: Hashable | None
    step: Hashable | None
    reward: Hashable | None
    terminated: Hashable | None
    wide: dict[Hashable, list[Hashable]]
    gaps: str
    missing: Mapping[Hashable, list[Any] | None]
    channels: bool
    encoding: str | None
    observation_first: bool

    @property
    def variables(self) -> list[Hashable]:
        """The names of all that is recorded at a step."""
        names = (*self.observed, self.action, self.reward, self.terminated)
        return list(dict.fromkeys(name for name in names if name is not None))


def make_request(
    source: Any,
    *,
    episode: Any,
    observation: Any,
    roles: dict[str, Any],
    wide: Any,
    gaps: str | None,
    missing: Any,
    channels: bool | None,
    encoding: str | None,
    observation_first: bool,
    known: Spaces | None,
) -> Request:
    """The request. `roles` has the columns of the action, step, reward and terminated."""
    if not all(isinstance(name, Hashable) for name in roles.values()):
        raise ValueError("only episode= and observation= can be lists of columns")
    is_column = isinstance(episode, tuple) and episode in getattr(source, "columns", ())
    key, observed = [episode] if is_column else _listed(episode), _listed(observation)
    if gaps not in (*GAPS, None):
        raise ValueError(f"gaps= must be one of {show(GAPS)}, not {gaps!r}")
    if gaps in GAPS[1:] and roles["step"] is None and wide is None:
        raise ValueError("gaps= needs step=, the column that shows which steps were missed")
    like_channels = list(dict(known.channels or ())) if known else []
    waves: dict[Hashable, list[Hashable]] = {}
    if wide is not None:
        waves, observed, roles = _waves(wide, observed, roles, like_channels)
    observed = observed or like_channels
    if not observed:
        raise ValueError("observation= must name a column, or wide= the columns of the waves")
    if channels not in (None, True, False):
        raise ValueError(f"channels= is True or False, not {channels!r}; observation= names them")
    if channels is None:
        channels = bool(like_channels) if known else len(observed) > 1 and wide is not None
    if known and (channels or like_channels):
        if not channels or sorted(map(folded, observed)) != sorted(map(folded, like_channels)):
            raise ValueError(
                f"like= has the channels {like_channels}, but the table is read with "
                f"{observed if channels else 'none'}"
            )
        observed = sorted(observed, key=lambda n: [*map(folded, like_channels)].index(folded(n)))
    if known and roles["action"] is None and len(known.actions) > 1:
        raise ValueError(f"like has the actions {show(known.actions)}; pass action=, their column")

    request = Request(
        key,
        observed,
        **roles,
        wide=waves,
        gaps=gaps or "error",
        missing={},
        channels=channels,
        encoding=encoding,
        observation_first=observation_first,
    )
    codes = _missing_codes(missing, request.variables, request.terminated)
    labels = {name: known_labels(known, observed, name) for name in observed}
    for name, own in {request.action: known and known.actions, **labels}.items():
        if name is not None and codes[name] is None and "NA" in (own or ()):
            codes[name] = []
    return dataclasses.replace(request, missing=codes)


def known_spaces(like: Any) -> Spaces | None:
    """The spaces of `like=`."""
    if like is None:
        return None
    spaces = learner_spaces(like) if isinstance(like, POMDP) else getattr(like, "spaces", None)
    if not isinstance(spaces, Spaces):
        hint = "; pass its .model" if hasattr(like, "model") else ""
        raise ValueError(
            f"like must be a model, a policy or episodes, not a {type(like).__name__}{hint}"
        )
    return spaces


def known_labels(known: Spaces | None, observed: list[Hashable], name: Hashable) -> Labels | None:
    """The labels that `like=` has for one of the observed columns."""
    if known is None:
        return None
    place = observed.index(name)
    if known.channels is not None:
        return known.channels[place][1]
    if len(observed) == 1:
        return known.observations
    return [own[place] for own in known.observations if isinstance(own, tuple) and place < len(own)]


def _listed(names: Any) -> list[Hashable]:
    if not isinstance(names, list | tuple | pd.Index | np.ndarray):
        names = [] if names is None else [names]
    if not all(name is not None and isinstance(name, Hashable) for name in names):
        raise ValueError(f"episode= and observation= take a column or a list of them, not {names}")
    return list(names)


def _waves(
    wide: Any, observed: list[Hashable], roles: dict[str, Any], like_channels: list[Hashable]
) -> tuple[dict[Hashable, list[Hashable]], list[Hashable], dict[str, Any]]:
    """Each variable's columns, and which variables have which role."""
    if roles["step"] is not None:
        raise ValueError("a wide table's columns are its steps; leave out step= or wide=")
    if not isinstance(wide, Mapping):
        wide = {(observed or like_channels or ["observation"])[0]: wide}
    named = {*observed, *roles.values()}
    roles = {
        role: role if name is None and role != "step" and role in set(wide) - named else name
        for role, name in roles.items()
    }
    observed = observed or [name for name in wide if name not in roles.values()]
    for name in set(observed) - set(wide):
        raise ValueError(f"wide= gives no columns for {name!r}; pass it a mapping with that key")
    if not observed:
        raise ValueError("wide= gives no columns of observations")
    used = [name for name in wide if name in observed or name in roles.values()]
    return {name: wave_names(wide[name]) for name in used}, observed, roles


def _missing_codes(
    missing: Any, variables: list[Hashable], terminated: Hashable | None
) -> dict[Hashable, list[Any] | None]:
    """`missing=` as the codes of each variable."""

    def listed(codes: Any) -> list[Any] | None:
        if codes is None:
            return None
        return list(map(plain, codes if pd.api.types.is_list_like(codes) else [codes]))

    if isinstance(missing, Mapping):
        for name in set(missing) - set(variables):
            raise ValueError(f"missing= names {name!r}, which is not among {show(variables)}")
        return {name: listed(missing.get(name)) for name in variables}
    codes = listed(missing)
    by_name: dict[Hashable, Any] = dict.fromkeys(variables, codes)
    if codes and terminated is not None:  # There, 0 and 1 are false and true.
        by_name[terminated] = [code for code in codes if number(str(code)) not in (0, 1)]
    return by_name
