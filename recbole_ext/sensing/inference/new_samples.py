"""Reads new samples for a trained run, and checks that they are of the kind that it was trained on."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from recbole_ext.convert.request import TableFlags
from recbole_ext.data.catalogue import has_samples, locate
from recbole_ext.errors import BadArgument, Mismatch, Unsupported, quoted, some, suggestion
from recbole_ext.io.dataset_files import conversion_record
from recbole_ext.io.workspace import temporary_workspace
from recbole_ext.progress import Progress
from recbole_ext.sensing.data.loading import arrays_in
from recbole_ext.sensing.data.samples import BY_SAMPLE, Arrays, Samples, labelled_arrays, read_arrays, reading_plan
from recbole_ext.sensing.settings import SensingSettings

_FACTOR = 3  # How far outside the range of the training samples a scale must be.
_MOST_SAMPLES = 1000


def _is_array(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def _check_sensors(arrays: Arrays, data: Samples, source: object) -> None:
    for fact, ours in (("channels", data.channels), ("rate", [data.rate] if data.rate else [])):
        if ours and fact in arrays and (theirs := arrays[fact].ravel().tolist()) != ours:
            raise Mismatch(f"{source} has the {fact} {some(theirs, 9)}, and this run has {some(ours, 9)}.")


def _checked(arrays: Arrays, data: Samples, source: object) -> Arrays:
    """Labelled arrays, with `x` in the run's shape and in a type that a run stores."""
    x = arrays["x"]
    if x.shape[1:] != data.shape and (*x.shape[1:], 1) != data.shape:
        raise Mismatch(f"{source} has samples of the shape {x.shape[1:]}, and this run takes {data.shape}.")
    _check_sensors(arrays, data, source)
    x = x if x.dtype in (np.float16, np.uint8) else x.astype(np.float32)
    return arrays | {"x": x.reshape(-1, *data.shape)}


def unlabelled_samples(
    path: Path, data: Samples, flags: TableFlags, progress: Progress
) -> tuple[list[str], np.ndarray]:
    """A name for each sample, and the samples."""
    if _is_array(path) or len(data.shape) == 3:
        flags.refuse_for(path)
    if not _is_array(path):
        from recbole_ext.convert.images import read_unlabelled  # These import DuckDB, Pillow and SciPy.
        from recbole_ext.sensing.inference.new_recording import read_recording

        with temporary_workspace(progress) as space:
            if len(data.shape) == 3:
                return read_unlabelled(path, data.shape, space)
            return read_recording(path, data, replace(flags, label=""), space)
    x = (arrays := read_arrays(path))["x"]
    _check_sensors(arrays, data, path)
    x = x[None] if x.shape == data.shape or x.ndim == 0 else x
    return [str(row) for row in range(len(x))], x


def labelled_samples(path: Path, data: Samples, flags: TableFlags, progress: Progress) -> Arrays:
    """A data set's arrays, from an `.npz` file, a sensor table, or a folder with a folder of images for each class."""
    if _is_array(path):
        flags.refuse_for(path)
        return _checked(labelled_arrays(path, least_classes=1), data, path)

    from recbole_ext.convert.images import read_classes
    from recbole_ext.sensing.inference.new_recording import read_labelled_recording

    with temporary_workspace(progress) as space:
        if len(data.shape) == 3:
            replace(flags, skip_bad_rows=False).refuse_for(path)
            arrays = read_classes([path], data.shape, flags.skip_bad_rows, space)
            for reason, count in (+space.summary.dropped).items():
                progress.warn(f"{count:,} files not used: {reason}.")
            return arrays
        if flags.label == "":
            raise BadArgument("The recording needs labels, so --label cannot be empty.")
        return read_labelled_recording(path, data, flags, space)


def in_known_classes(arrays: Arrays, data: Samples, source: object, unknown: str, progress: Progress) -> Arrays:
    """The arrays with `y` as indices of the run's classes, matched by name. `unknown` is "error" or "skip"."""
    if unknown not in ("error", "skip"):
        raise BadArgument(f"unknown is {quoted(unknown)}: should be error or skip.")
    names = arrays["classes"].ravel().astype(str).tolist()
    index = {name: place for place, name in enumerate(data.classes)}
    y = np.array([index.get(name, -1) for name in names], np.int64)[arrays["y"]]
    if not (known := y >= 0).all():
        others = [names[place] for place in np.unique(arrays["y"][~known])]
        problem = (
            f"{source} has labels that the run does not know: {some(map(quoted, others), 10)}. "
            f"Its classes are {some(map(quoted, data.classes), 20)}.{suggestion(others[0], data.classes)}"
        )
        if not known.any():
            raise Mismatch(f"{problem} Classes are matched by name. In an .npz file, the array classes names them.")
        if unknown == "error":
            raise Mismatch(f"{problem} Rename the labels, or leave their samples out with --unknown skip.")
        progress.warn(f"{problem} The {(~known).sum():,} samples with other labels are left out.")
    arrays = arrays | {"y": y, "classes": np.array(data.classes)}
    return {name: values[known] if name in ("x", *BY_SAMPLE) else values for name, values in arrays.items()}


def new_data_set(settings: SensingSettings, data: Samples, progress: Progress) -> Arrays:
    """The arrays of the data set that `settings` name, with its own classes."""
    name, folder = settings["dataset"], locate(settings, progress)
    if not has_samples(folder):
        raise Unsupported(f"{name} is an interaction log, and this run labels sensor windows or images.")
    arrays = _checked(arrays_in(folder, least_classes=1), data, name)
    if data.reading:
        from recbole_ext.sensing.inference.new_recording import check_plans

        check_plans(reading_plan(conversion_record(folder), data.channels), data.reading, name, progress)
    return arrays


def mean_squares(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(n, C) for each channel of some of these rows, which are evenly spread."""
    rows = rows[:: len(rows) // _MOST_SAMPLES + 1]
    return np.stack([np.square(x[row].reshape(-1, x.shape[-1]), dtype=float).mean(0) for row in rows])


def training_mean_squares(data: Samples) -> np.ndarray:
    """(n, C). The server of real sites has no samples, and only their overall statistics."""
    if len(rows := data.training_rows()):
        return mean_squares(data.x, rows)
    return (np.square(data.mean, dtype=float) + np.square(data.deviation, dtype=float))[None]


def scale_warning(new: np.ndarray, training: np.ndarray, channels: list[str]) -> str | None:
    """Compare two results of `mean_squares`.

    A recording may be all rest or all running, so it is compared with the range of the training samples, and not with
    their mean. A sensor's three axes are also compared together, because gravity may lie along any of them.
    """
    count = new.shape[1]
    names = channels if len(channels) == count else [f"channel {index}" for index in range(count)]
    sensors = [list(range(first, first + 3)) for first in range(0, count, 3)] if count % 3 == 0 else []
    singles = [[index] for index in range(count)] if len(training) > 1 or not sensors else []
    found: list[str] = []
    reported: set[int] = set()
    for group in sensors + singles:
        scale = np.sqrt(new[:, group].mean())
        low, high = np.quantile(np.sqrt(training[:, group].mean(1)), [0.01, 0.99])
        if reported.isdisjoint(group) and not low / _FACTOR <= scale <= high * _FACTOR:
            found.append(f"{scale:.3g} in {'/'.join(names[index] for index in group)}, not {low:.3g} to {high:.3g}")
            reported.update(group)
    if not found:
        return None
    return (
        f"These samples' scale is far from the training samples'. The root mean square is {some(found)}. "
        "Check the units: in other units, the labels are unreliable however high their probabilities are."
    )
