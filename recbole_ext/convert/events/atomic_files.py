"""Writes atomic files that both recx and RecBole's own loader read."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

from recbole_ext.convert.request import Features
from recbole_ext.io.database import literal
from recbole_ext.io.names import optional_roles
from recbole_ext.io.times import as_seconds
from recbole_ext.io.values import plain, sql_number, sql_token
from recbole_ext.io.workspace import Summary, Workspace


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
        token = text(sql_token(cell))
        columns[field] = amount if field.endswith(":float") else token
    selected = ", ".join(f'{sql} AS "{name}"' for name, sql in columns.items())
    is_shuffled = space.rows("SELECT 1 FROM (SELECT row < lag(row) OVER () AS falls FROM events) WHERE falls LIMIT 1")
    order = "ORDER BY row" if is_shuffled else ""
    space.rows(
        f"""COPY (SELECT {selected} FROM (FROM events WHERE part = {literal(part)} {order}))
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
            elif (token := plain(row[0] or "")) not in unwritten:
                summary.dropped["repeated, or has no events"] += 1
            else:
                del unwritten[token]
                summary.kept += 1
                file.write(row_line(token, row[1:]))
        file.writelines(_escaped(token) + "\t" * len(features.types) + "\n" for token in unwritten)
    if not summary.kept:
        space.progress.warn(f"No row of the {side} file matches an id in the events.")
    return summary.row_counts() | {"without_a_row": len(unwritten)}
