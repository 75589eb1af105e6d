"""A folder for results that one process has to itself."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

LOCK_FILE = ".lock"


@contextlib.contextmanager
def claimed_folder(path: Path) -> Iterator[None]:
    """Make a folder, see that it can be written, and keep other runs and fits out of it.

    A kill releases the lock. Where the file system has no locks, nothing is kept out.
    """
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise ValueError(f"{path} is a file; give a folder for the results") from None
    except OSError as error:
        raise ValueError(f"cannot make the folder {path}: {error.strerror}") from None
    file = path / LOCK_FILE
    with _locked(file):
        try:
            yield
        finally:
            # Removed while it is held, so that a process forked meanwhile keeps nobody out.
            with contextlib.suppress(OSError):
                file.unlink()


def _locked(file: Path) -> BinaryIO:
    # NFS locks only a regular file that is open for writing.
    while True:
        try:
            handle = file.open("ab")
        except OSError as error:
            raise ValueError(f"cannot write to {file.parent}: {error.strerror}") from None
        if not _lock(handle):
            handle.close()
            raise ValueError(f"another run is writing to {file.parent} now; use another folder")
        # Its last holder may have removed it between the opening and the locking.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(handle.fileno()), file.stat()):
                return handle
        handle.close()


def _lock(handle: BinaryIO) -> bool:
    """Take the lock; False only if another has it."""
    try:
        import fcntl

        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:
        return not isinstance(error, BlockingIOError)
    return True
