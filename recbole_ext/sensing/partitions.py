"""Which client holds each sample, and which part it is in."""

from typing import cast

import numpy as np

from recbole_ext.data.dataset import Part
from recbole_ext.errors import InputError, quoted, some
from recbole_ext.sensing.sample_files import Arrays
from recbole_ext.sensing.settings import SensingSettings

KEYS = ("subject", "position", "device")
_MOST_DRAWN = 20_000_000  # A Dirichlet partition fails after this many proportions were drawn.


def named(arrays: Arrays, key: str) -> tuple[np.ndarray, list[str]]:
    """Each sample's index into the names of its subjects, positions or devices; and those names."""
    values, index = np.unique(arrays[key], return_inverse=True)
    names, first = arrays.get(f"{key}s"), int(key == "subject")
    if names is not None and values.dtype.kind in "iu" and first <= values[0] <= values[-1] < names.size + first:
        values = names.ravel()[values - first]
    return index, values.astype(str).tolist()


def natural_clients(arrays: Arrays, keys: list[str]) -> tuple[np.ndarray, list[str]]:
    """One client for each combination of the keys' values."""
    indices, names = zip(*(named(arrays, key) for key in keys), strict=True)
    kinds, clients = np.unique(np.stack(indices, 1), axis=0, return_inverse=True)
    return clients.ravel(), ["/".join(group[i] for group, i in zip(names, kind, strict=True)) for kind in kinds]


def dirichlet_clients(y: np.ndarray, settings: SensingSettings) -> np.ndarray:
    """Partition each class by Dirichlet proportions, which are redrawn until every client has enough samples."""
    count, least, sizes = settings["n_clients"], settings["min_client_samples"], np.bincount(y)
    generator = np.random.default_rng(settings["partition_seed"])
    for _ in range(1 + _MOST_DRAWN // (max(count * len(sizes), 1000)) if count * least <= len(y) else 0):
        shares = generator.dirichlet(np.full(count, settings["dirichlet_alpha"]), len(sizes))
        counts = np.diff((shares.cumsum(1) * sizes[:, None]).round().astype(np.int64), prepend=0)
        if counts.sum(0).min() >= least:
            clients = np.empty(len(y), np.int64)
            clients[np.argsort(y, kind="stable")] = np.repeat(np.tile(np.arange(count), len(sizes)), counts.ravel())
            return clients
    raise InputError(
        f"Cannot partition {len(y):,} samples among {count:,} clients of at least {least:,} each. "
        "Lower n_clients or min_client_samples, or raise dirichlet_alpha."
    )


def ordered_parts(clients: np.ndarray, y: np.ndarray, settings: SensingSettings) -> np.ndarray:
    """Within each client and class, in the samples' order: training first, then validation, then test."""
    _, group, sizes = np.unique(clients * (y.max() + 1) + y, return_inverse=True, return_counts=True)
    place = np.empty(len(y), np.int64)
    place[np.argsort(group, kind="stable")] = np.arange(len(y)) - np.repeat(sizes.cumsum() - sizes, sizes)
    before_test = np.maximum(1, np.round(sizes * (1 - settings["test_share"])))
    before_valid = np.maximum(1, np.round(before_test * (1 - settings["valid_share"])))
    return (place >= before_valid[group]).astype(np.int8) + (place >= before_test[group])


def held_out(arrays: Arrays, keys: list[str], settings: SensingSettings) -> dict[str, np.ndarray]:
    """A mask of the held-out samples for each key (subject, position or device) that has a holdout setting."""
    masks = {}
    for key in KEYS:
        if wanted := cast(list[str], settings.get(f"holdout_{key}s")):
            if key not in keys:
                raise InputError(f"holdout_{key}s needs clients that differ by {key}, and this data set's do not.")
            index, names = named(arrays, key)
            lower = [name.lower() for name in names]
            if unknown := [name for name in wanted if name.lower() not in lower]:
                raise InputError(f"There is no {key} {quoted(unknown[0])}, only {some(names, 30)}.")
            chosen = [names.index(name) if name in names else lower.index(name.lower()) for name in wanted]
            masks[key] = np.isin(index, chosen)
    return masks


def without_overlaps(parts: np.ndarray, recording: np.ndarray, start: np.ndarray, length: int) -> np.ndarray:
    """Leaves out each window that shares raw samples with an earlier one in another part."""
    parts, order = parts.copy(), np.lexsort((start, recording))
    last_recording, last_end, last_part = None, 0, Part.CONTEXT
    columns = (array.tolist() for array in (order, recording[order], start[order], parts[order]))
    for row, which, first, part in zip(*columns, strict=True):
        if which == last_recording and first < last_end and part != last_part:
            parts[row] = Part.CONTEXT
        elif part != Part.CONTEXT:
            last_recording, last_end, last_part = which, first + length, part
    return parts
