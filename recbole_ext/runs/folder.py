"""A run's folder. It holds only JSON, YAML, CSV and safetensors, so opening it executes nothing.

Nothing here imports PyTorch: a run exists, and can be resumed, a moment after its command starts.
"""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import filelock
import safetensors
import safetensors.numpy

from recbole_ext import machine
from recbole_ext.config import yaml_io
from recbole_ext.config.settings import Settings, restore
from recbole_ext.errors import InputError
from recbole_ext.files import write_atomically, write_json
from recbole_ext.tasks import RunData

FORMAT = 1
_LOCK = ".lock"
_PARTIAL = ".*.partial"
Data = TypeVar("Data", bound=RunData)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any failure to make sense of a run's file into one message."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        reason = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({str(error).splitlines()[0]})"
        raise InputError(f"{path} is {reason}.") from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        with filelock.FileLock(folder / _LOCK, timeout=0):
            yield
    except filelock.Timeout:
        raise InputError(f"Another process is training in {folder}.") from None


class Run:
    """The paths of a run's files, and the reading and writing of those that all tasks have."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings_file = folder / "settings.yaml"
        self.manifest_file = folder / "run.json"  # Written after the data, so it says that the data is whole.
        self.vocabulary_file = folder / "vocabulary.json"
        self.events_file = folder / "events.safetensors"
        self.last_file = folder / "last.safetensors"
        self.best_file = folder / "best.safetensors"
        self.refit_file = folder / "refit.safetensors"
        self.refit_last_file = folder / "refit-last.safetensors"
        self.pretrained_file = folder / "pretrained.safetensors"
        self.confusion_file = folder / "confusion.csv"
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
        elif run.last_file.exists():
            raise InputError(f"{run.manifest_file} is missing.")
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

    def discard(self) -> None:
        """Remove a run that was refused before it trained."""
        for path in (self.manifest_file, self.vocabulary_file, self.events_file, self.sites_file, self.settings_file):
            path.unlink(missing_ok=True)
        (self.folder / _LOCK).unlink(missing_ok=True)
        if not any(self.folder.iterdir()) and self.folder.resolve() != Path.cwd():
            self.folder.rmdir()

    def settings(self) -> Any:
        return restore(yaml_io.read_mapping(self.settings_file))

    def save_settings(self, settings: Settings) -> None:
        write_atomically(self.settings_file, yaml_io.dump(settings))

    def manifest(self) -> dict[str, Any]:
        return read_record(self.manifest_file, FORMAT)

    def result(self) -> dict[str, Any]:
        return read_record(self.result_file)

    def save_data(self, data: RunData, threads: int) -> None:
        arrays, texts = data.stored()
        write_json(self.vocabulary_file, texts, indent=None)
        write_atomically(self.events_file, safetensors.numpy.save(arrays))
        manifest = {"format": FORMAT, "data_fingerprint": data.fingerprint(), "threads": threads}
        write_json(self.manifest_file, manifest | {"versions": machine.versions()})

    def data(self, kind: type[Data]) -> Data:
        vocabulary = read_record(self.vocabulary_file)
        with reading(self.events_file):
            arrays: dict[str, Any] = safetensors.numpy.load_file(self.events_file)
            data = kind.from_stored(arrays, vocabulary)
            if data.fingerprint() != self.manifest()["data_fingerprint"]:
                raise ValueError(f"with {self.vocabulary_file.name}, it does not match the run's fingerprint")
        return data


def read_record(path: Path, newest_format: int | None = None) -> dict[str, Any]:
    """A JSON object. If it has a format, that must be one that this release can read."""
    with reading(path):
        record = dict(json.loads(path.read_bytes()))
        if newest_format and record["format"] > newest_format:
            raise InputError(
                f"{path.parent} has format {record['format']}, and this recx reads up to {newest_format}. Upgrade it."
            )
        return record
