"""Saved files: a zip of a JSON manifest and NumPy arrays (docs/saved-files.md)."""

import contextlib
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from omle_jax.base.checks import check_memory
from omle_jax.formats.atomic import check_replaceable, replacing
from omle_jax.storage.migrations import VERSION, Record, migrate
from omle_jax.storage.records import Saved, from_record, to_record

FORMAT = "omle_jax"
MANIFEST = "manifest.json"
RUN_FILE, MODEL_FILE = "run.omle", "model.omle"


def save(thing: Saved, path: str | os.PathLike[str], *, overwrite: bool | None = None) -> None:
    """Write a `POMDP`, `Policy`, `Episodes` or run to one file, by convention named `*.omle`.

    The file is replaced all at once: if the disk is full, this raises `OSError` and the old file
    is whole.

    Args:
        thing: What to save.
        path: The file. Missing folders are made.
        overwrite: True replaces any file, and False none. Left out, only a model replaces a
            model, a policy a policy and episodes episodes.
    """
    path = Path(path).expanduser()
    record = to_record(thing)
    try:
        from_record(record)
    except ValueError as error:
        raise ValueError(
            f"this {record['kind']} is not valid, so it was not saved: {error}"
        ) from None
    # A run cannot be made again, so not even another run takes its place unasked.
    check_replaceable(path, overwrite, lambda: _saved_kind(path) == record["kind"] != "run")
    write_archive(thing, path, {}, {})


def load(path: str | os.PathLike[str]) -> Any:
    """Read the `POMDP`, `Policy`, `Episodes` or run that `save` wrote. No code in the file is run.

    `path` may also be the folder of a run or of a fit. A file that is damaged, is of another
    kind or comes from a newer version raises `ValueError`.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        held = [path / name for name in (RUN_FILE, MODEL_FILE) if (path / name).exists()]
        if not held:
            raise ValueError(f"the folder {path} holds neither {RUN_FILE} nor {MODEL_FILE}")
        path = held[0]
    return read_archive(path)[0]


def read_archive(path: Path) -> tuple[Any, dict[str, Any], dict[str, np.ndarray]]:
    """The thing, the JSON values and the arrays that `write_archive` was given."""
    with _opened(path) as (archive, manifest):
        if manifest["version"] > VERSION:
            raise ValueError(
                f"{path} is in format version {manifest['version']}, from a newer omle_jax; this "
                f"one reads up to version {VERSION}, so upgrade it"
            )
        check_memory(f"loading {path}", sum(member.file_size for member in archive.infolist()))
        with _as_damage(path):
            content, extras = _with_arrays(manifest["content"], archive), dict(manifest["extras"])
            migrate(manifest["version"], content, extras)
            arrays = {name: _read(archive, at) for name, at in manifest["extra_arrays"].items()}
            return from_record(content), extras, arrays


def write_archive(
    thing: Saved, path: Path, extras: Mapping[str, Any], extra_arrays: Mapping[str, Any]
) -> None:
    """Save `thing` over whatever is at `path`, with further JSON values and arrays beside it."""
    record = to_record(thing)
    members: dict[str, np.ndarray] = {}

    def stored(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray):
            members[f"{name}.npy"] = value
            return {"array": f"{name}.npy"}
        if isinstance(value, dict):
            return {key: stored(field, f"{name}/{key}") for key, field in value.items()}
        return value

    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "content": stored(record, record["kind"]),
        "extras": dict(extras),
        "extra_arrays": {
            name: stored(np.asarray(array), f"extra/{number}")
            for number, (name, array) in enumerate(extra_arrays.items())
        },
    }
    text = json.dumps(manifest, default=_plain)
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        with archive.open(MANIFEST, "w") as member:
            member.write(text.encode())
        for name, array in members.items():
            with archive.open(name, "w", force_zip64=array.nbytes > 2**30) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"{value!r} cannot be saved; a metric must be a number, text or a list")
    return value.tolist()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, Any]]]:
    """The archive and its manifest, whatever its version."""
    foreign = ValueError(
        f"{path} is not a file that omle_jax saved; read_pomdp reads .POMDP files, and "
        "read_episodes tables"
    )
    try:
        file = path.open("rb")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    with file:
        # The manifest comes first, so even a file that lost its end shows whose it is.
        head = file.read(64)
        ours = MANIFEST.encode() in head or (len(head) < 64 and b"PK".startswith(head[:2]))
        if not ours and not zipfile.is_zipfile(file):
            raise foreign
        with _as_damage(path):
            archive = zipfile.ZipFile(file)
            listed = ours or MANIFEST in archive.namelist()
            manifest = json.loads(archive.read(MANIFEST)) if listed else None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise foreign
        if type(manifest.get("version")) is not int or manifest["version"] < 1:
            raise ValueError(f"{path} is damaged: its manifest has no format version")
        yield archive, manifest


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    except KeyError as error:
        raise ValueError(f"{path} is damaged: a part is missing or unknown ({error})") from None
    # The zip, JSON and NumPy readers raise a dozen unrelated types for bad bytes.
    except Exception as error:
        raise ValueError(f"{path} is damaged: {str(error) or 'it ends early'}") from None


def _with_arrays(content: Record, archive: zipfile.ZipFile) -> Record:
    """A record from the manifest, with its arrays in place of their names."""
    record = dict(content)
    for name, value in content.items():
        if isinstance(value, dict):
            record[name] = (
                _with_arrays(value, archive) if "kind" in value else _read(archive, value)
            )
    return record


def _read(archive: zipfile.ZipFile, reference: dict[str, str]) -> np.ndarray:
    # Reading the whole member checks its CRC before NumPy trusts the shape in its header.
    whole = io.BytesIO(archive.read(reference["array"]))
    return np.lib.format.read_array(whole, allow_pickle=False)


def _saved_kind(path: Path) -> str | None:
    with contextlib.suppress(ValueError, KeyError, TypeError), _opened(path) as (_, manifest):
        return manifest["content"]["kind"] if manifest["version"] <= VERSION else None
    return None
