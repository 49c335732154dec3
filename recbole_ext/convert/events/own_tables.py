"""The formats `table` and `sequences`: the user's own event files and side files."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from recbole_ext.convert.events.rows import event_titles
from recbole_ext.convert.events.side_tables import table_features
from recbole_ext.convert.request import EventFile, Plan, Request
from recbole_ext.errors import BadArgument, NoData, quoted, some
from recbole_ext.io.folders import expand
from recbole_ext.io.names import flag
from recbole_ext.io.table_base import File
from recbole_ext.io.workspace import Workspace


def table(paths: list[Path], request: Request, space: Workspace) -> Plan:
    if request.valid and not request.test:
        raise BadArgument("--valid needs --test.")
    if request.test and (request.k_core or request.duplicates != "keep"):
        raise BadArgument("--k-core and --duplicates would change your own split, so they cannot be used with --test.")
    for key, side in {"item_domain": "item", "item_key": "item", "user_key": "user"}.items():
        if getattr(request, key) and not getattr(request, f"{side}_file"):
            raise BadArgument(f"{flag(key)} names a column of --{side}-file, and there is no --{side}-file.")

    def expanded(**options: Path | None) -> dict[str, list[Path]]:
        return {name: expand([path], space) for name, path in options.items() if path}

    held_out = expanded(valid=request.valid, test=request.test)
    sides = expanded(item=request.item_file, user=request.user_file)
    elsewhere = {path.resolve() for group in (*held_out.values(), *sides.values()) for path in group}
    main = [p for p in paths if p in request.sources or p.resolve() not in elsewhere]
    if hidden := [p for p in main if p.name.startswith("_") and p not in request.sources]:  # As Spark and Hive do.
        listed = some(quoted(path.name) for path in hidden)
        space.note_once(f"Skipped files whose names start with '_': {listed}. To read one, name it as a source.")
        main = [p for p in main if p not in hidden]
    if not main:
        raise NoData("There is no table of events among the sources.")
    parts = {"train" if held_out else "": main} | held_out
    file = partial(File, encoding=request.encoding, usual_encoding=request.usual_encoding)
    events = [
        EventFile(file(p, header=request.header, separator=request.separator), part=part)
        for part, group in parts.items()
        for p in group
    ]

    features = {}
    for side, group in sides.items():
        if len(group) != 1:
            raise BadArgument(f"--{side}-file takes one table, and this has {len(group)}.")
        features[side] = partial(table_features, file(group[0]), side, request, space)
    if request.title and "item" not in sides:
        features["item"] = partial(event_titles, space)
    return Plan(events, features)


def sequences(paths: list[Path], request: Request, space: Workspace) -> Plan:
    """As `table`, with one user on each line of the event files."""
    if request.header or request.time_format:
        flag = "--columns" if request.header else "--time-format"
        raise BadArgument(f"{flag} does not go with `sequences`, where a line is a user and then items, with no times.")
    if request.title and not request.item_file:
        raise BadArgument("With `sequences`, --title names a column of --item-file.")
    tables = table(paths, request, space)
    events = [replace(part, file=replace(part.file, sequences=True), columns={"time": ""}) for part in tables.events]
    return replace(tables, events=events)
