"""The flags that describe a table, as the keywords of `read_episodes`."""

from collections.abc import Callable
from typing import Any

from omle_jax.cli.sources import open_source


def table_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The keywords for flags of the same names."""
    keywords = dict(flags)
    for name, read in (("wide", _columns), ("missing", _codes), ("bins", _bins)):
        keywords[name] = _by_name(f"--{name}", flags[name], read)
    if flags["like"] is not None:
        thing = open_source(flags["like"])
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
