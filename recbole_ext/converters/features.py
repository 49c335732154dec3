"""Reads the features of items or users from any table."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from recbole_ext.converters import names
from recbole_ext.converters.plan import Features
from recbole_ext.converters.request import Request
from recbole_ext.converters.roles import reserved_fields
from recbole_ext.converters.table_base import File
from recbole_ext.converters.tables import open_table
from recbole_ext.converters.workspace import Workspace, workspace
from recbole_ext.converters.writing import header_line, row_line
from recbole_ext.errors import InputError, some
from recbole_ext.progress import Progress

TITLES = ("title", "name", "itemname", "itemtitle", "productname", "producttitle", "movietitle")
LISTS = ("categories", "genres", "tags", "tag")
_PRINTED_VALUE = re.compile(r"""'([^']*)'|"([^"]*)"|([-\d.]+)""")  # pandas saves a list as ['a', 'b'] or [1 2].


def _field_names(columns: Sequence[str], side: str, chosen: dict[int, str], kept: Sequence[str]) -> list[str]:
    """`chosen` has the names that the user gave to some columns. `kept` has the fields of `--keep`."""
    simple = [names.simplified(column) for column in columns]
    if side == "item" and "title" not in chosen.values():
        chosen = dict.fromkeys([simple.index(name) for name in TITLES if name in simple][:1], "title") | chosen
    taken = (*reserved_fields(), *(field.partition(":")[0] for field in kept))
    reserved = [name for name in taken if (side, name) != ("item", "domain")]  # Items may have their own domains.
    fields: list[str] = []
    for index, column in enumerate(columns):
        name = names.field_name(column)
        while name in (*reserved, *fields, *chosen.values()):
            name = f"{side}_{name}"
        fields.append(chosen.get(index, name))
    return fields


def as_list(cell: str | None) -> list[object]:
    if cell and cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return list(json.loads(cell))
        if not _PRINTED_VALUE.sub("", cell).strip("[], \n"):
            return ["".join(groups) for groups in _PRINTED_VALUE.findall(cell)]
    return list(re.split(r"[|,;]", cell or ""))


def table_features(file: File, side: str, request: Request, space: Workspace) -> Features:
    """Every column but the id is a feature. The id column has the same name as in the events, or a usual name."""

    def key_columns(row: list[str]) -> list[int]:
        given = space.summary.columns.get(side)
        return (given and names.named(row, given)) or names.matches(row, side) or names.named(row, "id")

    table = open_table(file, lambda row: 2 if key_columns(row) else 0, space)
    if not (keys := key_columns(table.columns)):
        raise InputError(f"{file.path} has no {side} id among {some(table.columns, 20)}. Call that column {side}_id.")
    space.summary.plan.setdefault("joined_on", {})[side] = table.columns[keys[0]]
    others = [index for index, column in enumerate(table.columns) if column and index != keys[0]]
    columns = [table.columns[index] for index in others]
    wanted = {"title": request.title, "domain": request.item_domain} if side == "item" else {}
    pick = partial(names.pick, file.path, columns, required=True)
    chosen = {pick(role, name) or 0: role for role, name in wanted.items() if name}
    fields = _field_names(columns, side, chosen, space.summary.plan.get("kept", ()))

    cells = [f"c{index}" for index in range(len(others))]
    space.rows(f"CREATE OR REPLACE TABLE features ({', '.join(f'{c} VARCHAR' for c in ['id', *cells])})")
    bad = table.load("features", [keys[0], *others], request.skip_bad_rows)
    types = {}
    for name, cell in zip(fields, cells, strict=True):
        # Whole numbers are as often codes as amounts, so only a column with decimals counts as a number.
        is_float, is_list = space.row(
            rf"""SELECT bool_and(regexp_full_match(trim({cell}), '-?(0|[1-9]\d*)(\.\d+)?')) AND bool_or('.' IN {cell}),
                bool_and(starts_with({cell}, '[') AND json_valid({cell})) FROM features WHERE trim({cell}) <> ''"""
        )
        kind = "token_seq" if is_list or name in LISTS else "float" if is_float else "token"
        types[name] = "token" if name in ("title", "domain") else kind

    def rows() -> Iterator[tuple[object, ...] | None]:
        yield from [None] * bad
        for token, *values in space.stream("FROM features"):
            pairs = zip(values, types.values(), strict=True)
            yield token, *(as_list(value) if kind == "token_seq" else value for value, kind in pairs)

    return Features(types, rows())


def table_as_item_file(path: Path, encoding: str, folder: Path, progress: Progress) -> Path:
    """Write a table about items as an atomic file in `folder`."""
    request = Request(format="table", sources=(path,), name="items", output=folder)
    target = folder / "items.item"
    with workspace(folder / "scratch", progress) as space:
        features = table_features(File(path, encoding), "item", request, space)
        lines = [row_line(str(row[0] or "").strip(), row[1:]) for row in features.rows if row]
    target.write_text(header_line("item", features) + "".join(lines), encoding="utf-8")
    return target
