"""The folder of a run: a checkpoint, and one line of metrics per round (docs/checkpoints.md)."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from jax import process_index
from jax.sharding import Mesh

from omle_jax.data.episodes import Episodes
from omle_jax.environments.environment import Environment
from omle_jax.environments.player import Player
from omle_jax.formats.atomic import claimed_folder, patiently, replacing, strict_json
from omle_jax.inference.sharding import gathered, spans_processes
from omle_jax.learners.driver import Budget, Progress
from omle_jax.learners.protocol import Recommendation, Run
from omle_jax.storage.archive import MODEL_FILE, RUN_FILE, read_archive, write_archive
from omle_jax.storage.settings import Settings, differences, set_fields
from omle_jax.storage.states import decode_state, encode_state

METRICS_FILE, JOURNAL_FILE, EARLIER_FILE = "metrics.jsonl", "journal.jsonl", "earlier.omle"

# For the writing of checkpoints, and for the learner's best so far: the seconds that each may
# take in all, and the share of the run's time that it may take beyond those.
_WRITING, _PREVIEWS = (2.0, 0.25), (0.5, 0.1)


class Allowance:
    """Lets a chore be done after a round only while it has taken little of the run's time."""

    def __init__(self, seconds: float, share: float) -> None:
        self._left, self._share, self._began = seconds, share, time.monotonic()

    def run(self, chore: Callable[[], None], mesh: Mesh | None = None) -> None:
        """Do the chore if there is time: on every process of `mesh`, or on none."""
        began = time.monotonic()
        if gathered(mesh, np.array(self._left + self._share * (began - self._began) >= 0)).all():
            chore()
            self._left -= time.monotonic() - began


class RunFolder:
    """Keeps a run on the disk as it goes, in a folder that `open_folder` has claimed.

    Attributes:
        path: This process's folder.
        planned: The budget that the run was started with.
        finished: The result, if the folder held a run that had finished this budget.
    """

    def __init__(
        self, path: Path, environment: Environment, budget: Budget, progress: Progress, mesh: Any
    ) -> None:
        self.path, self.planned = path, budget
        self.finished: Run | None = None
        self._source, self._budget = environment.source, budget
        self._progress, self._mesh = progress, mesh
        self._settings: Settings = {}
        self._state: tuple[Any, dict[str, np.ndarray]] = None, {}
        self._learned = 0
        self._journal: BinaryIO | None = None
        self._writing, self._previews = Allowance(*_WRITING), Allowance(*_PREVIEWS)

    def restore(self, describe: Callable[..., Settings]) -> None:
        """Take up what the folder holds. `describe` is `run_settings`, given all but `fields`."""
        progress, source, file = self._progress, self._source, self.path / RUN_FILE
        self._settings, position = describe(), None
        if file.exists():
            run, extras, arrays = read_archive(file)
            if not isinstance(run, Run) or "settings" not in extras:
                raise ValueError(f"{file} is not a checkpoint that learn wrote, so it cannot go on")
            self._check(extras["settings"], describe(fields=extras.get("fields", set_fields)))
            progress.rows, progress.parts = list(run.history), [run.data]
            progress.began -= extras["seconds"]
            progress.state = decode_state(extras["state"], arrays, self._mesh)
            progress.learned = extras["learned"]
            progress.best = None if run.policy is None else Recommendation(run.policy, run.model)
            position = decode_state(extras["position"], arrays, None)
            self.planned, source.played = Budget(*extras["planned"]), len(run.data)
            same = Budget(*extras["budget"]) == self._budget
            self.finished = run if extras["finished"] and same else None
        records = _records(self.path / JOURNAL_FILE)
        if records:
            self._check(records[0], self._settings)
        if isinstance(source, Player):
            source.take_up(progress.parts, records[1:], position)
            # Other environments' episodes follow from the key, and are simply drawn again.
            source.journal = None if source.lanes.simulated else self._record
        if (played := progress.spent.episodes) > (self._budget.episodes or played):
            raise ValueError(
                f"the run in {self.path} has played {played:,} episodes, more than "
                f"episodes={self._budget.episodes}; ask for at least as many, or use another folder"
            )
        self._agree()
        if progress.earlier is not None and not played:
            write_archive(progress.earlier, self.path / EARLIER_FILE, {}, {})
        if self.finished is None:
            self._copy_state()
            self.save() if records else self._write_metrics()

    def after_round(self, update_best: Callable[[], None]) -> None:
        """Record the round that has just finished."""

        def write() -> None:
            self._copy_state()
            self._write_checkpoint(self._progress.unfinished(), False)

        self._previews.run(update_best, self._mesh)
        self._writing.run(write)
        with _writing(file := self.path / METRICS_FILE), patiently(file.open, "ab") as lines:
            lines.write(_line(self._progress.rows[-1]))

    def save(self) -> None:
        """Record every finished episode, those of an unfinished round too."""
        if self._progress.parts:
            self._write_checkpoint(self._progress.unfinished(), False)
        self._write_metrics()

    def finish(self, run: Run) -> None:
        """Put the result in the checkpoint's place, with all that extending it would need."""
        self._copy_state()
        self._write_checkpoint(run, True)

    def close(self) -> None:
        """Close the journal."""
        if self._journal is not None:
            self._journal.close()
        self._journal = None

    def _check(self, saved: Settings, now: Settings) -> None:
        if changed := differences(saved, now):
            raise ValueError(
                f"the run in {self.path} has other settings: {'; '.join(changed)}. Resume with "
                "its own, or use another folder"
            )

    def _agree(self) -> None:
        """Bring all processes to the same round, since a learner's steps need them all at once."""
        progress = self._progress
        learned = -1 if progress.state is None else progress.learned
        own = [len(progress.rows), learned, self.finished is not None]
        rounds, learned, finished = gathered(self._mesh, np.array(own)).T
        if not finished.all():
            self.finished = None
        if np.ptp(rounds) or np.ptp(learned):
            progress.state, progress.rows = None, progress.rows[: rounds.min()]

    def _copy_state(self) -> None:
        # Copied between rounds, since a learner may change its state in place during one.
        self._state = encode_state(self._progress.state, self._mesh)
        self._learned = self._progress.learned

    def _write_checkpoint(self, run: Run, finished: bool) -> None:
        position, arrays = encode_state(getattr(self._source, "position", None), None, "position ")
        extras = {
            "settings": self._settings,
            "budget": self._budget,
            "planned": self.planned,
            "seconds": self._progress.spent.seconds,
            "finished": finished,
            "state": self._state[0],
            "learned": self._learned,
            "position": position,
        }
        write_archive(run, self.path / RUN_FILE, extras, self._state[1] | arrays)
        self.close()
        patiently((self.path / JOURNAL_FILE).unlink, True)

    def _write_metrics(self) -> None:
        with replacing(self.path / METRICS_FILE) as file:
            file.writelines(map(_line, self._progress.rows))

    def _record(self, record: list[Any]) -> None:
        """Add an episode to the journal, whose first line is the settings."""
        with _writing(self.path / JOURNAL_FILE) as file:
            if self._journal is None:
                self._journal = patiently(file.open, "wb")
                self._journal.write(_line(self._settings))
            self._journal.write(f"{json.dumps(record)}\n".encode())
            self._journal.flush()


@contextlib.contextmanager
def open_folder(out: str | os.PathLike[str], mesh: Mesh | None, resume: bool) -> Iterator[Path]:
    """This process's folder in `out`, for this run alone. One that holds a run needs `resume`."""
    root = Path(out).expanduser()
    shared = spans_processes(mesh)
    path = root / f"process-{process_index()}" if shared else root
    if (root / RUN_FILE if shared else root / "process-0" / RUN_FILE).exists():
        raise ValueError(f"the run in {root} has another number of processes; use another folder")
    with claimed_folder(path):
        if (root / MODEL_FILE).exists():
            raise ValueError(f"{root} holds a fitted model; use another folder")
        held = [path / name for name in (RUN_FILE, METRICS_FILE, JOURNAL_FILE, EARLIER_FILE)]
        if not resume and any(file.exists() and file.stat().st_size for file in held):
            raise ValueError(
                f"{root} already holds a run; pass resume=True to go on with it, or use another "
                "folder"
            )
        yield path


def saved_earlier(path: Path) -> Episodes | None:
    """The episodes that the run in a folder was given as `data`."""
    return read_archive(path / EARLIER_FILE)[0] if (path / EARLIER_FILE).exists() else None


def saved_settings(path: Path) -> Settings:
    """The settings and the budget of the run in a folder; none if it holds no checkpoint."""
    extras = read_archive(path / RUN_FILE)[1] if (path / RUN_FILE).is_file() else {}
    if "settings" not in extras:
        return {}
    return extras["settings"] | dict(zip(Budget._fields, map(repr, extras["budget"]), strict=True))


def _records(journal: Path) -> list[Any]:
    """A journal's lines, up to one that a kill or a power cut has left in part."""
    records = []
    with contextlib.suppress(FileNotFoundError, ValueError):
        for line in journal.read_bytes().split(b"\n")[:-1]:
            records.append(json.loads(line))
    return records


@contextlib.contextmanager
def _writing(file: Path) -> Iterator[Path]:
    try:
        yield file
    except OSError as error:
        raise OSError(error.errno, f"cannot write {file}: {error.strerror}") from None


def _line(row: dict[str, Any]) -> bytes:
    return f"{strict_json(row)}\n".encode()
