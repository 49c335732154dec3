"""A run's folder. It holds only JSON, YAML, CSV, safetensors and plain arrays, so opening it executes nothing.

Nothing here imports PyTorch: a run exists, and can be resumed, a moment after its command starts.

digests.json lists the files that are at rest: the run's inputs from the start, and all the others once it is finished.
A file is taken off the list before it is changed, so no crash leaves a file with a wrong digest.
"""

import copy
import hashlib
import json
import re
import secrets
import shlex
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import filelock
import safetensors.numpy

from recbole_ext import machine, mapped
from recbole_ext.config import yaml_io
from recbole_ext.config.settings import Settings
from recbole_ext.errors import BadOutput, Damaged, NotFound, Unsupported, some
from recbole_ext.files import (
    file_digest,
    make_folder,
    move_folder,
    staging_folder,
    write_atomically,
    write_json,
    writing,
)
from recbole_ext.runs.migrate import FORMAT, migrate
from recbole_ext.runs.provenance import Provenance
from recbole_ext.tasks import RunData, Task, all_tasks, restore, task_of
from recbole_ext.user_models import importing

_LOCK, _PARTIAL = ".lock", ".*.partial"
_LARGE_ARRAYS, _ARRAY = "large_arrays", re.compile(r"events-\d+\.npy")
_RESTORE = "Restore it from a copy, or train a new run."
Data = TypeVar("Data", bound=RunData)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other writers out. The lock ends with the process, however that ends."""
    try:
        lock = filelock.FileLock(folder / _LOCK, timeout=0).acquire()
    except filelock.Timeout:
        raise BadOutput(f"Another process is training in {folder}.", path=folder) from None
    except OSError as error:
        raise BadOutput(
            f"Cannot write in {folder}: {error.strerror}. Work on a copy, as with --output.", path=folder
        ) from error
    with lock:
        for leftover in folder.glob(_PARTIAL):
            leftover.unlink()
        yield


def is_empty(folder: Path) -> bool:
    return all(path.name == _LOCK or path.match(_PARTIAL) for path in folder.glob("*"))


@lru_cache(maxsize=16)
def _parsed(path: Path, digest: str) -> Settings:
    """Parsing YAML is slow, and a command asks for a run's settings several times."""
    return yaml_io.read_mapping(path)


class Run:
    """The files that all runs have. A task names its own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings_file = folder / "settings.yaml"
        self.manifest_file = folder / "run.json"  # Written after the data, so it says that the data is whole.
        self.digests_file = folder / "digests.json"
        self.vocabulary_file = folder / "vocabulary.json"
        self.events_file = folder / "events.safetensors"
        self.last_file = folder / "last.safetensors"
        self.best_file = folder / "best.safetensors"
        self.result_file = folder / "result.json"  # Written last, so it says that the run is finished.

    @classmethod
    def create(cls, settings: Settings, folder: Path | None) -> "Run":
        if folder is None:
            model = settings["model"].rpartition(":")[2]
            name = f"{model}-{settings['dataset']}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            folder = Path(settings["checkpoint_dir"]).expanduser() / name
        run = cls(folder)
        run._refuse_if_used()
        make_folder(folder)
        with locked(folder):
            run._refuse_if_used()
            write_atomically(run.settings_file, yaml_io.dump(settings))
        return run

    def copy_to(self, folder: Path) -> "Run":
        """A copy that can be written, whatever this one's permissions."""
        (copy := Run(folder))._refuse_if_used()
        if folder.resolve().is_relative_to(self.folder.resolve()):
            raise BadOutput(f"{folder} is inside {self.folder}. Give --output a folder outside it.", path=folder)
        with staging_folder(folder.absolute()) as staging, writing(folder):
            for path in sorted(self.folder.rglob("[!.]*")):
                target = staging / path.relative_to(self.folder)
                target.mkdir() if path.is_dir() else shutil.copyfile(path, target)
            move_folder(staging, folder)
        return copy

    def _refuse_if_used(self) -> None:
        if self.settings_file.exists():
            advice = "Use --resume to go on, or another --output."
            raise BadOutput(f"{self.folder} already holds a run.", advice, path=self.folder)
        if not is_empty(self.folder):
            raise BadOutput(f"{self.folder} is not empty. Give --output a new folder.", path=self.folder)

    @classmethod
    def open(cls, folder: Path) -> "Run":
        run = cls(folder)
        if run.manifest_file.exists() or run.last_file.exists() or run.result_file.exists():
            _ = run.manifest
        elif not run.settings_file.is_file():
            raise NotFound(f"{folder} is not a run folder: it has no {run.settings_file.name}.", path=folder)
        return run

    @cached_property
    def task(self) -> Task:
        """A user's class is not imported for this, unless the run has stored nothing yet."""
        if importing.is_users(model := str(self.stored_settings().get("model"))) and self.manifest_file.exists():
            with explaining(self.manifest_file):
                return {task.name: task for task in all_tasks()}[self.manifest["task"]]
        importing.require_trust(model)
        return task_of(model)

    def _data_files(self) -> list[Path]:
        apart = (self.folder / name for name in self.task.stored_apart.values())
        listed = (self.folder / name for name in (self.digests() or {}).get("inputs", ()) if _ARRAY.fullmatch(name))
        return [self.vocabulary_file, self.events_file, *apart, *sorted({*self.folder.glob("events-*.npy"), *listed})]

    def _array_file(self, number: int) -> Path:
        """Of an array that is too large to load. Runs on one log share such files by hard links."""
        return self.folder / f"events-{number}.npy"

    def input_files(self) -> list[Path]:
        """Those that cannot be made again. A run need not have them all."""
        own = (self.folder / name for name in self.task.input_files)
        return [self.settings_file, self.manifest_file, *self._data_files(), *own]

    def derived_files(self) -> list[Path]:
        """Those that a resumed run makes again from its checkpoint."""
        stages = (name for names in self.task.stages.values() for name in names)
        own = (self.folder / name for name in (*stages, *self.task.derived_files, self.task.cases_file))
        return [self.best_file, *own, self.result_file]

    def has(self, path: Path) -> bool:
        """Whether the run has written this optional file, even if the file has since been lost."""
        return path.exists() or self.digest_of(path) is not None

    def discard(self) -> None:
        """Remove a run that was refused before it trained."""
        for path in (self.manifest_file, self.digests_file, *reversed(self.input_files()), self.folder / _LOCK):
            path.unlink(missing_ok=True)
        if not any(self.folder.iterdir()) and self.folder.resolve() != Path.cwd():
            self.folder.rmdir()

    def digests(self) -> dict[str, Any] | None:
        """By file name, under `inputs` and `results`. None if the run has no list."""
        try:
            listed = json.loads(self.digests_file.read_bytes()) if self.digests_file.is_file() else None
            listed = migrate(self.digests_file, listed)
            return listed and {group: dict(listed[group]) for group in ("inputs", "results")}
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            advice = "Restore it from a copy, or delete it to use the folder's files unchecked."
            raise Damaged(f"{self.digests_file} is damaged ({error}).", advice, path=self.digests_file) from error

    def digest_of(self, path: Path) -> str | None:
        return next((group[path.name] for group in (self.digests() or {}).values() if path.name in group), None)

    def list_digests(self, inputs: Iterable[Path], results: Iterable[Path] = ()) -> None:
        groups = {"inputs": inputs, "results": results}
        listed = {
            key: {path.name: file_digest(path) for path in paths if path.exists()} for key, paths in groups.items()
        }
        write_json(self.digests_file, {"format": FORMAT} | listed)

    def unchecked(self) -> str | None:
        """A warning, if the run has lost its digests."""
        if self.manifest_file.exists() and self.digests() is None:
            return f"{self.digests_file} is missing, so a file that was changed or replaced may go unnoticed."
        return None

    def advice_on(self, path: Path) -> str:
        """What to do about a missing or damaged file."""
        resume = f"`recx train --resume {shlex.quote(str(self.folder))}`"
        always = self.settings_file, self.manifest_file, self.vocabulary_file, self.events_file
        if not any(map(Path.exists, always)):  # This is no run's folder.
            return ""
        if path in always or path in self.input_files() or path.name in (self.digests() or {}).get("inputs", ()):
            return _RESTORE
        if path == self.last_file:
            return (
                "Only further training needs it. Restore it from a copy; or, to train again from the start, "
                f"delete it and any result.json, and run {resume}."
            )
        return f"{resume} makes it again." if path in self.derived_files() else ""

    def stored_settings(self) -> Settings:
        """As the file has them, whose comments and spacing do not count. The model is not imported."""
        with explaining(self.settings_file):
            stored = copy.deepcopy(_parsed(self.settings_file, digest := file_digest(self.settings_file)))
        recorded = self.digest_of(self.settings_file)
        if recorded not in (None, digest) and recorded != hashlib.sha256(yaml_io.dump(stored).encode()).hexdigest():
            edits = [f"{key}: {json.dumps(x)}" for key, x in self.manifest["settings"].items() if stored.get(key) != x]
            raise Damaged(
                f"{self.settings_file} was changed after the run wrote it."
                + (f" The run has {some(edits)}." if edits else ""),
                "Undo the change, and give other settings with --set.",
                path=self.settings_file,
            )
        return migrate(self.settings_file, stored) or {}

    def settings(self) -> Any:
        return restore(self.stored_settings())

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return read_record(self.manifest_file)

    def provenance(self) -> Provenance:
        with explaining(self.manifest_file):
            return Provenance(**self.manifest["provenance"]) if self.manifest_file.exists() else Provenance()

    def result(self) -> dict[str, Any]:
        return read_record(self.result_file)

    def save_records(self, settings: Settings, **manifest: Any) -> None:
        """Writes the settings, and the manifest with these changes. The results count as unfinished from here on."""
        manifest = (self.manifest if self.manifest_file.exists() else {}) | manifest
        # JSON has no infinity and only text as keys, and this copy serves only to say what was edited.
        manifest["settings"] = json.loads(json.dumps(settings, default=str), parse_constant=str)
        self.list_digests(self._data_files())
        write_atomically(self.settings_file, yaml_io.dump(settings))
        write_json(self.manifest_file, manifest)
        self.manifest = manifest
        self.list_digests([self.settings_file, self.manifest_file, *self._data_files()])

    def write_data(self, settings: Settings, data: RunData) -> None:
        (arrays, texts), self.task = data.stored(), task_of(settings["model"])
        if large := [name for name, array in arrays.items() if array.ndim and mapped.is_large(len(array))]:
            texts[_LARGE_ARRAYS] = large
        for number, name in enumerate(large):
            mapped.save(self._array_file(number), arrays.pop(name))
        for part, name in self.task.stored_apart.items():
            if content := texts.pop(part, None):
                write_json(self.folder / name, content, indent=None)
        write_json(self.vocabulary_file, texts, indent=None)
        write_atomically(self.events_file, safetensors.numpy.save(arrays))

    def save_data(self, settings: Settings, data: RunData, threads: int, provenance: Provenance) -> None:
        self.write_data(settings, data)
        manifest = {"format": FORMAT, "data_fingerprint": data.fingerprint(), "threads": threads}
        manifest |= {"task": self.task.name, "chosen": list(self.task.choices(data))}
        self.save_records(settings, **manifest, versions=machine.versions(), provenance=asdict(provenance))

    def save_result(self, result: dict[str, Any]) -> dict[str, Any]:
        """Finishes the run. Its manifest may hold `fixed_results`, which no further training changes."""
        result = {"format": FORMAT, "warnings": []} | result | self.manifest.get("fixed_results", {})
        write_json(self.result_file, result)
        self.list_digests(self.input_files(), [self.last_file, *self.derived_files()])
        return result

    def data(self, kind: type[Data]) -> Data:
        vocabulary, large = read_record(self.vocabulary_file), {}
        for number, name in enumerate(vocabulary.pop(_LARGE_ARRAYS, ())):
            with reading(path := self._array_file(number)):
                large[name] = mapped.load(path)
        with reading(self.events_file):
            data = kind.from_stored(safetensors.numpy.load_file(self.events_file) | large, vocabulary)
            is_checked = large and self.digests()  # A second pass over a large log would show nothing new.
            if (
                self.manifest_file.exists()
                and not is_checked
                and data.fingerprint() != self.manifest["data_fingerprint"]
            ):
                raise ValueError(f"with {self.vocabulary_file.name}, it does not match {self.manifest_file.name}")
        return data


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turns any failure to make sense of a stored file into one message."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, EOFError, safetensors.SafetensorError) as error:
        detail = str(error).partition("\n")[0]
        reason = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({detail})"
        raise Damaged(f"{path} is {reason}.", Run(path.parent).advice_on(path), path=path) from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Checks the file's digest, and then explains any failure to read it. A file with no digest passes."""
    with explaining(path):
        if (digest := Run(path.parent).digest_of(path)) and digest != file_digest(path):
            raise ValueError("it was changed or replaced after the run wrote it, and does not match digests.json")
        yield


def read_record(path: Path) -> dict[str, Any]:
    """A JSON object of a run, a study or a search, in today's format."""
    with explaining(path):
        record = dict(json.loads(path.read_bytes()))
        if isinstance(found := record.get("format"), int) and found > FORMAT:
            text = f"{path.parent} has format {found}, and this recx reads up to {FORMAT}. Upgrade it."
            raise Unsupported(text, path=path)
    with reading(path):
        return migrate(path, record) or {}


def read_settings(path: Path) -> Settings:
    """A file of settings, which may be one that a run or a search has written."""
    return migrate(path, yaml_io.read_mapping(path)) or {}


def user_layers(files: Iterable[str | Path] = (), assignments: Iterable[str] = ()) -> list[Settings]:
    """The layers that `--config` and `--set` give, weakest first."""
    return [*(read_settings(Path(file)) for file in files), *map(yaml_io.parse_assignment, assignments)]
