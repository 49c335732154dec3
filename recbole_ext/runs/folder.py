"""A run's folder. It holds only JSON, YAML, CSV and safetensors, so opening it executes nothing.

Nothing here imports PyTorch: a run exists, and can be resumed, a moment after its command starts.
"""

import copy
import json
import secrets
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import filelock
import safetensors
import safetensors.numpy

from recbole_ext import machine
from recbole_ext.config import yaml_io
from recbole_ext.config.settings import Settings, restore
from recbole_ext.errors import InputError, some
from recbole_ext.files import DIGESTS, file_digest, recorded_digests, track, write_atomically, write_json
from recbole_ext.runs.provenance import Provenance
from recbole_ext.tasks import RunData

ADDED = "added-clients.safetensors"
ORIGINALS = (
    *("settings.yaml", "run.json", "vocabulary.json", "events.safetensors"),
    *("items.json", "sites.json", "initial.safetensors", ADDED),
)
CHECKPOINT = "last.safetensors"
DERIVED = (  # A resumed run makes these again.
    *("best.safetensors", "refit.safetensors", "refit-last.safetensors", "pretrained.safetensors"),
    *("with-valid.safetensors", "with-valid-last.safetensors"),
    *("ranks.csv", "predictions.csv", "confusion.csv", "result.json"),
)
FORMAT = 1
_LOCK = ".lock"
_PARTIAL = ".*.partial"
Data = TypeVar("Data", bound=RunData)


class DamagedFile(InputError):
    """A file is missing, cannot be read, or is not the one that was written."""

    path: Path


def way_out(path: Path) -> str:
    """A sentence, with a leading space, on what to do about a missing or damaged file of a run; or nothing."""
    resume = f"`recx train --resume {shlex.quote(str(path.parent))}`"
    if not any(path.with_name(name).exists() for name in ORIGINALS):
        return ""
    if path.name == ADDED or path.with_name(ADDED).exists():
        return " Restore it from a copy, or make this run again with `recx personalize`."
    if path.name in DERIVED:
        return f" {resume} makes it again."
    if path.name == CHECKPOINT:
        return (
            " Only further training needs it. Restore it from a copy; or, to train again from the start, "
            f"delete it and any result.json, and run {resume}."
        )
    return " Restore it from a copy, or train a new run." if path.name in ORIGINALS else ""


def is_as_written(path: Path) -> bool:
    """Whether the file has its recorded digest. Where the folder records none for it, nothing speaks against it."""
    recorded = recorded_digests(path.parent).get(path.name)
    while recorded is not None and file_digest(path) not in recorded:
        before, recorded = recorded, recorded_digests(path.parent).get(path.name)
        if recorded == before:  # Otherwise a trainer has replaced the file in the meantime.
            return False
    return True


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turns any failure to make sense of a run's file into one message."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        detail = str(error).partition("\n")[0]
        reason = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({detail})"
        damaged = DamagedFile(f"{path} is {reason}.{way_out(path)}")
        damaged.path = path  # Not an argument, so that the error can be pickled and sent to other ranks.
        raise damaged from error


def verify(path: Path) -> None:
    with explaining(path):
        if not is_as_written(path):
            raise ValueError(f"it was changed or replaced after the run wrote it, and does not match {DIGESTS}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Checks the file's digest, and then explains any failure to read it."""
    verify(path)
    with explaining(path):
        yield


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        with filelock.FileLock(folder / _LOCK, timeout=0):
            yield
    except filelock.Timeout:
        raise InputError(f"Another process is training in {folder}.") from None


@lru_cache(maxsize=16)
def _parsed(path: Path, digest: str) -> Settings:
    """Parsing YAML is slow, and a command asks for a run's settings several times."""
    return yaml_io.read_mapping(path)


class Run:
    """The paths of a run's files, and the reading and writing of those that all tasks have."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings_file = folder / "settings.yaml"
        self.manifest_file = folder / "run.json"  # Written after the data, so it says that the data is whole.
        self.digests_file = folder / DIGESTS
        self.vocabulary_file = folder / "vocabulary.json"
        self.events_file = folder / "events.safetensors"
        self.items_file = folder / "items.json"
        self.initial_file = folder / "initial.safetensors"  # Of a warm start.
        self.last_file = folder / "last.safetensors"
        self.best_file = folder / "best.safetensors"
        self.refit_file = folder / "refit.safetensors"
        self.refit_last_file = folder / "refit-last.safetensors"
        self.with_valid_file = folder / "with-valid.safetensors"  # Under fit_validation.
        self.with_valid_last_file = folder / "with-valid-last.safetensors"
        self.pretrained_file = folder / "pretrained.safetensors"
        self.confusion_file = folder / "confusion.csv"
        self.added_file = folder / ADDED  # From `recx personalize`.
        self.sites_file = folder / "sites.json"
        self.board_folder = folder / "log_tensorboard"
        self.ranks_file = folder / "ranks.csv"
        self.predictions_file = folder / "predictions.csv"
        self.result_file = folder / "result.json"  # Written last, so it says that the run is finished.

    @classmethod
    def create(cls, settings: Settings, folder: Path | None) -> "Run":
        if folder is None:
            model = settings["model"].rpartition(":")[2]
            name = f"{model}-{settings['dataset']}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            folder = Path(settings["checkpoint_dir"]).expanduser() / name
        run = cls(folder)
        run._refuse_if_used()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder):
                run._refuse_if_used()
                run.save_settings(settings)
        except OSError as error:
            raise InputError(f"Cannot make the run folder {folder}: {error.strerror}.") from error
        return run

    def _refuse_if_used(self) -> None:
        if self.settings_file.exists():
            raise InputError(f"{self.folder} already holds a run. Use --resume to go on, or another --output.")
        if any(path.name != _LOCK and not path.match(_PARTIAL) for path in self.folder.glob("*")):
            raise InputError(f"{self.folder} is not empty. Give --output a new folder.")

    @classmethod
    def open(cls, folder: Path) -> "Run":
        run = cls(folder)
        if run.manifest_file.exists():
            run.manifest()
        elif run.last_file.exists() or run.result_file.exists():
            raise InputError(f"{run.manifest_file} is missing. Restore it from a copy, or train a new run.")
        elif not run.settings_file.is_file():
            raise InputError(f"{folder} is not a run folder: it has no {run.settings_file.name}.")
        return run

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keeps other trainers out. The lock ends with the process, however that ends."""
        with locked(self.folder):
            for leftover in self.folder.glob(_PARTIAL):
                leftover.unlink()
            yield

    def has(self, path: Path) -> bool:
        """Whether the run has written this optional file, even if the file has since been lost."""
        return path.exists() or bool(recorded_digests(self.folder).get(path.name))

    def discard(self) -> None:
        """Remove a run that was refused before it trained."""
        for name in (self.manifest_file.name, DIGESTS, *reversed(ORIGINALS), _LOCK):
            (self.folder / name).unlink(missing_ok=True)
        if not any(self.folder.iterdir()) and self.folder.resolve() != Path.cwd():
            self.folder.rmdir()

    def stored_settings(self) -> Settings:
        """As the file has them. The model is not imported."""
        with explaining(self.settings_file):
            unchanged = is_as_written(self.settings_file)
            stored = copy.deepcopy(_parsed(self.settings_file, file_digest(self.settings_file)))
        if not unchanged:
            first = self.manifest().get("settings", {}) if self.manifest_file.exists() else {}
            edits = [f"{key}: {json.dumps(value)}" for key, value in first.items() if stored.get(key) != value]
            raise InputError(
                f"{self.settings_file} was changed after the run wrote it, and does not match {DIGESTS}. "
                + (f"The run began with {some(edits)}. " if edits else "")
                + "Undo the change, and give other settings with --set. "
                + f"To use the run's files unchecked, delete {DIGESTS}."
            )
        return stored

    def settings(self) -> Any:
        return restore(self.stored_settings())

    def save_settings(self, settings: Settings) -> None:
        write_atomically(self.settings_file, yaml_io.dump(settings))

    def manifest(self) -> dict[str, Any]:
        return read_record(self.manifest_file, FORMAT)

    def provenance(self) -> Provenance:
        manifest = self.manifest() if self.manifest_file.exists() else {}
        with explaining(self.manifest_file):
            return Provenance.of(manifest)

    def unchecked(self) -> str | None:
        """A warning, if the run has lost its digests. Runs of the first release never had any."""
        if self.digests_file.exists() or not self.manifest_file.exists() or "settings" not in self.manifest():
            return None
        return f"{self.digests_file} is missing, so a file that was changed or replaced may go unnoticed."

    def result(self) -> dict[str, Any]:
        result, settings, manifest = read_record(self.result_file), self.stored_settings(), self.manifest()
        sources = dict.fromkeys(("model", "dataset", "seed"), (self.settings_file, settings))
        for key, (path, record) in (sources | {"data_fingerprint": (self.manifest_file, manifest)}).items():
            if key in result and result[key] != record.get(key):
                raise InputError(
                    f"{path} and {self.result_file} differ in {key}, so one was changed or is another run's. "
                    "Restore it from a copy, or train a new run."
                )
        return result

    def save_data(self, data: RunData, threads: int, provenance: Provenance | None = None) -> None:
        arrays, texts = data.stored()
        track(self.folder, [*ORIGINALS, CHECKPOINT, *DERIVED])
        if table := texts.pop("item_table", None):
            write_json(self.items_file, table, indent=None)
        write_json(self.vocabulary_file, texts, indent=None)
        write_atomically(self.events_file, safetensors.numpy.save(arrays))
        manifest = {"format": FORMAT, "data_fingerprint": data.fingerprint(), "threads": threads}
        manifest |= {"versions": machine.versions(), "provenance": asdict(provenance or Provenance())}
        # JSON has no infinity and only text as keys, and this copy serves only to say what was edited.
        settings = json.loads(json.dumps(self.stored_settings(), default=str), parse_constant=str)
        write_json(self.manifest_file, manifest | {"settings": settings})

    def save_provenance(self, provenance: Provenance) -> None:
        write_json(self.manifest_file, self.manifest() | {"provenance": asdict(provenance)})

    def data(self, kind: type[Data]) -> Data:
        vocabulary = read_record(self.vocabulary_file)
        with reading(self.events_file):
            arrays: dict[str, Any] = safetensors.numpy.load_file(self.events_file)
            data = kind.from_stored(arrays, vocabulary)
            if data.fingerprint() != self.manifest()["data_fingerprint"]:
                raise ValueError(f"with {self.vocabulary_file.name}, it does not match {self.manifest_file.name}")
        return data


def read_record(path: Path, newest_format: int | None = None) -> dict[str, Any]:
    """A JSON object. If it has a format, that must be one that this release can read."""
    with explaining(path):
        record = dict(json.loads(path.read_bytes()))
        if newest_format and record["format"] > newest_format:
            raise InputError(
                f"{path.parent} has format {record['format']}, and this recx reads up to {newest_format}. Upgrade it."
            )
    verify(path)
    return record
