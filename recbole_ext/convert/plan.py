"""The plan of a conversion: its options, with all that it decided. The data set and its runs carry it.

`--plan` repeats a conversion by it. A later table is read by as much of it as that table has columns for.
"""

import json
from collections.abc import Sequence
from dataclasses import MISSING, asdict, fields, replace
from pathlib import Path
from typing import Any

import pydantic

from recbole_ext.convert.request import Request
from recbole_ext.errors import BadFile, Mismatch
from recbole_ext.io import names
from recbole_ext.io.dataset_files import RECORD, plan_of
from recbole_ext.io.workspace import Summary

Options = dict[str, Any]  # Some fields of a `Request`, as JSON.
_OF_ONE_COMMAND = {"sources", "name", "output", "item_file", "user_file", "valid", "test", "force", "expected_counts"}
_DEFAULTS = {
    field.name: field.default if field.default_factory is MISSING else field.default_factory()
    for field in fields(Request)
    if field.name not in _OF_ONE_COMMAND
}


def stored_options(request: Request, summary: Summary) -> Options:
    """`summary.decided` has what the conversion found for itself."""
    options = asdict(request) | summary.decided
    if request.encoding:
        options |= {"encoding": None, "usual_encoding": request.encoding}
    return json.loads(json.dumps({key: options[key] for key in _DEFAULTS if options[key] != _DEFAULTS[key]}))


def _following(request: Request, options: Options) -> Request:
    """What the request gives itself wins."""
    needed = {key: getattr(request, key) for key in ("format", "sources", "name", "output")}
    planned = pydantic.TypeAdapter(Request).validate_python(options | needed)
    own: Options = {
        key: getattr(planned, key) for key, default in _DEFAULTS.items() if getattr(request, key) == default
    }
    columns = {role: x for role, x in planned.columns.items() if role != "clock" or "time" not in request.columns}
    own["columns"] = columns | request.columns
    return replace(request, **own)


def repeating(request: Request, path: Path) -> Request:
    """`path` is a data set's conversion.json, or the folder of a data set or of a run."""
    path = next((path / name for name in (RECORD, "vocabulary.json") if (path / name).is_file()), path)
    try:
        record = json.loads(path.read_bytes())
        options: Any = plan_of(record) if "source_format" in record else record["plan"]
        if options["format"] != request.format:
            raise Mismatch(f"{path} is the plan of `recx convert {options['format']}`, not of {request.format}.")
        return _following(request, options)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BadFile(f"{path} holds no plan.", f"Give the {RECORD} of a data set.", path=path) from error


def _present(options: Options, columns: Sequence[str]) -> Options:
    """Without the options that name a column which the table lacks."""

    def has(name: str | None) -> bool:
        return bool(name and names.named(columns, name))

    roles = {role: x for role, x in options.get("columns", {}).items() if has(x) or (not x and role != "time")}
    own: Options = {
        key: options[key] for key in ("guests", "keep_all_ids", "usual_encoding", "skip_bad_rows") if key in options
    }
    own |= {key: [x for x in options.get(key, ()) if has(x)] for key in ("order_by", "keep")}
    # Conditions on the time and on the user chose what to train on. The others say which rows are events.
    chosen = [options.get("columns", {}).get(role, "") for role in ("time", "clock", "user")]
    own["where"] = [x for x in options.get("where", ()) if has(x["column"]) and not names.named(chosen, x["column"])]
    own["session"] = options["session"] if has(options.get("session")) else None
    own["usual_time_format"] = options.get("time_format") or options.get("usual_time_format")
    return own | {"columns": {role: x for role, x in roles.items() if role != "clock" or "time" in roles}}


def for_later_table(request: Request, plan: Options | None, columns: Sequence[str]) -> Request:
    """For a table of events with these columns. One that lacks a column of the plan gets that role by a usual name."""
    return _following(request, _present(plan, columns)) if plan else request
