"""A progress bar for long calls, on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

_COUNTED = "{desc} |{bar:20}| {n:,.0f}/{total:,.0f} {unit}, {remaining} left{postfix}"


def check_show(show: Any) -> bool | None:
    """Return a user's `progress` argument."""
    if show is not None and not isinstance(show, bool):
        raise ValueError(f"progress must be True, False or None, not {show!r}")
    return show


@contextlib.contextmanager
def progress_bar(
    description: str, total: float | None, show: bool | None, start: float = 0, unit: str = ""
) -> Iterator[Callable[..., None]]:
    """Yields `update(completed, note="")`, which moves the bar and sets the text beside it.

    `completed` goes from `start` to `total`, which is None if it is not known. If `show` is None,
    the bar shows only in a terminal or a notebook.
    """
    from tqdm import tqdm

    if check_show(show) is None:
        show = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    with tqdm(
        desc=description, total=total, initial=min(start, total or 0), unit=unit, disable=not show,
        bar_format=_COUNTED if total else "{desc} {elapsed}{postfix}", miniters=0, smoothing=0,
    ) as bar:  # fmt: skip

        def update(completed: float, note: str = "") -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(min(completed, total or completed) - bar.n)

        yield update
