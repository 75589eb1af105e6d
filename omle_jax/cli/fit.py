"""`omle fit` and `omle decode`: the commands that read a table."""

import contextlib
import dataclasses
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import omle_jax as om
from omle_jax.cli import pictures
from omle_jax.cli.commands import Decode, Fit, Layout, Reading
from omle_jax.cli.sources import label_named, label_text, open_model, open_source
from omle_jax.cli.terminal import Result, facts, grid
from omle_jax.data.episodes import Episodes
from omle_jax.formats.atomic import (
    check_replaceable,
    claimed_folder,
    opens_with,
    replacing,
    write_csv,
)
from omle_jax.model.core import channels_of
from omle_jax.model.parameters import entries_frame
from omle_jax.model.pomdp import POMDP
from omle_jax.storage.archive import MODEL_FILE, RUN_FILE, read_archive, write_archive

_TABLES = ("decoded", "initial", "transition", "emission", "first_emission", "coefficients")
# It holds the flags of a fit that is being saved, so that the same command can finish it.
_UNFINISHED = ".unfinished-fit"
# The flags that say how a fit reads its table, and that its model then holds.
_IN_MODEL = ("channels", "distribution", "covariates", "bins", "like")
_ANSWER = rb"([^\r\n]*,)?episode,(step,state|ahead),p_"
_MOST_LISTED, _MOST_ROWS, _MOST_COLUMNS = 5, 40, 12
_SAME_FIT = 0.1  # nats


def run(flags: Fit) -> Result:
    """Read the table, fit it, and show the model."""
    table, out, sizes = flags.table, flags.out, _sizes(flags.states)
    folder, form = out and out.expanduser(), flags.emission_given and flags.emission_given.value
    columns = _flags_of(Reading, flags) | {name: getattr(flags, name) for name in _IN_MODEL}
    data = om.read_episodes(table, **_keywords(columns))
    key, progress = jax.random.key(flags.seed), not flags.quiet and sys.stderr.isatty()
    settings: dict[str, Any] = {"key": key, "emission_given": form, "progress": progress}
    with claimed_folder(folder) if folder else contextlib.nullcontext():
        command = json.dumps([str(table.resolve()), flags.states, form, flags.seed, columns])
        if folder:
            _check_folder(folder, command)
        scores = None
        if len(sizes) > 1:
            choice = om.choose_states(data, states=sizes, **settings)
            fitted, scores = choice.fits[choice.states], choice.scores
        else:
            fitted = om.fit(data, states=sizes[0], **settings)
        files = _save(fitted, data, folder, command, flags) if folder else []

    model = fitted.model
    score, starts = float(fitted.log_likelihood), np.asarray(fitted.restart_log_likelihoods)
    empty = list(fitted.rows_without_data)
    more = f"; and {len(empty) - _MOST_LISTED:,} more" * (len(empty) > _MOST_LISTED)
    rows = {
        "data": _size(data),
        "emission given": model.emission_given,
        "log-likelihood": f"{score:.2f}",
        "BIC by states": scores and ", ".join(f"{n}: {bic:.1f}" for n, bic in scores.items()),
        "status": fitted.status,
        "starts": f"{(starts >= score - _SAME_FIT).sum()} of {len(starts)} came within "
        f"{_SAME_FIT} of it",
        "rows without data": "; ".join(empty[:_MOST_LISTED]) + more or None,
        "saved": out and f"{', '.join(files)} in {out}",
    }
    fields = {
        "log_likelihood": score,
        "converged": bool(fitted.converged),
        "status": fitted.status,
        "episodes": len(data),
        "states": model.states,
        "scores": {str(size): bic for size, bic in scores.items()} if scores else None,
        "emission_given": model.emission_given,
        "restart_log_likelihoods": starts,
        "rows_without_data": empty,
        "coefficients": fitted.coefficients.to_dict("records") if model.effects else None,
        "out": out,
    }
    title = f"Fitted {model.states} state{'s' * (model.states > 1)} to {table}"
    return Result([facts(title, rows), *_model_tables(model), *_coefficients(fitted)], fields)


def decode(flags: Decode) -> Result:
    """Read the table as the model's own was read, score it, and decode or forecast it."""
    model, table, out, ahead = flags.model, flags.table, flags.out, flags.ahead
    found, file = open_model(model, None), out and out.expanduser()
    if file:
        check_replaceable(file, flags.overwrite or None, lambda: opens_with(file, _ANSWER))
    typed = {name: value for name, value in _flags_of(Reading, flags).items() if value}
    other_shape = ("step", "step_format") if "wide" in typed else ("wide",) * ("step" in typed)
    usual = {name: own for name, own in _layout_of(model).items() if name not in other_shape}
    data = om.read_episodes(table, **_keywords(usual | typed), like=found)
    scores = np.asarray(om.log_likelihood(found, data), float)
    if ahead is None:
        answer = om.decode(found, data, given=flags.given, path=flags.path)
    else:
        texts, labels = _parts(flags.actions or ""), found.spaces.actions
        taken = [label_named("--actions", text, labels, "actions") for text in texts]
        answer = om.forecast(
            found, data, steps=ahead, actions=taken * ahead if len(taken) == 1 else taken or None
        )
    if file:
        write_csv(answer, file)
    saved = f"{len(answer):,} rows in {out}" if out else "nothing; --out FILE keeps all rows"
    rows = {"data": _size(data), "log-likelihood": f"{scores.sum():.2f}", "saved": saved}
    fields = {
        "log_likelihood": scores.sum(),
        "episodes": len(data),
        "rows": len(answer),
        "out": out,
        "ids": data.ids,
        "log_likelihoods": scores,
    }
    title = f"{'Forecast' if ahead else 'Decoded'} {table} under {model}"
    return Result([facts(title, rows), _frame("First rows", answer.head(10))], fields)


def _size(data: Episodes) -> str:
    return f"{len(data):,} episode{'s' * (len(data) != 1)} with {data.observed:,} observations"


def _flags_of(group: type[Layout], flags: Reading) -> dict[str, Any]:
    return {field.name: getattr(flags, field.name) for field in dataclasses.fields(group)}


def _keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `read_episodes`, for flags of the same names."""
    readers: dict[str, Any] = {"wide": _columns, "missing": _codes, "bins": _bins}
    readers |= {"distribution": str.lower, "covariates": _parts}
    keywords = {
        name: _by_name(f"--{name}", given, readers[name]) if name in readers else given
        for name, given in flags.items()
        if given is not None
    }
    if "like" in keywords:
        thing = open_source(keywords["like"])
        keywords["like"] = getattr(thing, "model", thing)
    return keywords


def _by_name(flag: str, given: list[str] | None, read: Callable[[str], Any]) -> Any:
    """A repeated flag as one value or, where each is `NAME=VALUE`, as a mapping."""
    if not given:
        return None
    named = ["=" in text for text in given]
    if not any(named):
        return read(",".join(given))
    if not all(named):
        raise ValueError(f"{flag} {given[named.index(False)]} needs a NAME=, as the others have")
    values: dict[str, list[str]] = {}
    for name, _, value in (text.rpartition("=") for text in given):
        values.setdefault(name, []).append(value)
    return {name: read(",".join(own)) for name, own in values.items()}


def _parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def _codes(text: str) -> list[str]:
    return [] if text == "[]" else _parts(text)


def _columns(text: str) -> str | list[str]:
    return _parts(text) if "," in text else text


def _bins(text: str) -> int | list[float]:
    try:
        return int(text) if text.strip().isdigit() else list(map(float, _parts(text)))
    except ValueError:
        raise ValueError(
            f"--bins takes edges, as in pulse=60,100, or a number of quantiles, not {text!r}"
        ) from None


def _sizes(text: str | None) -> list[Any]:
    """The numbers of `--states`; `[None]` if the fit is to find one."""
    if text is None or text == "auto":
        return [None]
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise ValueError(
            f"--states takes a number of at least 1, or a list like 2,3,4, not {text!r}"
        )
    return list(map(int, parts))


def _check_folder(folder: Path, command: str) -> None:
    """Refuse a folder in which a file would be replaced, unless this command left it unfinished."""
    marker, ours = folder / _UNFINISHED, []
    if marker.is_file():
        begun, *ours = marker.read_text().splitlines()
        ours = ours if begun == command else []
    drawn = [f"{name}.png" for name in pictures.FIT_PLOTS]
    for name in (MODEL_FILE, RUN_FILE, *(f"{name}.csv" for name in _TABLES), *drawn):
        if (folder / name).exists() and name not in ours and not pictures.is_ours(folder / name):
            raise ValueError(f"{folder} already holds {name}; use another folder, or delete that")


def _save(fitted: Any, data: Episodes, folder: Path, command: str, flags: Fit) -> list[str]:
    """Write the model, and then its tables, the decoded states and the plots; give their names."""
    unused = ["table", "action"][: 1 + (data.spaces.actions == range(1))]
    tables = {
        f"{name}.csv": rows.drop(columns=unused, errors="ignore").dropna(axis=1, how="all")
        for name, rows in entries_frame(fitted.model).groupby("table", sort=False)
        if name in _TABLES
    }
    if data.spaces.covariates:
        tables["coefficients.csv"] = fitted.coefficients
    names = [MODEL_FILE, *tables, "decoded.csv"]
    with replacing(folder / _UNFINISHED) as file:
        file.write("\n".join([command, *names]).encode())
    write_archive(fitted.model, folder / MODEL_FILE, {"table": _flags_of(Layout, flags)}, {})
    for name, frame in tables.items():
        write_csv(frame, folder / name)
    write_csv(om.decode(fitted.model, data), folder / "decoded.csv")
    names += pictures.save_fit_plots(fitted, data, folder)
    (folder / _UNFINISHED).unlink()
    return names


def _layout_of(model: str) -> dict[str, Any]:
    """The flags with which `fit` read the table of this model; none if it came from elsewhere."""
    path = Path(model).expanduser()
    with contextlib.suppress(ValueError, KeyError):
        return read_archive(path / MODEL_FILE if path.is_dir() else path)[1]["table"]
    return {}


def _model_tables(model: POMDP) -> list[str]:
    """Each of a stationary model's tables, if it is small enough to read."""
    spaces, form = model.spaces, model.emission_given
    states, actions = (list(map(label_text, own)) for own in (model.state_labels, spaces.actions))
    acting = {"action": actions} if spaces.actions != range(1) else {}
    at = " at the covariates' means and first levels" * (model.effects is not None)
    tables = [
        _table(f"First state{at}", model.initial, {}, states),
        _table(f"Next state{at}", model.transition, {**acting, "from": states}, states),
    ]
    for part in channels_of(model):
        of = "" if part.name is None else f" of {label_text(part.name)}"
        seen = symbols = list(map(label_text, part.labels or dict(spaces.emitted)[part.name]))
        if part.name is None:
            paid = [""] if spaces.rewards is None else [f" {x:+g}" for x in spaces.rewards]
            ended = ["", " ends"][: 1 + spaces.ends]
            symbols = list(map("".join, itertools.product(seen, paid, ended)))
        given = {"state": states} if form == "state" else {**acting, "state": states}
        if form == "move" and not part.measured:
            given = {**acting, "from": states, "to": states}
        if form != "state" and part.first is not None:
            tables.append(_table(f"First observation{of}", part.first, {"state": states}, seen))
        tables.append(_table(f"Emission{of}", part.later, given, symbols))
    return tables


def _table(title: str, values: Any, axes: dict[str, list[str]], columns: list[str]) -> str:
    form = ".3f"
    if hasattr(values, "parameters"):
        columns, form = list(values.parameters), ".6g"
        values = np.stack(list(values.parameters.values()), -1)
    rows = np.reshape(np.asarray(values), (-1, len(columns)))
    if len(rows) > _MOST_ROWS or len(columns) > _MOST_COLUMNS:
        return f"{title}: {len(rows):,} by {len(columns):,} is too large to print; --out writes it"
    lines = [
        [*labels, *(format(number, form) for number in row)]
        for labels, row in zip(itertools.product(*axes.values()), rows, strict=True)
    ]
    return grid(title, [*axes, *columns], lines, len(axes))


def _coefficients(fitted: Any) -> list[str]:
    if fitted.model.effects is None:
        return []
    title, table = "Log odds against state 0, with 95% intervals", fitted.coefficients
    if len(table) > _MOST_ROWS:
        return [f"{title}: {len(table):,} rows are too many to print; --out writes them"]
    return [_frame(title, table)]


def _frame(title: str, frame: Any) -> str:
    """A DataFrame whose numbers come last, as text."""

    def text(cell: Any) -> str:
        return (
            "" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else label_text(cell)
        )

    frame = frame.iloc[:, :_MOST_COLUMNS].astype(object)
    lines = [list(map(text, row)) for row in frame.where(frame.notna(), None).to_numpy()]
    labels = sum(not isinstance(cell, float) for cell in frame[:1].to_numpy().flat)
    return grid(title, list(map(str, frame.columns)), lines, labels)
