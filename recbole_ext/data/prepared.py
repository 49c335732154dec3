"""The sorted, filtered and split arrays of a large log, which are kept beside its atomic files.

NAME.arrays has a folder for the digest of those files. In it, each way of reading them has a JSON file, and each array
a .npy file that is named by its own digest. Runs link to the arrays. Whatever is missing or damaged is made again.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext import mapped
from recbole_ext.data.dataset import Dataset
from recbole_ext.files import cache_folder, file_digest, is_writable, make_folder, staging_folder, write_json
from recbole_ext.io.dataset_files import RECORD, arrays_folder, own_files
from recbole_ext.progress import Progress

_REPORTS = ("note", "warn", "unused")


class _Recording(Progress):
    """Keeps what the first reading says, so that later ones can say it too."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self.said = progress, list[tuple[str, list[Any]]]()
        self.task = progress.task  # type: ignore[method-assign]

    def say(self, kind: str, arguments: list[Any]) -> None:
        self.said.append((kind, arguments))
        getattr(self._progress, _REPORTS[_REPORTS.index(kind)])(*arguments)

    def note(self, text: str) -> None:
        self.say("note", [text])

    def warn(self, text: str) -> None:
        self.say("warn", [text])

    def unused(self, keys: Collection[str], text: str) -> None:
        self.say("unused", [list(keys), text])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _homes(folder: Path) -> list[Path]:
    """The second is for a data set whose folder is read-only."""
    return [arrays_folder(folder), cache_folder() / "arrays" / _digest(folder.resolve())]


def _version(folder: Path) -> str:
    """Of the data set's files, and of the code that reads them."""
    files = [*own_files(folder), folder / RECORD, *Path(__file__).parent.glob("*.py")]
    return _digest({path.name: file_digest(path) for path in files if path.exists()})


def _open(entry: Path, is_new: bool = False) -> tuple[Dataset, list[Any]]:
    """The arrays of a new entry have just been hashed."""
    record, arrays = json.loads(entry.read_bytes()), {}
    if record.pop("digest") != _digest(record):
        raise ValueError(entry)
    for name, digest in record["arrays"].items():
        path = entry.with_name(f"{digest}.npy")
        if not is_new and file_digest(path) != digest:
            raise ValueError(path)
        array = mapped.load(path)
        arrays[name] = array if mapped.is_large(len(array)) else np.array(array)
    return Dataset.from_stored(arrays, record["texts"]), record["said"]


def _write(entry: Path, data: Dataset, said: list[Any]) -> None:
    make_folder(entry.parent)
    for outdated in {*entry.parents[1].iterdir()} - {entry.parent}:
        shutil.rmtree(outdated, ignore_errors=True)
    (arrays, texts), digests = data.stored(), {}
    with staging_folder(entry) as staging:
        for name, array in arrays.items():
            mapped.save(new := staging / "array.npy", array)
            digests[name] = digest = file_digest(new)
            if not (path := entry.with_name(f"{digest}.npy")).exists() or file_digest(path) != digest:
                new.replace(path)
    record = {"arrays": digests, "texts": texts, "said": said}
    write_json(entry, record | {"digest": _digest(record)}, indent=None)


def prepared(folder: Path, reading: Any, read: Callable[[Progress], Dataset], progress: Progress) -> Dataset:
    """What `read` gives for this data set. `reading` has all else that the result depends on."""
    homes, recording, name = _homes(folder), _Recording(progress), f"{_digest(reading)}.json"
    for kept in filter(Path.is_dir, homes):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            data, said = _open(kept / _version(folder) / name)
            for report in said:
                recording.say(*report)
            return data
    before = [(path, path.stat().st_mtime_ns) for path in own_files(folder)]
    data, home = read(recording), next(filter(is_writable, homes), None)
    unchanged = before == [(path, path.stat().st_mtime_ns) for path in own_files(folder)]
    if not (mapped.is_large(len(data.items)) and home and unchanged):
        return data
    with progress.task(f"Keeping the sorted events in {home}", None):
        _write(entry := home / _version(folder) / name, data, recording.said)
    return _open(entry, is_new=True)[0]
