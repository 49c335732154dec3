"""Files with one JSON object, or one Python literal, on each line."""

import ast
import itertools
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.converters.table_base import File, malformed, reader_options, select_cells, sql_path
from recbole_ext.converters.workspace import Workspace, literal
from recbole_ext.errors import InputError

MAX_DEPTH = 100
_TEXT = re.compile(r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?""")
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{(")], _STEPS[list(b"]})")] = 1, -1


def check_depth(path: Path, number: int, line: str) -> None:
    if len(line) > MAX_DEPTH and line.count("[") + line.count("{") + line.count("(") > MAX_DEPTH:
        brackets = np.frombuffer(_TEXT.sub("", line).encode(), np.uint8)
        if _STEPS[brackets].cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise InputError(f"{path}, line {number} is nested deeper than the limit of {MAX_DEPTH} levels.")


def parse_record(line: str) -> dict[str, Any] | None:
    """None if the line is not one object. Amazon's 2014 metadata is Python literals, not JSON."""
    try:
        if line.startswith("{'"):
            with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes in text.
                record = ast.literal_eval(line)
        else:
            record = json.loads(line)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return record if isinstance(record, dict) else None


def numbered_lines(file: File, space: Workspace) -> Iterator[tuple[int, str]]:
    """Each non-empty line with its number, after a check of its nesting depth."""
    for first, lines in file.blocks(space):
        for number, line in enumerate(lines, first):
            if line.strip():
                check_depth(file.path, number, line)
                yield number, line


class JsonLines:
    """A table whose columns are the keys that occur in the first 1,000 lines."""

    def __init__(self, file: File, top: list[str], space: Workspace) -> None:
        self.path, self._file, self._space, self._copy = file.path, file, space, space.new_path()
        # Keys that differ only in letter case are one column.
        self._spellings: dict[str, dict[str, None]] = {}
        for number, line in enumerate(top[:1000], 1):
            check_depth(self.path, number, line)
            for key in parse_record(line.strip()) or ():
                self._spellings.setdefault(str(key).casefold(), {})[str(key)] = None
        if not self._spellings:
            raise InputError(f"{self.path} is not JSON lines, which has one whole object on each line.")
        self.columns = [next(iter(keys)) for keys in self._spellings.values()]

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool) -> int:
        with self._copy.open("w", encoding="utf-8", newline="\n") as copy:
            for number, line in numbered_lines(self._file, self._space):
                copy.write(f"{number}\x1f{line.replace(chr(0x1F), chr(1))}\n")
        spellings = list(self._spellings.values())
        keys = [key for index in indices if index is not None for key in spellings[index]]
        pointers = ", ".join(literal("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys)

        def cell(index: int) -> str:
            return f"coalesce({', '.join(f'cells[{keys.index(key) + 1}]' for key in spellings[index])})"

        self._space.rows(
            f"""CREATE OR REPLACE TABLE parsed AS
                SELECT line, if(starts_with(ltrim(text, ' \t'), '{{') AND json_valid(text),
                    json_extract_string(text, [{pointers}]), NULL) AS cells
                FROM read_csv({sql_path(self._copy)}, auto_detect=false, header=false, delim=chr(31), quote='',
                    escape='', columns={{line: 'BIGINT', text: 'VARCHAR'}}, {reader_options()})"""
        )
        count, first = self._space.row("SELECT count(*), min(line) FROM parsed WHERE cells IS NULL")
        if count and not skip_bad_rows:
            raise malformed(f"{self.path}, line {first}", "this is not one whole JSON object")
        self._space.rows(f"INSERT INTO {into} SELECT {select_cells(indices, cell)} FROM parsed WHERE cells IS NOT NULL")
        self._space.rows("DROP TABLE parsed")
        return count

    def location(self, row: int) -> str:
        with self._copy.open("rb") as copy:
            return f"{self.path}, line {int(next(itertools.islice(copy, row, None)).partition(bytes([0x1F]))[0])}"
