"""Writes atomic files that both recx and RecBole's own loader read. Any table can give features of items or users."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from recbole_ext.convert.request import Features, Request
from recbole_ext.errors import MissingColumn, some
from recbole_ext.io import names
from recbole_ext.io.filters import sql_number
from recbole_ext.io.names import optional_roles, reserved_fields
from recbole_ext.io.table_base import File
from recbole_ext.io.tables import open_table
from recbole_ext.io.times import as_seconds
from recbole_ext.io.workspace import Summary, Workspace, literal, workspace
from recbole_ext.progress import Progress

TITLES = ("title", "name", "itemname", "itemtitle", "productname", "producttitle", "movietitle")
LISTS = ("categories", "genres", "tags", "tag")
_PRINTED_VALUE = re.compile(r"""'([^']*)'|"([^"]*)"|([-\d.]+)""")  # pandas saves a list as ['a', 'b'] or [1 2].


def _escaped(text: str) -> str:
    """RecBole applies CSV quoting to atomic files, so a field with a quote must be quoted."""
    return '"' + text.replace('"', '""') + '"' if '"' in text else text


def _one_line(value: object) -> str:
    text = "" if value is None else str(value).replace("\0", " ").encode(errors="replace").decode()
    return " ".join(unicodedata.normalize("NFC", text).split())


def _cell(value: object) -> str:
    if isinstance(value, list):  # Tokens are separated by spaces, so `_` stands for a space within one.
        value = " ".join(_one_line(token).replace(" ", "_") for token in value)
    return _escaped(_one_line(value))


def write_events(path: Path, part: str, space: Workspace) -> None:
    def text(cell: str) -> str:
        return f"""if('"' IN {cell}, '"' || replace({cell}, '"', '""') || '"', {cell})"""

    def number(cell: str) -> str:
        return f"if({cell} = floor({cell}) AND abs({cell}) < 1e15, {cell}::BIGINT::VARCHAR, {cell}::VARCHAR)"

    roles = space.summary.columns
    columns = {"user_id:token": text('"user"'), "item_id:token": text("item")}
    columns |= {f"{role}:float": number(f'"{role}"') for role in optional_roles("float") if role in roles}
    columns |= {"timestamp:float": as_seconds("ns")} if "time" in roles else {"position:float": "row"}
    columns |= {f"{role}:token": text(f'"{role}"') for role in optional_roles("token") if role in roles}
    for index, field in enumerate(space.summary.plan["kept"]):
        cell = f"keep{index}_cell"
        amount = number(sql_number(cell))
        token = text(rf"regexp_replace(nfc_normalize({cell}), '[\s\x00]+', ' ', 'g')")
        columns[field] = amount if field.endswith(":float") else token
    selected = ", ".join(f'{sql} AS "{name}"' for name, sql in columns.items())
    space.rows(
        f"""COPY (SELECT {selected} FROM (FROM events WHERE part = {literal(part)} ORDER BY row))
            TO {literal(path)} (FORMAT csv, HEADER, DELIMITER '\t', QUOTE '', ESCAPE '', COMPRESSION none)"""
    )


def header_line(side: str, features: Features) -> str:
    return "\t".join([f"{side}_id:token", *(f"{name}:{kind}" for name, kind in features.types.items())]) + "\n"


def row_line(token: str, cells: Iterable[object]) -> str:
    return "\t".join([_escaped(token), *map(_cell, cells)]) + "\n"


def write_features(path: Path, side: str, features: Features, space: Workspace) -> dict[str, object]:
    """One row for each item or user in `events`: RecBole drops the events of those that have none."""
    unwritten = dict.fromkeys(token for (token,) in space.stream(f'SELECT "{side}" FROM events GROUP BY 1 ORDER BY 1'))
    summary = Summary()
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(header_line(side, features))
        for row in features.rows:
            if row is None:
                summary.dropped["malformed row"] += 1
            elif (token := str(row[0] or "").strip(" \t\n\xa0")) not in unwritten:
                summary.dropped["repeated, or has no events"] += 1
            else:
                del unwritten[token]
                summary.kept += 1
                file.write(row_line(token, row[1:]))
        file.writelines(_escaped(token) + "\t" * len(features.types) + "\n" for token in unwritten)
    if not summary.kept:
        space.progress.warn(f"No row of the {side} file matches an id in the events.")
    return summary.row_counts() | {"without_a_row": len(unwritten)}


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
        raise MissingColumn(
            f"{file.path} has no {side} id among {some(table.columns, 20)}. Call that column {side}_id.", role=side
        )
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


def table_as_item_file(path: Path, encoding: str | None, folder: Path, progress: Progress) -> Path:
    """Write a table about items as an atomic file in `folder`."""
    request = Request(format="table", sources=(path,), name="items", output=folder)
    target = folder / "items.item"
    with workspace(folder / "scratch", progress) as space:
        features = table_features(File(path, encoding), "item", request, space)
        lines = [row_line(str(row[0] or "").strip(), row[1:]) for row in features.rows if row]
    target.write_text(header_line("item", features) + "".join(lines), encoding="utf-8")
    return target
