"""Google Local reviews of 2021, a state to a file."""

from functools import partial
from pathlib import Path

from recbole_ext.converters.metadata import metadata_features
from recbole_ext.converters.plan import EventFile, Plan
from recbole_ext.converters.request import Request
from recbole_ext.converters.table_base import File
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError

_FIELDS = {"title": ["name"], "categories": ["category"], "description": ["description"], "address": ["address"]}


def plan(paths: list[Path], request: Request, space: Workspace) -> Plan:
    metadata = [path for path in paths if path.name.lower().startswith("meta")]
    reviews = [p for p in paths if p not in metadata and (p in request.sources or p.name.lower().startswith("review"))]
    if not reviews:
        raise InputError("There is no file of reviews, such as review-Vermont.json.gz, among the sources.")
    columns = {"item": "gmap_id", "time": "time"}
    events = [EventFile(File(path, request.encoding or "utf-8"), columns, anonymous_rows=True) for path in reviews]
    items = partial(metadata_features, metadata, ["gmap_id"], _FIELDS, request, space)
    return Plan(events, {"item": items} if metadata else {}, time_format="ms")
