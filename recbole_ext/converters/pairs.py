"""Reads pairs of a user and an item from any table."""

import tempfile
from functools import partial
from pathlib import Path

from recbole_ext.converters import names
from recbole_ext.converters.table_base import File
from recbole_ext.converters.tables import open_table
from recbole_ext.converters.workspace import workspace
from recbole_ext.errors import InputError
from recbole_ext.progress import Progress

_ROLES = ("user", "item")


def read_pairs(path: Path, given: dict[str, str], encoding: str, progress: Progress) -> list[tuple[str, str]]:
    """`given` names the columns that have no usual name. Empty rows are skipped."""
    with tempfile.TemporaryDirectory() as folder, workspace(Path(folder, "scratch"), progress) as space:
        table = open_table(File(path, encoding), partial(names.roles_found, _ROLES, given), space)
        space.rows("CREATE TABLE pairs (user_id VARCHAR, item_id VARCHAR)")
        table.load("pairs", [names.pick(path, table.columns, r, given.get(r), required=True) for r in _ROLES], False)
        pairs = [((user or "").strip(), (item or "").strip()) for user, item in space.stream("FROM pairs")]
        for row, pair in enumerate(pairs):
            if any(pair) and not all(pair):
                raise InputError(f"{table.location(row)}: the user or the item is empty.")
    return [pair for pair in pairs if all(pair)]
