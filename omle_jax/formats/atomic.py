"""Writing safely: a file whole or not at all, a folder by one process, and text as text."""

import contextlib
import errno
import functools
import json
import os
import re
import secrets
import stat
import time
import unicodedata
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


def check_replaceable(path: Path, overwrite: bool | None, same_kind: Callable[[], Any]) -> None:
    """Refuse any file if `overwrite` is False, and one of another kind unless it is True."""
    if overwrite or not path.is_file():
        return
    if overwrite is not None:
        raise ValueError(f"{path} exists; pass overwrite=True to replace it")
    if path.stat().st_size and not same_kind():
        raise ValueError(
            f"{path} holds a saved run or another kind of file; pass overwrite=True to replace it"
        )


def opens_with(path: Path, pattern: bytes) -> bool:
    """Whether a regular expression matches at the start of a file."""
    with path.open("rb") as file:
        return bool(re.match(pattern, file.read(2**22)))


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


@contextlib.contextmanager
def claimed_folder(path: Path) -> Iterator[None]:
    """Make a folder, see that it can be written, and keep other runs and fits out of it.

    A kill releases the lock. Where the file system has no locks, nothing is kept out.
    """
    import filelock

    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise ValueError(f"{path} is a file; give a folder for the results") from None
    except OSError as error:
        raise ValueError(f"cannot make the folder {path}: {error.strerror}") from None
    # A soft lock would outlast a kill, and keep out the job that restarts on another host.
    lock = filelock.FileLock(path / ".lock", blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"another run is writing to {path} now; use another folder") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
            raise ValueError(f"cannot write to {path}: {error.strerror}") from None
    try:
        yield
    finally:
        # Removed while it is held, so that a process forked meanwhile keeps nobody out.
        with contextlib.suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


def strict_json(value: Any) -> str:
    """One line of JSON that every parser reads, with null for each number that is not finite."""
    lenient = json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
    return json.dumps(json.loads(lenient, parse_constant=lambda _: None))


def write_csv(frame: Any, path: Path) -> None:
    """Write a DataFrame as UTF-8 that a spreadsheet opens without running any of it."""
    import pandas as pd

    def inert(cell: Any) -> Any:
        text = unicodedata.normalize("NFKC", cell) if isinstance(cell, str) else ""
        first = next((sign for sign in text if unicodedata.category(sign)[0] not in "CZ"), "")
        return f"'{cell}" if first in ("=", "+", "-", "@") else cell

    frame = frame.rename(columns=inert)
    for place, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biufmM":  # As objects, so that whole numbers stay whole by blanks.
            frame.isetitem(place, pd.Series(map(inert, frame.iloc[:, place]), frame.index, object))
    with replacing(path) as file:
        # A cell is quoted if it holds a character of the line end, so that has both.
        frame.to_csv(file, index=False, lineterminator="\r\n")
