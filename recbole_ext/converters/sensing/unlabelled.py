"""New samples for a trained model, from a sensor table or from images."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.converters.sensing.images import SUFFIXES, list_files, read_image
from recbole_ext.converters.sensing.new_recording import Overrides, read_recording
from recbole_ext.converters.sensing.recordings import check_size
from recbole_ext.converters.workspace import Workspace, temporary_workspace
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.progress import Progress


def _images(path: Path, shape: tuple[int, ...], space: Workspace) -> tuple[list[str], np.ndarray]:
    files = list_files(path, space)
    names = {file: name.as_posix() for file, name in files.items() if file == path or file.suffix.lower() in SUFFIXES}
    if not names:
        raise InputError(f"{path} holds no image. These kinds are read: {', '.join(SUFFIXES)}.")
    if len(names) < len(files):
        others = some(quoted(name.as_posix()) for file, name in files.items() if file not in names)
        space.progress.warn(f"Skipped these files, which are not a known kind of image: {others}.")
    check_size(len(names) * math.prod(shape), "Give fewer images at a time.")
    return list(names.values()), np.stack([read_image(file, shape) for file in names])


@contextmanager
def workspace_for(path: Path, shape: tuple[int, ...], progress: Progress) -> Iterator[Workspace]:
    """A temporary workspace, if `path` can hold samples of this shape."""
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if len(shape) == 2 and (not path.is_file() or path.suffix.lower() in SUFFIXES):
        raise InputError(f"{path} is not a table of sensor readings, which is what this model takes.")
    with temporary_workspace(progress) as space:
        yield space


def read_unlabelled(
    path: Path,
    shape: tuple[int, ...],
    channels: list[str],
    rate: float | None,
    overrides: Overrides,
    progress: Progress,
    plan: dict[str, Any] | None = None,
) -> tuple[list[str], np.ndarray]:
    """A name for each sample, and x [N, *shape]: float32 for a shape (T, C), uint8 for (H, W, 1 or 3).

    A window is named by its subject, position and device, if the table has them, and by its first row's time or number.
    """
    with workspace_for(path, shape, progress) as space:
        if len(shape) == 3:
            return _images(path, shape, space)
        return read_recording(path, shape, channels, rate, plan, overrides, space)
