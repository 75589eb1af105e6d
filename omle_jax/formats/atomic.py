"""Replaces a file all at once, or not at all."""

import contextlib
import errno
import functools
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)  # seconds


def patiently(operation: Callable[..., Any], *arguments: Any) -> Any:
    """Try again for a moment what is refused, as it is while another program holds a file open."""
    for pause in _PAUSES:
        try:
            return operation(*arguments)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EBUSY):
                raise
        time.sleep(pause)
    return operation(*arguments)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is written and on the disk.

    A failure, or a kill at any moment, leaves what was at `path` whole. Missing folders are made.
    """
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a folder or a device; give the path of a file")
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
        # It is never open to more people than the old file was, even if chmod is refused.
        opener = functools.partial(os.open, mode=0o666 if mode is None else mode)
        with patiently(functools.partial(open, opener=opener), temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            with contextlib.suppress(OSError):
                os.chmod(temporary, mode)
        patiently(os.replace, temporary, target)
    except OSError as error:
        kept = "; the file that was there is unchanged" if target.exists() else ""
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}{kept}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    # This makes the renaming outlast a power cut, on the systems that can sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
