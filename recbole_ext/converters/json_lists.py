"""Finds the columns of JSON records, and the list that holds their events if they have one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recbole_ext.converters.table_base import MAX_COLUMNS, HeaderScore
from recbole_ext.errors import InputError, quoted, some


@dataclass(frozen=True)
class Field:
    """A column, and the spellings of the key that holds it."""

    name: str
    keys: list[str]
    in_list: bool = False


def fields_of(path: Path, records: Iterable[dict[Any, Any]]) -> list[Field]:
    """Keys that differ only in letter case are one column."""
    spellings: dict[str, dict[str, None]] = {}
    for record in records:
        for key in map(str, record):
            spellings.setdefault(key.casefold(), {})[key] = None
    if len(spellings) > MAX_COLUMNS:
        raise InputError(f"{path} has more than the limit of {MAX_COLUMNS:,} columns.")
    return [Field(next(iter(keys)), list(keys)) for keys in spellings.values()]


def _flattened(outer: list[Field], holder: Field, inner: list[Field], header_score: HeaderScore) -> list[Field]:
    """An event's key is called `list.key` where a flag names it so. It takes precedence over the row's own key."""
    fields = []
    for field in inner:
        qualified = f"{holder.name}.{field.name}"
        named = header_score([qualified]) > header_score([field.name])
        fields.append(Field(qualified if named else field.name, field.keys, in_list=True))
    taken = {field.name.casefold() for field in fields}
    rest = [Field(f"row.{f.name}", f.keys) if f.name.casefold() in taken else f for f in outer if f != holder]
    return rest + fields


def event_list(
    path: Path, records: Sequence[dict[Any, Any]], outer: list[Field], header_score: HeaderScore
) -> tuple[Field | None, list[Field]]:
    """The list of objects that supplies the most columns that the rows lack, if any does; and the table's columns."""
    elements: dict[str, list[dict[Any, Any]]] = {}
    for record in records:
        for key, value in record.items():
            if isinstance(value, list | tuple):
                elements.setdefault(str(key).casefold(), []).extend(part for part in value if isinstance(part, dict))
    own = header_score([field.name for field in outer])
    candidates = []
    for holder in outer:
        if inner := fields_of(path, elements.get(holder.name.casefold(), [])):
            fields = _flattened(outer, holder, inner, header_score)
            candidates.append((header_score([field.name for field in fields]), holder, fields))
    top = max((score for score, _, _ in candidates), default=own)
    if top <= own:
        return None, outer
    (holder, fields), *others = [(holder, fields) for score, holder, fields in candidates if score == top]
    if others:
        listed = some([quoted(holder.name), *(quoted(other.name) for other, _ in others)])
        example = next((f for f in fields if f.in_list and header_score([f.name])), fields[-1]).keys[0]
        raise InputError(
            f"{path}: each of the lists {listed} could hold the events. Choose one by naming a column "
            f"with its list, such as {quoted(f'{holder.name}.{example}')}, in --item, --time or another column flag."
        )
    return holder, fields
