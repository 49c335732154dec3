"""Writes a set of windows or images."""

from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.converters.request import Request
from recbole_ext.converters.sensing import cifar, combined, dsads, hapt, hhar, images, own_table, realworld
from recbole_ext.converters.sensing.account import Account
from recbole_ext.converters.sensing.recordings import window_arrays
from recbole_ext.converters.workspace import Workspace

_WINDOWS = {
    "sensors": own_table.read,
    "hhar": hhar.read,
    "realworld": realworld.read,
    "combined": combined.read,
    "hapt": hapt.read,
    "dsads": dsads.read,
}
_IMAGES = {"images": images.read, "cifar10": cifar.read, "cifar100": cifar.read}


def write_set(folder: Path, request: Request, space: Workspace) -> dict[str, Any]:
    """Returns the record's part that describes the set."""
    account = Account()
    if request.format in _IMAGES:
        arrays = _IMAGES[request.format](request, account, space)
    else:
        arrays = window_arrays(_WINDOWS[request.format](request, account, space), account, space)
    with space.progress.task("Writing", None):
        np.savez(folder / f"{request.name}.npz", **arrays)  # type: ignore[arg-type]
    named = {key: len(arrays[key]) for key in ("classes", "subjects", "positions", "devices") if key in arrays}
    record: dict[str, Any] = {
        "sources": account.sources,
        "columns": account.columns,
        "rows": account.kept + account.dropped.total(),
        "kept": account.kept,
        "dropped": dict(+account.dropped),
        "counts": {"samples": len(arrays["y"]), **named},
        "shape": list(arrays["x"].shape[1:]),
        "dtype": arrays["x"].dtype.name,
    }
    return record | {key: arrays[key].tolist() for key in ("channels", "rate") if key in arrays}
