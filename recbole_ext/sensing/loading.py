"""From an `.npz` data set to `Samples`, for a simulation or for real sites."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data.columns import in_shared_vocabulary
from recbole_ext.data.dataset import Part
from recbole_ext.data.locate import has_samples, locate, samples_file
from recbole_ext.errors import InputError
from recbole_ext.progress import SILENT, Progress
from recbole_ext.sensing import partitions
from recbole_ext.sensing.sample_files import Arrays, labelled_arrays, reading_plan
from recbole_ext.sensing.samples import Samples
from recbole_ext.sensing.settings import HOLDOUTS, SensingSettings

_ROWS_AT_ONCE = 1024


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
        raise InputError(
            f"{settings['dataset']} is an interaction log, and {settings['model']} labels sensor windows or images. "
            "Try --dataset digits, or --model MRFF."
        )
    arrays = arrays_in(folder)
    keys = [key for key in partitions.KEYS if key in arrays and len(np.unique(arrays[key])) > 1]
    keys = keys if settings["partition"] == "auto" else []
    if not keys and arrays["x"].ndim == 4:  # Images have no order in time.
        order = np.random.default_rng(settings["partition_seed"]).permutation(len(arrays["x"]))
        arrays = {name: arrays[name][order] for name in ("x", "y")} | {"classes": arrays["classes"]}
    x, y = arrays["x"], arrays["y"].astype(np.int64)
    if keys:
        clients, names = partitions.natural_clients(arrays, keys)
    else:
        clients, names = partitions.dirichlet_clients(y, settings), [str(n + 1) for n in range(settings["n_clients"])]
    parts, unseen = partitions.ordered_parts(clients, y, settings), np.zeros(len(names), bool)
    for key, mask in reversed(partitions.held_out(arrays, keys, settings).items()):
        unseen[clients[mask]] = True
        # A person wears several sensors at once, so an unseen sensor is scored only at times not used in training.
        parts[mask] = Part.TEST if key == "subject" else np.where(parts[mask] == Part.TEST, Part.TEST, Part.CONTEXT)
    if "recording" in arrays and "start" in arrays:
        parts = partitions.without_overlaps(parts, arrays["recording"], arrays["start"], x.shape[1])
    if not len(training := np.flatnonzero(parts == Part.TRAIN)):
        raise InputError("Every client is held out, so there is nothing to train on.")
    dirichlet = f"Dirichlet({settings['dirichlet_alpha']:g}), seed {settings['partition_seed']}"
    channels = arrays.get("channels", np.empty(0)).ravel().astype(str).tolist()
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
        reading=reading_plan(folder, channels),
    )


def describe_samples(settings: SensingSettings, progress: Progress) -> dict[str, Any]:
    """What `recx data show` reports."""
    data = load_samples(settings, progress)
    parts = {part.name.lower(): part for part in (Part.TRAIN, Part.VALID, Part.TEST)}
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
            raise InputError(f"{settings['dataset']} has the {fact} {own}, and the sites agreed on {common}.")
    y = in_shared_vocabulary(data.classes, shared.classes, "classes", settings["dataset"])[data.y]
    return replace(data, y=y, classes=shared.classes, mean=shared.mean, deviation=shared.deviation)
