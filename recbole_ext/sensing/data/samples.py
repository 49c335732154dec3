"""Labelled sensor windows or images: the arrays of an `.npz` file, and those partitioned among clients and split."""

import hashlib
import json
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from recbole_ext.data.dataset import Split, stored_fields
from recbole_ext.errors import BadFile, some

Arrays = dict[str, np.ndarray]
MOST_CLASSES = 1000  # Each client reports confusion matrices.
BY_SAMPLE = ("y", "subject", "position", "device", "recording", "start")


@dataclass(frozen=True, eq=False)
class Samples:
    """N labelled samples, each with its client and its part."""

    x: np.ndarray  # (N, T, C) windows or (N, H, W, C) images, as they were read.
    y: np.ndarray  # (N) indices into `classes`.
    clients: np.ndarray  # (N) indices into `client_names`.
    parts: np.ndarray  # (N) values of Split. CONTEXT marks a sample that is not used.
    unseen: np.ndarray  # (clients) whether the client is held out of training and validation.
    mean: np.ndarray  # (C) of the training samples.
    deviation: np.ndarray  # (C) their standard deviation.
    classes: list[str]
    client_names: list[str]
    partition: str  # How the clients were made.
    channels: list[str] = field(default_factory=list)
    rate: float | None = None  # Hz
    reading: dict[str, Any] | None = None  # How `recx convert sensors` read the tables, for reading new ones.
    plan: dict[str, Any] | None = None  # The options of that conversion: see `convert.plan`.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape[1:]

    def normalised(self, x: np.ndarray) -> np.ndarray:
        return (x.astype(np.float32) - self.mean) / self.deviation

    def training_rows(self) -> np.ndarray:
        return np.flatnonzero(self.parts == Split.TRAIN)

    def rows(self, part: Split, client: int) -> np.ndarray:
        return np.flatnonzero((self.parts == part) & (self.clients == client))

    def pooled_rows(self, part: Split, unseen: bool = False) -> np.ndarray:
        """The rows of all the clients that train or, if `unseen`, of all that are held out."""
        return np.flatnonzero((self.parts == part) & (self.unseen[self.clients] == unseen))

    def stored(self) -> tuple[dict[str, np.ndarray], dict[str, object]]:
        return stored_fields(vars(self))

    @classmethod
    def from_stored(cls, arrays: dict[str, Any], texts: dict[str, Any]) -> Self:
        return cls(**arrays, **texts)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.classes, self.client_names]).encode())
        for array in (self.y, self.clients, self.parts, self.unseen):
            digest.update(array.astype("<i8").data)
        digest.update(np.ascontiguousarray(self.x).data)
        return digest.hexdigest()

    def counts(self) -> dict[str, int]:
        return {
            "clients": int((~self.unseen).sum()),
            "classes": len(self.classes),
            "samples": len(self.x),
            "train_targets": len(self.training_rows()),
            "valid_cases": len(self.pooled_rows(Split.VALID)),
            "test_cases": len(self.pooled_rows(Split.TEST)),
            "unseen_clients": int(self.unseen.sum()),
            "unseen_cases": len(self.pooled_rows(Split.TEST, unseen=True)),
            "unused": int((self.parts == Split.CONTEXT).sum()),
        }

    def notes(self) -> list[str]:
        counts = self.counts()
        text = (
            "{clients:,} clients, {classes:,} classes: {train_targets:,} training, {valid_cases:,} validation and "
            "{test_cases:,} test samples."
        )
        if self.unseen.any():
            text += " {unseen_clients:,} more clients are held out, with {unseen_cases:,} samples."
        return [text.format(**counts)] if len(self.x) else []  # The server of real sites has no samples.


def read_arrays(path: Path) -> Arrays:
    """By lower-case name. An `.npy` file is the array `x`."""
    try:
        with path.open("rb") as stream:
            file = np.load(stream, allow_pickle=False)
            arrays = {"x": file} if isinstance(file, np.ndarray) else {name.lower(): file[name] for name in file.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "pickle" in str(error)
        reason = "it is not a NumPy file, or it holds Python objects, which could run code" if pickled else error
        raise BadFile(f"Cannot read {path}: {reason}.", path=path) from error
    if not isinstance(arrays.get("x"), np.ndarray):
        raise BadFile(f"{path} has no array x, only {some(arrays) or 'nothing'}.", path=path)
    return arrays


def reading_plan(record: dict[str, Any], channels: list[str]) -> dict[str, Any] | None:
    """How the data set's tables were read. None if that was not recorded, or was recorded for other arrays."""
    plan = record.get("reading")
    return plan if isinstance(plan, dict) and record.get("channels") == channels else None


def check_values(x: np.ndarray, where: object) -> None:
    if x.dtype.kind not in "biuf":
        raise BadFile(f"{where}: x should hold numbers, not {x.dtype}.")
    if x.size and not np.abs([float(x.min()), float(x.max())]).max() < 1e18:  # Squares must fit in float32.
        first = np.flatnonzero(~(np.abs(x.reshape(len(x), -1).astype(np.float64)) < 1e18).all(1))[0]
        raise BadFile(f"{where}: sample {first} of x, counted from 0, has a missing, infinite or huge value.")


def labelled_arrays(path: Path, least_classes: int = 2) -> Arrays:
    """A data set's arrays, in which `y` indexes `classes`."""
    arrays = read_arrays(path)
    x = arrays["x"]
    if x.ndim not in (3, 4) or not x.size:
        expected = "(windows, time, channels) or (images, H, W, channels)"
        raise BadFile(f"{path}: x has the shape {x.shape}, not {expected}.", path=path)
    check_values(x, path)
    if "y" not in arrays:
        raise BadFile(f"{path} has no array y of labels.", path=path)
    for name in arrays.keys() & BY_SAMPLE:
        if arrays[name].shape not in ((len(x),), (len(x), 1)):
            raise BadFile(
                f"{path}: {name} has the shape {arrays[name].shape}, and x has {len(x):,} samples.", path=path
            )
        values = arrays[name] = arrays[name].ravel()
        if values.dtype.kind == "f":
            if not (np.isfinite(values) & (values == values.round())).all():
                raise BadFile(f"{path}: {name} should hold whole numbers, with none missing.", path=path)
            arrays[name] = values.astype(np.int64)
    if "rate" in arrays and not ((rate := arrays["rate"]).size == 1 and rate.dtype.kind in "iuf" and 0 < rate < 1e9):
        raise BadFile(f"{path}: rate should be one number of samples a second.", path=path)
    y = arrays["y"]
    if "classes" not in arrays or y.dtype.kind not in "iu":
        arrays["classes"], arrays["y"] = np.unique(y, return_inverse=True)
    elif y.min() < 0 or y.max() >= (count := arrays["classes"].size):
        raise BadFile(f"{path}: y runs from {y.min()} to {y.max()}, and should index {count} classes.", path=path)
    if not least_classes <= (count := arrays["classes"].size) <= MOST_CLASSES:
        raise BadFile(f"{path} has {count:,} classes, and should have {least_classes} to {MOST_CLASSES:,}.", path=path)
    return arrays
