"""Runs a conversion: reads the sources, writes to a staging folder, and moves the complete result into place."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.convert import images
from recbole_ext.convert.events import own_tables
from recbole_ext.convert.events.atomic_files import write_events, write_features
from recbole_ext.convert.events.rows import count_event_types, filter_events, read_events
from recbole_ext.convert.plan import Options, for_later_table, stored_options
from recbole_ext.convert.public import activities, cifar, reviews, video_logs
from recbole_ext.convert.request import Request
from recbole_ext.convert.sensors import own_recordings
from recbole_ext.convert.sensors.windows import window_arrays
from recbole_ext.errors import BadArgument, BadOutput, Mismatch, quoted
from recbole_ext.files import staging_folder, write_json
from recbole_ext.io.dataset_files import FORMAT, RECORD, arrays_folder, check_name, own_files
from recbole_ext.io.folders import expand
from recbole_ext.io.frames import as_file
from recbole_ext.io.names import ROLES
from recbole_ext.io.workspace import Workspace, workspace
from recbole_ext.progress import SILENT, Progress

DATASET = "dataframe"
_NAMING = "Name the column as in columns={{'{role}': 'NAME'}}. There, '' leaves out a role such as time."
_EVENTS = {
    "table": own_tables.table,
    "sequences": own_tables.sequences,
    "amazon": reviews.amazon,
    "movielens": video_logs.movielens,
    "kuairand": video_logs.kuairand,
    "kuaisar": video_logs.kuaisar,
    "google-local": reviews.google_local,
}
_WINDOWS = {
    "sensors": own_recordings.read,
    "hhar": activities.read_hhar,
    "realworld": activities.read_realworld,
    "combined": activities.read_combined,
    "hapt": activities.read_hapt,
    "dsads": activities.read_dsads,
    "wisdm": activities.read_wisdm,
}
_IMAGES = {"images": images.read, "cifar10": cifar.read, "cifar100": cifar.read}


def _check_counts(counts: dict[str, int], request: Request) -> None:
    if wrong := [f"{counts[k]:,} {k}, not {v:,}" for k, v in request.expected_counts.items() if counts[k] != v]:
        raise Mismatch(f"The download of {request.name} differs from the published set: it has {'; '.join(wrong)}.")


def _convert_samples(folder: Path, request: Request, space: Workspace) -> dict[str, Any]:
    details: dict[str, Any] = {}
    if request.format in _IMAGES:
        arrays = _IMAGES[request.format](request, space)
    else:
        recordings = _WINDOWS[request.format](request, space)
        arrays, details = window_arrays(recordings, space), recordings.details
    counts = {"samples": len(arrays["y"])}
    counts |= {key: len(arrays[key]) for key in ("classes", "subjects", "positions", "devices") if key in arrays}
    _check_counts(counts, request)
    with space.progress.task("Writing", None):
        np.savez(folder / f"{request.name}.npz", **arrays)  # type: ignore[arg-type]
    details |= {"counts": counts, "shape": list(arrays["x"].shape[1:]), "dtype": arrays["x"].dtype.name}
    return details | {key: arrays[key].tolist() for key in ("channels", "rate") if key in arrays}


def _convert_events(folder: Path, request: Request, space: Workspace) -> dict[str, Any]:
    paths = expand(request.sources, space, video_logs.FILES_READ.get(request.format, bool))
    plan = _EVENTS[request.format](paths, request, space)
    read_events(plan, request, space)
    filter_events(request, space)
    count_event_types(space)
    # One count at a time, and of hashes: DuckDB can spill a GROUP BY to disk, and needs less memory that way.
    distinct = 'SELECT count(*) FROM (SELECT 1 FROM events GROUP BY hash("{}"))'
    users, items = (space.row(distinct.format(column))[0] for column in ("user", "item"))
    kept, unclicked = space.row("SELECT count(*), count(*) FILTER (label = 0) FROM events")
    if not kept:
        raise space.summary.nothing_left("No interactions are left")
    space.summary.kept = kept
    counts = {"users": users, "items": items, "interactions": kept}
    _check_counts(counts, request)
    if 0 < unclicked < kept and request.format == "table":
        space.summary.plan["unclicked"] = unclicked
    elif unclicked:
        space.progress.warn(
            f"{unclicked:,} rows have label 0, and on a benchmark every row is an interaction. "
            "To train on the others only, add --set 'val_interval.label=[1,inf)'."
        )
    with space.progress.task("Writing", None):
        for part in dict.fromkeys(source.part for source in plan.events):
            write_events(folder / ".".join(filter(None, [request.name, part, "inter"])), part, space)
    sides = {
        side: write_features(folder / f"{request.name}.{side}", side, features(), space)
        for side, features in plan.features.items()
    }
    return {"counts": counts, "side_files": sides, "plan": space.summary.plan}


def _refuse_to_overwrite(folder: Path, request: Request) -> None:
    sources = filter(None, (*request.sources, request.item_file, request.user_file, request.valid, request.test))
    for source in (source.resolve() for source in sources):
        if source in (path.resolve() for path in own_files(folder)):
            raise BadOutput(
                f"The new data set would replace its own source {source}.", "Choose another --name.", path=source
            )
    if own_files(folder) and not request.force:
        raise BadOutput(
            f"{folder} already holds a data set. Replace it with --force, or choose another --name.", path=folder
        )


def _publish(finished: Path, folder: Path, progress: Progress) -> None:
    """Keep unrelated files. Events are removed first and added last, so a mix of two data sets cannot be loaded."""
    if not folder.exists():
        finished.rename(folder)
        return
    shutil.rmtree(arrays_folder(folder), ignore_errors=True)
    for old in own_files(folder):
        old.unlink()
        if not (finished / old.name.removesuffix(".gz")).exists():
            progress.warn(f"Removed {old}, which belonged to the data set that was replaced.")
    for new in sorted(finished.iterdir(), key=lambda path: (path.suffix in (".inter", ".npz"), ".train." in path.name)):
        new.replace(folder / new.name)


def convert(request: Request, progress: Progress = SILENT, naming: str | None = None) -> dict[str, Any]:
    """Write the data set, and return the record that is stored beside it. `naming` is as for `workspace`."""
    check_name(request.name)
    folder = request.output / request.name
    _refuse_to_overwrite(folder, request)
    with staging_folder(folder) as staging:
        finished = staging / "finished"
        finished.mkdir()
        with workspace(staging / "scratch", progress, naming) as space:
            details = (_convert_events if request.format in _EVENTS else _convert_samples)(finished, request, space)
        record = {"format": FORMAT, "name": request.name, "source_format": request.format}
        record |= {"sources": space.summary.sources, "columns": space.summary.columns}
        record |= {"encodings": sorted(space.summary.encodings)}
        record |= space.summary.row_counts() | details | {"options": stored_options(request, space.summary)}
        write_json(finished / RECORD, record)
        _refuse_to_overwrite(folder, request)
        _publish(finished, folder, progress)
    return record


def convert_frame(
    events: Any, items: Any, columns: Mapping[str, str], plan: Options | None, folder: Path, progress: Progress
) -> None:
    """Writes the data set DATASET into `folder`. `columns` names some roles, above an earlier run's `plan`."""
    if unknown := [role for role in columns if role not in ROLES]:
        raise BadArgument(f"{quoted(unknown[0])} is not the role of a column. The roles are {', '.join(ROLES)}.")
    names = {role: "" if name is None else str(name) for role, name in columns.items()}
    with as_file(events) as source, as_file(source if items is None else items) as about:
        own: dict[str, Any] = {"columns": names, "item_file": None if items is None else about}
        request = Request(format="table", sources=(source,), name=DATASET, output=folder, **own)
        header = [str(name) for name in (*events.columns, *events.index.names) if name is not None]
        record = convert(for_later_table(request, plan, header), progress, _NAMING)
    progress.note("Columns: " + ", ".join(f"{role} from {column}" for role, column in record["columns"].items()))
    for reason, count in record["dropped"].items():
        progress.warn(f"{count:,} rows of the DataFrame were dropped: {reason}.")
