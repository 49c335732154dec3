"""Files of JSON objects or Python literals: one on each line, or a list of them. A list in each may hold the events."""

import ast
import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from recbole_ext.errors import Ambiguous, BadFile, OverLimit, quoted, some
from recbole_ext.io.database import literal
from recbole_ext.io.lines import open_text
from recbole_ext.io.table_base import (
    File,
    HeaderScore,
    check_width,
    malformed,
    reader_options,
    select_cells,
    sql_path,
)
from recbole_ext.io.workspace import Workspace

MAX_DEPTH = 100
MAX_LITERAL = 2**21  # Characters.
_PYTHON = re.compile(r"""\s*\{\s*(?:'|[ub]['"])""")  # The first key is quoted as only Python does.
_DOCUMENT = re.compile(r"\s*(?:\[\s*\{|\{[ \t]*\n)")
_TEXT = re.compile(r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?""")
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{(")], _STEPS[list(b"]})")] = 1, -1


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
    check_width(path, len(spellings))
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
        raise Ambiguous(
            f"{path}: each of the lists {listed} could hold the events. Choose one by naming a column "
            f"with its list, such as {quoted(f'{holder.name}.{example}')}, in --item, --time or another column flag."
        )
    return holder, fields


def check_depth(path: Path, number: int, line: str) -> None:
    if len(line) > MAX_DEPTH and line.count("[") + line.count("{") + line.count("(") > MAX_DEPTH:
        brackets = np.frombuffer(_TEXT.sub("", line).encode(), np.uint8)
        if _STEPS[brackets].cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise OverLimit(
                f"{path}, line {number} is nested deeper than the limit of {MAX_DEPTH} levels.", limit=MAX_DEPTH
            )


def parse_record(line: str) -> dict[str, Any] | None:
    """None if the line is not one object. Amazon's 2014 metadata and Steam's reviews are Python literals."""
    try:
        if _PYTHON.match(line):
            with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes in text.
                record = ast.literal_eval(line)
        else:
            record = json.loads(line)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return record if isinstance(record, dict) else None


def numbered_lines(file: File, space: Workspace, sample: bool = False) -> Iterator[tuple[int, str]]:
    """Each non-empty line with its number, after a check of its nesting depth."""
    for first, lines in file.blocks(space, sample):
        for number, line in enumerate(lines, first):
            if line.strip():
                check_depth(file.path, number, line)
                yield number, line


def _as_json(path: Path, number: int, line: str) -> str:
    """A Python literal as JSON, or '' if it is malformed. Any other line is returned as it is."""
    if not _PYTHON.match(line):
        return line
    if len(line) > MAX_LITERAL:  # Its syntax tree takes hundreds of bytes for each character.
        raise OverLimit(
            f"{path}, line {number} is longer than the limit of {MAX_LITERAL:,} characters for a literal.",
            limit=MAX_LITERAL,
        )
    try:
        return json.dumps(record, default=bytes.decode) if (record := parse_record(line.strip())) else ""
    except (TypeError, ValueError):  # JSON has no sets or complex numbers.
        return ""


def _pointers(keys: Sequence[str]) -> list[str]:
    return [literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys]


def write_lines(query: str, space: Workspace) -> File:
    """A query's one column of JSON, as a file with a value on each line."""
    lines = f"SELECT translate(#1::VARCHAR, chr(10) || chr(13), '  ') FROM ({query})"
    options = "FORMAT csv, HEADER false, QUOTE '', ESCAPE '', COMPRESSION none"
    space.rows(f"COPY ({lines}) TO {literal(path := space.new_path())} ({options})")
    return File(path, "utf-8")


def is_document(file: File) -> bool:
    """Whether it is a list of objects, or an object that is indented over many lines."""
    with open_text(file.path, file.codec) as (_, text):
        return bool(_DOCUMENT.match(text.read(1000)))


def document_as_lines(file: File, space: Workspace) -> File:
    with open_text(file.path, file.codec) as (_, text), (path := space.new_path()).open("w", encoding="utf-8") as copy:
        copy.write(top := text.read(1000))
        shutil.copyfileobj(text, copy)
    form = "array" if top.lstrip().startswith("[") else "unstructured"
    try:
        return write_lines(f"FROM read_json_objects({sql_path(path)}, format='{form}')", space)
    except duckdb.Error as error:
        reason = re.sub(r'.*?in file ".*?",? ', "", str(error).splitlines()[0])
        raise BadFile(f"{file.path} is not whole JSON: {reason}", path=file.path) from error


class JsonLines:
    """A table whose columns are the keys that occur in the first 1,000 lines.

    If its rows lack columns that a list of objects supplies, it has one row for each of those objects.
    """

    def __init__(
        self,
        file: File,
        header_score: HeaderScore,
        space: Workspace,
        complete: Callable[[list[str]], object],
        original: Path | None = None,
    ) -> None:
        """`original` is the user's file, if `file` is a copy of its records as lines."""
        self.path, self._file, self._space, self._copy = original or file.path, file, space, space.new_path()
        records, self._unit = [], "record" if original else "line"
        for number, line in enumerate(file.top()[:1000], 1):
            check_depth(self.path, number, line)
            records.append(parse_record(_as_json(self.path, number, line)) or {})
        self._fields = fields_of(self.path, records)
        if not self._fields:
            raise BadFile(
                f"{self.path} is neither a JSON list of objects, nor one object on each line.", path=self.path
            )
        self._list: Field | None = None
        if not complete([field.name for field in self._fields]):
            self._list, self._fields = event_list(self.path, records, self._fields, header_score)
        if self._list:
            name = quoted(self._list.name)
            space.note_once(f"Each object in the list {name} is read as a row, with the other fields of its line.")
        self.columns = [field.name for field in self._fields]

    def _parse(self, keys: list[str], sample: bool) -> None:
        """Fill the table `parsed` with each line's `cells` and `events`, and whether it is `whole`."""
        with self._copy.open("w", encoding="utf-8", newline="\n") as copy:
            for number, line in numbered_lines(self._file, self._space, sample):
                copy.write(f"{number}\x1f{_as_json(self.path, number, line).replace(chr(0x1F), chr(1))}\n")
        cells = f"json_extract_string(text, [{', '.join(_pointers(keys))}])" if keys else "[NULL]"
        lists = [f"json_extract(text, {pointer})" for pointer in _pointers(self._list.keys)] if self._list else ["NULL"]
        self._space.rows(
            f"""CREATE OR REPLACE TABLE parsed AS
                SELECT line, coalesce(starts_with(ltrim(text, ' \t'), '{{') AND json_valid(text), false) AS whole,
                    if(whole, {cells}, NULL) AS cells, if(whole, coalesce({", ".join(lists)}), NULL)::VARCHAR AS events
                FROM read_csv({sql_path(self._copy)}, auto_detect=false, header=false, delim=chr(31), quote='',
                    escape='', columns={{line: 'BIGINT', text: 'VARCHAR'}}, {reader_options()})"""
        )

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool, sample: bool = False) -> int:
        wanted = [self._fields[index] for index in indices if index is not None]
        outer = [key for field in wanted if not field.in_list for key in field.keys]
        inner = [key for field in wanted if field.in_list for key in field.keys]

        def cell(index: int) -> str:
            field = self._fields[index]
            column, keys = ("inner_cells", inner) if field.in_list else ("cells", outer)
            return f"coalesce({', '.join(f'{column}[{keys.index(key) + 1}]' for key in field.keys)})"

        self._parse(outer, sample)
        count, first = self._space.row("SELECT count(*), min(line) FROM parsed WHERE NOT whole")
        if count and not skip_bad_rows:
            raise malformed(f"{self.path}, {self._unit} {first}", "this is not one whole JSON object")
        rows = "FROM parsed WHERE whole"
        if self._list:
            # An empty list gives one empty row, and a missing list one row without an event, so that both are counted.
            events = "if(starts_with(events, '[') AND events <> '[]', json_extract(events, '$[*]'), [NULL])"
            cells = f"json_extract_string(event, [{', '.join(_pointers(inner))}])" if inner else "NULL"
            rows = f"""FROM (SELECT cells, {cells} AS inner_cells FROM (
                SELECT if(events = '[]', NULL, cells) AS cells, unnest({events}) AS event {rows}))"""
        self._space.rows(f"INSERT INTO {into} SELECT {select_cells(indices, cell)} {rows}")
        self._space.rows("DROP TABLE parsed")
        return count

    def location(self, row: int) -> str:
        with self._copy.open(encoding="utf-8", newline="\n") as copy:
            for line in copy:
                number, _, text = line.partition("\x1f")
                record = (parse_record(text) or {}) if self._list else {}
                events = next((record[key] for key in self._list.keys if key in record), None) if self._list else None
                count = len(events) if isinstance(events, list) else 0
                if row < max(count, 1):
                    return f"{self.path}, {self._unit} {number}" + (f", event {row + 1}" if count else "")
                row -= max(count, 1)
        return str(self.path)
