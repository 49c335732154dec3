"""The `sequences` format: the `table` format, with one user on each line of the event files."""

from dataclasses import replace
from pathlib import Path

from recbole_ext.converters import any_table
from recbole_ext.converters.plan import Plan
from recbole_ext.converters.request import Request
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError


def plan(paths: list[Path], request: Request, space: Workspace) -> Plan:
    if request.header or request.time_format:
        flag = "--columns" if request.header else "--time-format"
        raise InputError(f"{flag} does not go with `sequences`, where a line is a user and then items, with no times.")
    if request.title and not request.item_file:
        raise InputError("With `sequences`, --title names a column of --item-file.")
    tables = any_table.plan(paths, request, space)
    events = [replace(part, file=replace(part.file, sequences=True), columns={"time": ""}) for part in tables.events]
    return replace(tables, events=events)
