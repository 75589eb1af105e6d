"""Replaces a file all at once, or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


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
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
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
