"""RecBole's atomic files, read as text.

One line is one row, always. A field that is well-formed CSV quoting is unescaped, as RecBole does;
any other quote is a character.
"""

import codecs
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recbole_ext.data.lines import HEADER_WITHIN, read_blocks, top_lines
from recbole_ext.data.settings import LogSettings
from recbole_ext.errors import InputError, quoted, suggestion
from recbole_ext.progress import SILENT, Progress

_ENCODING_OPTION = "--set encoding="
_TYPE = r" *: *(token_seq|float_seq|token|float)"
_FIRST_SEPARATOR = re.compile(_TYPE + r'"?(?: *([\t,;|])|( ))', re.IGNORECASE)
_COLUMN = re.compile("(.+?)" + _TYPE, re.IGNORECASE)


@dataclass(frozen=True)
class Rows:
    """Some consecutive rows of a file."""

    path: Path
    lines: np.ndarray  # Each row's line number.
    columns: dict[str, list[str]]

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {problem}")

    def select(self, keep: np.ndarray) -> "Rows":
        columns = {name: list(itertools.compress(cells, keep)) for name, cells in self.columns.items()}
        return Rows(self.path, self.lines[keep], columns)


def split_fields(line: str, separator: str) -> list[str]:
    """A line's fields, without the spaces around them."""
    if '"' not in line:
        return [field.strip(" ") for field in line.split(separator)]
    mark = re.escape(separator)
    # With tabs, quotes never join fields: two stray quotes in neighbouring titles must not swallow a column.
    inside = r'[^"\t]' if separator == "\t" else '[^"]'
    spaces = "" if separator == " " else " *+"
    field = re.compile(rf'{spaces}"((?:{inside}|"")*+)"{spaces}{mark}|(.*?){mark}', re.DOTALL)
    matches = field.finditer(line + separator)
    return [match[2].strip(" ") if match[1] is None else match[1].replace('""', '"') for match in matches]


class AtomicFile:
    """Columns are named in lower case. `types` maps them to token, token_seq, float or float_seq."""

    def __init__(self, path: Path, settings: LogSettings) -> None:
        self.path = path
        self._encoding = settings["encoding"]
        self._ids = {"user": settings["USER_ID_FIELD"], "item": settings["ITEM_ID_FIELD"]}
        top = top_lines(path, self._encoding, _ENCODING_OPTION)[:HEADER_WITHIN]
        self._header_line, self._separator, fields = self._find_header(top, settings["field_separator"])
        self.width = len(fields)
        self.types: dict[str, str] = {}
        self.index: dict[str, int] = {}
        for index, field in enumerate(fields):
            if not field:
                continue
            match = _COLUMN.fullmatch(field if ":" in field else f"{field}:token")  # Such as a column of notes.
            where = f"{path}, line {self._header_line}: column {quoted(field)}"
            if not match:
                raise InputError(f"{where} should be name:type, with type token, token_seq, float or float_seq.")
            name = match[1].lower()
            if name in self.types:
                raise InputError(f"{where} appears twice.")
            self.types[name], self.index[name] = match[2].lower(), index

    def _find_header(self, lines: list[str], given: str | None) -> tuple[int, str, list[str]]:
        for number, line in enumerate(lines, 1):
            seen = _FIRST_SEPARATOR.search(line[:10_000])
            separator = given if given and given in line else (seen[2] or seen[3]) if seen else "\t"
            fields = split_fields(line, separator)
            if any(_COLUMN.fullmatch(field[:1000]) for field in fields):
                return number, separator, fields
        raise InputError(
            f"{self.path} has no header such as user_id:token, item_id:token, timestamp:float in its first "
            f"{HEADER_WITHIN} lines. `recx convert table` turns an ordinary table into an atomic file."
        )

    @property
    def is_plain(self) -> bool:
        """Whether it is uncompressed UTF-8 with tabs, and starts with its header."""
        form = self.path.suffix.lower(), codecs.lookup(self._encoding).name, self._separator, self._header_line
        return form == (".inter", "utf-8", "\t", 1)

    def require(self, column: str, setting: str) -> str:
        """The column's name in lower case. `setting` is how the user would name another."""
        if column.lower() not in self.types:
            hint = suggestion(column, self.types)
            columns = ", ".join(self.types)
            raise InputError(f"{self.path} has no column {column}, only {columns}.{hint} See the setting {setting}.")
        return column.lower()

    def id_column(self, side: str) -> str:
        """The column of the ids of a side, which is `user` or `item`."""
        return self.require(self._ids[side], f"{side.upper()}_ID_FIELD")

    def rows(self, names: list[str], progress: Progress = SILENT) -> Iterator[Rows]:
        """The named columns, a block at a time. Empty rows are skipped and short ones filled with ''."""
        for first, lines in read_blocks(self.path, self._encoding, _ENCODING_OPTION, progress):
            skipped = max(0, self._header_line + 1 - first)
            numbers, cells = self._split(first + skipped, lines[skipped:])
            yield Rows(self.path, numbers, {name: cells[self.index[name] :: self.width] for name in names})

    def _split(self, first: int, lines: list[str]) -> tuple[np.ndarray, list[str]]:
        """The line number of each row, and all cells row by row."""
        separator, width = self._separator, self.width
        text = separator.join(lines)
        regular = set(map(str.count, lines, itertools.repeat(separator))) == {width - 1}
        if regular and not any(odd in text for odd in ('"', " ", separator * 2)) and all(lines):
            return np.arange(first, first + len(lines)), text.split(separator)

        numbers, cells = [], []
        for number, line in enumerate(lines, first):
            fields = split_fields(line, separator)
            if any(fields[width:]):
                raise InputError(f"{self.path}, line {number} has {len(fields)} fields, and the header {width}.")
            if any(field.strip() for field in fields):
                numbers.append(number)
                cells += fields[:width] + [""] * (width - len(fields))
        return np.array(numbers, dtype=np.int64), cells

    def table(self, key: str, names: list[str]) -> dict[str, tuple[str, ...]]:
        """The named columns by the `key` column. As in RecBole, a key's first row counts."""
        table: dict[str, tuple[str, ...]] = {}
        for rows in self.rows([key, *names]):
            for token, *cells in zip(*(rows.columns[name] for name in [key, *names]), strict=True):
                table.setdefault(token, tuple(cells))
        table.pop("", None)
        return table
