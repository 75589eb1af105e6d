"""The command's cache of compiled programs."""

import contextlib
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_FAILED = "Error (reading|writing) persistent compilation cache entry for '(.*?)'"


def cache_compilations() -> None:
    """Turn on JAX's persistent cache, through the variables that it reads when it is imported."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault(_FOLDER, os.path.join(home, "omle_jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    show = warnings.showwarning

    # A cache that cannot be read or written only costs time, so JAX's warning is not shown.
    def mend_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        failed = re.match(_FAILED, str(message))
        if failed is None:
            show(message, *details, **more)
        elif failed[1] == "reading":
            _forget(failed[2])

    warnings.filterwarnings("always", _FAILED)
    warnings.showwarning = mend_or_show


def _forget(function: str) -> None:
    """Remove a function's entries: JAX names no file, and never overwrites a damaged one."""
    for file in Path(os.environ[_FOLDER]).glob(f"{glob.escape(function)}-*-cache"):
        with contextlib.suppress(OSError):
            file.unlink()
