"""From an `.npz` data set to `Samples`: which client holds each sample, and which part it is in."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from recbole_ext.data.atomic import in_shared_vocabulary
from recbole_ext.data.catalogue import has_samples, locate, samples_file
from recbole_ext.data.dataset import Split
from recbole_ext.errors import BadSetting, Mismatch, NoData, NotFound, Unsupported, quoted, some
from recbole_ext.io.dataset_files import conversion_record, plan_of
from recbole_ext.progress import SILENT, Progress
from recbole_ext.sensing.data.samples import Arrays, Samples, labelled_arrays, reading_plan
from recbole_ext.sensing.settings import HOLDOUTS, SensingSettings

KEYS = ("subject", "position", "device")
_MOST_DRAWN = 20_000_000  # A Dirichlet partition fails after this many proportions were drawn.
_ROWS_AT_ONCE = 1024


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
    raise BadSetting(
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
                raise BadSetting(f"holdout_{key}s needs clients that differ by {key}, and this data set's do not.")
            index, names = named(arrays, key)
            lower = [name.lower() for name in names]
            if unknown := [name for name in wanted if name.lower() not in lower]:
                raise NotFound(f"There is no {key} {quoted(unknown[0])}, only {some(names, 30)}.", name=unknown[0])
            chosen = [names.index(name) if name in names else lower.index(name.lower()) for name in wanted]
            masks[key] = np.isin(index, chosen)
    return masks


def without_overlaps(parts: np.ndarray, recording: np.ndarray, start: np.ndarray, length: int) -> np.ndarray:
    """Leaves out each window that shares raw samples with an earlier one in another part."""
    parts, order = parts.copy(), np.lexsort((start, recording))
    last_recording, last_end, last_part = None, 0, Split.CONTEXT
    columns = (array.tolist() for array in (order, recording[order], start[order], parts[order]))
    for row, which, first, part in zip(*columns, strict=True):
        if which == last_recording and first < last_end and part != last_part:
            parts[row] = Split.CONTEXT
        elif part != Split.CONTEXT:
            last_recording, last_end, last_part = which, first + length, part
    return parts


def arrays_in(folder: Path, least_classes: int = 2) -> Arrays:
    if samples_file(folder).exists():
        return labelled_arrays(samples_file(folder), least_classes)
    from sklearn.datasets import load_digits

    digits = load_digits()
    return {"x": (digits.images[..., None] * (255 / 16)).round(), "y": digits.target, "classes": digits.target_names}


def _statistics(x: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(C) means and standard deviations. A sensor's three axes share theirs, which preserves directions."""
    channels = x.shape[-1]
    shared = 3 if x.ndim == 3 and channels in (3, 6) else 1
    pieces = np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE))

    def average(centre: Any, power: int) -> np.ndarray:
        total = sum(((x[piece].reshape(-1, channels).astype(np.float64) - centre) ** power).sum(0) for piece in pieces)
        return np.reshape(total, (-1, shared)).mean(1).repeat(shared) / (len(rows) * x[0].size / channels)

    deviation = np.sqrt(average(mean := average(0, 1), 2))
    return mean.astype(np.float32), np.where(deviation > 1e-12, deviation, 1).astype(np.float32)


def load_samples(settings: SensingSettings, progress: Progress = SILENT) -> Samples:
    folder = locate(settings, progress)
    if not has_samples(folder):
        raise Unsupported(
            f"{settings['dataset']} is an interaction log, and {settings['model']} labels sensor windows or images. "
            "Try --dataset digits, or --model MRFF."
        )
    arrays = arrays_in(folder)
    keys = [key for key in KEYS if key in arrays and len(np.unique(arrays[key])) > 1]
    keys = keys if settings["partition"] == "auto" else []
    if not keys and arrays["x"].ndim == 4:  # Images have no order in time.
        order = np.random.default_rng(settings["partition_seed"]).permutation(len(arrays["x"]))
        arrays = {name: arrays[name][order] for name in ("x", "y")} | {"classes": arrays["classes"]}
    x, y = arrays["x"], arrays["y"].astype(np.int64)
    if keys:
        clients, names = natural_clients(arrays, keys)
    else:
        clients, names = dirichlet_clients(y, settings), [str(n + 1) for n in range(settings["n_clients"])]
    parts, unseen = ordered_parts(clients, y, settings), np.zeros(len(names), bool)
    for key, mask in reversed(held_out(arrays, keys, settings).items()):
        unseen[clients[mask]] = True
        # A person wears several sensors at once, so an unseen sensor is scored only at times not used in training.
        parts[mask] = Split.TEST if key == "subject" else np.where(parts[mask] == Split.TEST, Split.TEST, Split.CONTEXT)
    if "recording" in arrays and "start" in arrays:
        parts = without_overlaps(parts, arrays["recording"], arrays["start"], x.shape[1])
    if not len(training := np.flatnonzero(parts == Split.TRAIN)):
        raise NoData("Every client is held out, so there is nothing to train on.")
    dirichlet = f"Dirichlet({settings['dirichlet_alpha']:g}), seed {settings['partition_seed']}"
    channels = arrays.get("channels", np.empty(0)).ravel().astype(str).tolist()
    record = conversion_record(folder)
    return Samples(
        x if x.dtype in (np.float16, np.uint8) else x.astype(np.float32),
        y,
        clients,
        parts,
        unseen,
        *_statistics(x, training),
        classes=arrays["classes"].ravel().astype(str).tolist(),
        client_names=names,
        partition=" x ".join(keys) or dirichlet,
        channels=channels,
        rate=float(arrays["rate"].item()) if "rate" in arrays else None,
        reading=reading_plan(record, channels),
        plan=plan_of(record),
    )


def describe_samples(settings: SensingSettings, progress: Progress) -> dict[str, Any]:
    """What `recx data show` reports."""
    data = load_samples(settings, progress)
    parts = {part.name.lower(): part for part in (Split.TRAIN, Split.VALID, Split.TEST)}
    return {
        "dataset": settings["dataset"],
        "path": str(locate(settings, progress)),
        "counts": data.counts(),
        "shape": list(data.shape),
        "partition": data.partition,
        "classes": dict(zip(data.classes, np.bincount(data.y, minlength=len(data.classes)).tolist(), strict=True)),
        "clients": {
            name: {title: len(data.rows(part, client)) for title, part in parts.items()}
            for client, name in enumerate(data.client_names)
        },
    }


def shared_vocabulary(settings: SensingSettings) -> Samples:
    """The classes, shape and statistics that real sites agree on. They come from a public data set."""
    whole: Any = {"partition": "dirichlet", "n_clients": 1, "min_client_samples": 1, "test_share": 0, "valid_share": 0}
    data = load_samples(settings | (whole | dict.fromkeys(HOLDOUTS)))
    empty = {name: getattr(data, name)[:0] for name in ("x", "y", "clients", "parts", "unseen", "client_names")}
    return replace(data, **empty, partition="at each site")


def site_data(settings: SensingSettings, shared: Samples) -> Samples:
    """A site's own samples, with the shared classes and statistics."""
    data = load_samples(settings)
    for fact in ("shape", "channels", "rate"):
        if (own := getattr(data, fact)) and (common := getattr(shared, fact)) and own != common:
            raise Mismatch(f"{settings['dataset']} has the {fact} {own}, and the sites agreed on {common}.")
    y = in_shared_vocabulary(data.classes, shared.classes, "classes", settings["dataset"])[data.y]
    return replace(data, y=y, classes=shared.classes, mean=shared.mean, deviation=shared.deviation)
