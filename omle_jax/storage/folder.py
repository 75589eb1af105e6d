"""The folder of a run: a checkpoint, and one line of metrics per round (docs/checkpoints.md)."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jax import process_index
from jax.sharding import Mesh

from omle_jax.formats.atomic import patiently, replacing
from omle_jax.inference.sharding import gathered, spans_processes
from omle_jax.learners.driver import Progress
from omle_jax.learners.run import History, Run
from omle_jax.storage.archive import MODEL_FILE, RUN_FILE, read_archive, write_archive
from omle_jax.storage.lock import claimed_folder
from omle_jax.storage.settings import Settings, differences
from omle_jax.storage.states import decode_state, encode_state
from omle_jax.storage.strict import strict_json

METRICS_FILE = "metrics.jsonl"

# Rounds go without a checkpoint only while writing has taken more than this.
_FREE_SECONDS, _SHARE_OF_TIME = 2.0, 0.25


def run_so_far(progress: Progress) -> Run:
    """An unfinished run: its episodes and history, with no policy."""
    return Run(None, None, progress.data, History(progress.rows))


class RunFolder:
    """Keeps a run on the disk as it goes. `open_folder` makes one.

    Attributes:
        path: This process's folder.
        progress: Where the run stands.
        finished: The result, if the folder held a run that had finished.
    """

    def __init__(self, path: Path, settings: Settings, mesh: Mesh | None) -> None:
        self.path, self._settings, self._mesh = path, settings, mesh
        self.progress = Progress()
        self.finished: Run | None = None
        self._state: tuple[Any, dict[str, np.ndarray]] = None, {}
        self._state_round = 0
        self._began, self._writing = time.monotonic(), 0.0

    def restore(self) -> None:
        """Take up the checkpoint, if there is one."""
        progress, file = self.progress, self.path / RUN_FILE
        if file.exists():
            run, extras, arrays = read_archive(file)
            if not isinstance(run, Run) or not isinstance(extras.get("settings"), dict):
                raise ValueError(f"{file} is not a checkpoint that learn wrote, so it cannot go on")
            if changed := differences(extras["settings"], self._settings):
                raise ValueError(
                    f"the run in {self.path} has other settings: {'; '.join(changed)}. Resume "
                    "with its own, or use another folder"
                )
            progress.rows, progress.parts = list(run.history), [run.data]
            progress.state = decode_state(extras.get("state"), arrays, self._mesh)
            self.finished = None if run.policy is None else run
        self._agree()
        self._copy_state()
        self._write_metrics()

    def after_round(self) -> None:
        """Record the round that has just finished."""
        began = time.monotonic()
        self._copy_state()
        if self._writing <= _FREE_SECONDS + _SHARE_OF_TIME * (began - self._began):
            self._write_checkpoint()
            self._writing += time.monotonic() - began
        file = self.path / METRICS_FILE
        try:
            with patiently(file.open, "ab") as lines:
                lines.write(_line(self.progress.rows[-1]))
        except OSError as error:
            raise OSError(error.errno, f"cannot write {file}: {error.strerror}") from None

    def interrupted(self) -> None:
        """Record every finished episode, those of an unfinished round too."""
        self._write_checkpoint()
        self._write_metrics()

    def finish(self, run: Run) -> None:
        """Put the result in the checkpoint's place."""
        write_archive(run, self.path / RUN_FILE, {"settings": self._settings}, {})

    def _agree(self) -> None:
        """Bring all processes to the same round, since a learner's steps need them all at once."""
        progress = self.progress
        own = [len(progress.rows), progress.state is not None, self.finished is not None]
        rounds, restored, finished = gathered(self._mesh, np.array(own)).T
        if not finished.all():
            self.finished = None
        if rounds.min() < rounds.max() or not restored.all():
            progress.state, progress.rows = None, progress.rows[: rounds.min()]

    def _copy_state(self) -> None:
        # Copied between rounds, since a learner may change its state in place during one.
        self._state = encode_state(self.progress.state, self._mesh)
        self._state_round = len(self.progress.rows)

    def _write_checkpoint(self) -> None:
        state, arrays = self._state if self._state_round == len(self.progress.rows) else (None, {})
        extras = {"settings": self._settings, "state": state}
        write_archive(run_so_far(self.progress), self.path / RUN_FILE, extras, arrays)

    def _write_metrics(self) -> None:
        with replacing(self.path / METRICS_FILE) as file:
            file.writelines(map(_line, self.progress.rows))


@contextlib.contextmanager
def open_folder(
    out: str | os.PathLike[str], settings: Settings, mesh: Mesh | None, resume: bool
) -> Iterator[RunFolder]:
    """The folder `out`, for this run alone. One that holds a run is opened only to resume it."""
    root = Path(out).expanduser()
    shared = spans_processes(mesh)
    path = root / f"process-{process_index()}" if shared else root
    if (root / RUN_FILE if shared else root / "process-0" / RUN_FILE).exists():
        raise ValueError(f"the run in {root} has another number of processes; use another folder")
    with claimed_folder(path):
        if (root / MODEL_FILE).exists():
            raise ValueError(f"{root} holds a fitted model; use another folder")
        held = [path / name for name in (RUN_FILE, METRICS_FILE)]
        if not resume and any(file.exists() and file.stat().st_size for file in held):
            raise ValueError(
                f"{root} already holds a run; pass resume=True to go on with it, or use another "
                "folder"
            )
        folder = RunFolder(path, settings, mesh)
        folder.restore()
        yield folder


def saved_settings(path: Path) -> Settings:
    """The settings of the run in a folder; none if it holds no checkpoint."""
    file = path / RUN_FILE
    settings = read_archive(file)[1].get("settings") if file.is_file() else None
    return settings if isinstance(settings, dict) else {}


def _line(row: dict[str, Any]) -> bytes:
    return f"{strict_json(row)}\n".encode()
