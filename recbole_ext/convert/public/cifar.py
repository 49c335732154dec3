"""CIFAR-10 and CIFAR-100, in their binary or Python form."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.convert.public.files import by_name, find, require
from recbole_ext.convert.request import Request
from recbole_ext.errors import BadFile, quoted
from recbole_ext.io.lines import top_lines
from recbole_ext.io.workspace import Workspace

_PLANES = 3, 32, 32
_PIXELS = 3 * 32 * 32


class ArrayStub:
    """Stands in for a NumPy array or dtype, and only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def uint8_parts(self) -> tuple[tuple[int, ...], bytes, str]:
        """A uint8 array's shape, content and order. Raises ValueError for any other."""
        if self.state is None:  # Protocol 5.
            content, dtype, shape, order = self.arguments
        else:
            _, shape, dtype, fortran, content = self.state
            order = "F" if fortran else "C"
        if dtype.arguments[0] not in ("u1", b"u1"):
            raise ValueError("not an array of bytes")
        return shape, content, order


_ARRAY_PARTS = {("numpy", "ndarray"), ("numpy", "dtype")} | {
    (f"numpy.{core}.{module}", name)
    for core in ("core", "_core")
    for module, name in (("multiarray", "_reconstruct"), ("numeric", "_frombuffer"))
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ARRAY_PARTS:
            return type("ArrayStub", (ArrayStub,), {})  # A new class, because a pickle can set class attributes.
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in protocol 2.
            return lambda text, _: str.encode(text, "latin1")
        raise pickle.UnpicklingError(f"it asks for {quoted(f'{module}.{name}')}, which recx does not run")


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a pickle of plain values and byte arrays, without importing or calling anything that it names."""
    try:
        with path.open("rb") as file:
            content = _Unpickler(file, encoding="bytes").load()
        return {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise BadFile(
            f"Cannot read {path}: {str(error).partition(chr(10))[0] or 'it is damaged'}.", path=path
        ) from error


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
        return [line.strip() for line in top_lines(path) if line.strip()]
    try:
        names = read_mapping(path)[f"{layout.prefix}label_names"]
        return [name if isinstance(name, str) else name.decode() for name in names]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise BadFile(f"{path} does not hold CIFAR's class names.", path=path) from error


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
        raise BadFile(f"{path} is cut short, or is not a batch of this CIFAR set.", path=path) from error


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
            raise BadFile(f"{path} is empty, or has a label outside the {len(classes)} classes.", path=path)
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
