"""Reading and checking the arrays of an `.npz` data set."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data.folder import RECORD
from recbole_ext.errors import InputError, some

Arrays = dict[str, np.ndarray]
MOST_CLASSES = 1000  # Each client reports confusion matrices.
BY_SAMPLE = ("y", "subject", "position", "device", "recording", "start")


def read_arrays(path: Path) -> Arrays:
    """By lower-case name. An `.npy` file is the array `x`."""
    try:
        with path.open("rb") as stream:
            file = np.load(stream, allow_pickle=False)
            arrays = {"x": file} if isinstance(file, np.ndarray) else {name.lower(): file[name] for name in file.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "pickle" in str(error)
        reason = "it is not a NumPy file, or it holds Python objects, which could run code" if pickled else error
        raise InputError(f"Cannot read {path}: {reason}.") from error
    if not isinstance(arrays.get("x"), np.ndarray):
        raise InputError(f"{path} has no array x, only {some(arrays) or 'nothing'}.")
    return arrays


def reading_plan(folder: Path, channels: list[str]) -> dict[str, Any] | None:
    """How the data set's tables were read. None if that was not recorded, or was recorded for other arrays."""
    record = json.loads((folder / RECORD).read_bytes()) if (folder / RECORD).exists() else {}
    plan = record.get("reading")
    return plan if isinstance(plan, dict) and record.get("channels") == channels else None


def check_values(x: np.ndarray, where: object) -> None:
    if x.dtype.kind not in "biuf":
        raise InputError(f"{where}: x should hold numbers, not {x.dtype}.")
    if x.size and not np.abs([float(x.min()), float(x.max())]).max() < 1e18:  # Squares must fit in float32.
        first = np.flatnonzero(~(np.abs(x.reshape(len(x), -1).astype(np.float64)) < 1e18).all(1))[0]
        raise InputError(f"{where}: sample {first} of x, counted from 0, has a missing, infinite or huge value.")


def labelled_arrays(path: Path, least_classes: int = 2) -> Arrays:
    """A data set's arrays, in which `y` indexes `classes`."""
    arrays = read_arrays(path)
    x = arrays["x"]
    if x.ndim not in (3, 4) or not x.size:
        expected = "(windows, time, channels) or (images, H, W, channels)"
        raise InputError(f"{path}: x has the shape {x.shape}, not {expected}.")
    check_values(x, path)
    if "y" not in arrays:
        raise InputError(f"{path} has no array y of labels.")
    for name in arrays.keys() & BY_SAMPLE:
        if arrays[name].shape not in ((len(x),), (len(x), 1)):
            raise InputError(f"{path}: {name} has the shape {arrays[name].shape}, and x has {len(x):,} samples.")
        values = arrays[name] = arrays[name].ravel()
        if values.dtype.kind == "f":
            if not (np.isfinite(values) & (values == values.round())).all():
                raise InputError(f"{path}: {name} should hold whole numbers, with none missing.")
            arrays[name] = values.astype(np.int64)
    if "rate" in arrays and not ((rate := arrays["rate"]).size == 1 and rate.dtype.kind in "iuf" and 0 < rate < 1e9):
        raise InputError(f"{path}: rate should be one number of samples a second.")
    y = arrays["y"]
    if "classes" not in arrays or y.dtype.kind not in "iu":
        arrays["classes"], arrays["y"] = np.unique(y, return_inverse=True)
    elif y.min() < 0 or y.max() >= (count := arrays["classes"].size):
        raise InputError(f"{path}: y runs from {y.min()} to {y.max()}, and should index {count} classes.")
    if not least_classes <= (count := arrays["classes"].size) <= MOST_CLASSES:
        raise InputError(f"{path} has {count:,} classes, and should have {least_classes} to {MOST_CLASSES:,}.")
    return arrays
