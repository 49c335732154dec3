"""CIFAR-10 and CIFAR-100, in their binary or Python form."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recbole_ext.converters.request import Request
from recbole_ext.converters.sensing.downloads import by_name, find, require
from recbole_ext.converters.sensing.plain_pickle import read_mapping
from recbole_ext.converters.workspace import Workspace
from recbole_ext.data.lines import top_lines
from recbole_ext.errors import InputError

_PLANES = 3, 32, 32
_PIXELS = 3 * 32 * 32


@dataclass(frozen=True)
class _Layout:
    batches: tuple[str, ...]  # The last is the test split. In the binary form, they end in .bin.
    names_text: str
    names_pickle: str
    prefix: str  # The prefix of the label keys in the pickles.
    label_bytes: int  # The last of these bytes is the class.


_TRAINING_BATCHES = [f"data_batch_{n}" for n in range(1, 6)]
_LAYOUTS = {
    "cifar10": _Layout((*_TRAINING_BATCHES, "test_batch"), "batches.meta.txt", "batches.meta", "", 1),
    "cifar100": _Layout(("train", "test"), "fine_label_names.txt", "meta", "fine_", 2),
}


def _classes(path: Path, layout: _Layout) -> list[str]:
    if path.suffix.lower() == ".txt":
        return [line.strip() for line in top_lines(path, "utf-8", "") if line.strip()]
    try:
        names = read_mapping(path)[f"{layout.prefix}label_names"]
        return [name if isinstance(name, str) else name.decode() for name in names]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path} does not hold CIFAR's class names.") from error


def _batch(path: Path, layout: _Layout) -> tuple[np.ndarray, np.ndarray]:
    """Pixels [n, 3072] and labels [n]."""
    try:
        if path.suffix.lower() == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, layout.label_bytes + _PIXELS)
            return records[:, layout.label_bytes :], records[:, layout.label_bytes - 1].astype(np.int32)
        batch = read_mapping(path)
        shape, content, order = batch["data"].uint8_parts()
        labels = np.fromiter(batch[f"{layout.prefix}labels"], np.int32)
        return np.frombuffer(content, np.uint8).reshape(shape, order=order).reshape(len(labels), _PIXELS), labels
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is cut short, or is not a batch of this CIFAR set.") from error


def read(request: Request, space: Workspace) -> dict[str, np.ndarray]:
    layout = _LAYOUTS[request.format]
    forms = [[layout.names_text, *(f"{name}.bin" for name in layout.batches)], [layout.names_pickle, *layout.batches]]
    files = by_name(find(request.sources, "|".join(forms[0] + forms[1]), space))
    form = max(forms, key=lambda names: len(files.keys() & names))
    names_file, *batches = require(files, form, request.format)
    classes = _classes(names_file, layout)
    pixels, labels = zip(*(_batch(path, layout) for path in batches), strict=True)
    for path, own in zip(batches, labels, strict=True):
        if not len(own) or own.min() < 0 or own.max() >= len(classes):
            raise InputError(f"{path} is empty, or has a label outside the {len(classes)} classes.")
    y = np.concatenate(labels)
    train = len(y) - len(labels[-1])
    space.summary.sources, space.summary.kept = form[1:], len(y)
    return {
        "x": np.ascontiguousarray(np.concatenate(pixels).reshape(-1, *_PLANES).transpose(0, 2, 3, 1)),
        "y": y,
        "classes": np.array(classes),
        "is_test": np.arange(len(y)) >= train,
        "index": np.concatenate([np.arange(train), np.arange(len(y) - train)]).astype(np.int32),
    }
