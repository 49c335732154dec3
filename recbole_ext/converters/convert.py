"""A whole conversion: read, account for every row, write, and only then publish."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from recbole_ext.converters import amazon, any_table, google_local, kuaishou, movielens
from recbole_ext.converters.archives import expand
from recbole_ext.converters.events import filter_events, read_events
from recbole_ext.converters.plan import Plan
from recbole_ext.converters.request import SENSING_FORMATS, Request
from recbole_ext.converters.sensing.sets import write_set
from recbole_ext.converters.workspace import Workspace, workspace
from recbole_ext.converters.writing import write_events, write_features
from recbole_ext.data.folder import FORMAT, RECORD, check_name, own_files
from recbole_ext.errors import InputError
from recbole_ext.files import staging_folder, write_json
from recbole_ext.progress import SILENT, Progress

_PLANS: dict[str, Callable[[list[Path], Request, Workspace], Plan]] = {
    "table": any_table.plan,
    "amazon": amazon.plan,
    "movielens": movielens.plan,
    "kuairand": kuaishou.kuairand,
    "kuaisar": kuaishou.kuaisar,
    "google-local": google_local.plan,
}


def _check_counts(counts: dict[str, int], request: Request) -> None:
    if wrong := [f"{counts[k]:,} {k}, not {v:,}" for k, v in request.expected_counts.items() if counts[k] != v]:
        raise InputError(f"The download of {request.name} differs from the published set: it has {'; '.join(wrong)}.")


def _fill_with_samples(folder: Path, request: Request, space: Workspace) -> dict[str, Any]:
    record = write_set(folder, request, space)
    _check_counts(record["counts"], request)
    return record


def _fill_with_events(folder: Path, request: Request, space: Workspace) -> dict[str, Any]:
    plan = _PLANS[request.format](expand(request.sources, space), request, space)
    ledger = read_events(plan, request, space)
    filter_events(request, space, ledger)
    dropped = dict(+ledger.dropped)
    # One count at a time: DuckDB can spill a GROUP BY to disk, and holds less that way.
    users, items = (
        space.row(f'SELECT count(*) FROM (SELECT "{c}" FROM events GROUP BY 1)')[0] for c in ("user", "item")
    )
    kept, unclicked = space.row("SELECT count(*), count(*) FILTER (label = 0) FROM events")
    if not kept:
        reasons = "; ".join(f"{count:,} dropped: {reason}" for reason, count in dropped.items())
        raise InputError(f"No interactions are left ({reasons})." if reasons else "The sources have no data rows.")
    counts = {"users": users, "items": items, "interactions": kept}
    _check_counts(counts, request)
    if unclicked:
        space.progress.warn(
            f"{unclicked:,} rows have label 0, and next-item models treat every row as an interaction. "
            "To train on the others only, add --set 'val_interval.label=[1,inf)'."
        )
    with space.progress.task("Writing", None):
        for part in dict.fromkeys(source.part for source in plan.events):
            write_events(folder / ".".join(filter(None, [request.name, part, "inter"])), ledger.roles, part, space)
    sides = {
        side: write_features(folder / f"{request.name}.{side}", side, features(), space)
        for side, features in plan.features.items()
    }
    return {
        "sources": [source.file.path.name for source in plan.events],
        "columns": ledger.roles,
        "rows": ledger.rows,
        "kept": kept,
        "dropped": dropped,
        "counts": counts,
        "side_files": sides,
    }


def _refuse_to_overwrite(folder: Path, request: Request) -> None:
    if own_files(folder) and not request.force:
        raise InputError(f"{folder} already holds a data set. Replace it with --force, or choose another --name.")


def _publish(finished: Path, folder: Path, progress: Progress) -> None:
    """In a folder that exists, other files stay. The events go first and come last, so no mix can be loaded."""
    if not folder.exists():
        finished.rename(folder)
        return
    for old in own_files(folder):
        old.unlink()
        if not (finished / old.name.removesuffix(".gz")).exists():
            progress.warn(f"Removed {old}, which belonged to the data set that was replaced.")
    for new in sorted(finished.iterdir(), key=lambda path: (path.suffix in (".inter", ".npz"), ".train." in path.name)):
        new.replace(folder / new.name)


def convert(request: Request, progress: Progress = SILENT) -> dict[str, Any]:
    """Write the data set, and return the record that is stored beside it."""
    check_name(request.name)
    folder = request.output / request.name
    _refuse_to_overwrite(folder, request)
    with staging_folder(folder) as staging:
        finished = staging / "finished"
        finished.mkdir()
        with workspace(staging / "scratch", progress) as space:
            fill = _fill_with_samples if request.format in SENSING_FORMATS else _fill_with_events
            record = {"format": FORMAT, "name": request.name, "source_format": request.format}
            record |= fill(finished, request, space)
        write_json(finished / RECORD, record)
        _refuse_to_overwrite(folder, request)
        _publish(finished, folder, progress)
    return record
