"""RecBole's atomic files, read as text.

One line is one row, always. A field that is well-formed CSV quoting is unescaped, as RecBole does;
any other quote is a character.
"""

import codecs
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recbole_ext import mapped
from recbole_ext.data.settings import LogSettings
from recbole_ext.errors import BadFile, BadRow, InputError, Mismatch, MissingColumn, quoted, some, suggestion
from recbole_ext.io.ids import ids_at
from recbole_ext.io.lines import HEADER_WITHIN, read_blocks, top_lines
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
        return BadRow(f"{self.path}, line {self.lines[row]}: {problem}", line=int(self.lines[row]))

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
                raise BadFile(f"{where} should be name:type, with type token, token_seq, float or float_seq.")
            name = match[1].lower()
            if name in self.types:
                raise BadFile(f"{where} appears twice.")
            self.types[name], self.index[name] = match[2].lower(), index

    def _find_header(self, lines: list[str], given: str | None) -> tuple[int, str, list[str]]:
        for number, line in enumerate(lines, 1):
            seen = _FIRST_SEPARATOR.search(line[:10_000])
            separator = given if given and given in line else (seen[2] or seen[3]) if seen else "\t"
            fields = split_fields(line, separator)
            if any(_COLUMN.fullmatch(field[:1000]) for field in fields):
                return number, separator, fields
        raise BadFile(
            f"{self.path} has no header such as user_id:token, item_id:token, timestamp:float in its first "
            f"{HEADER_WITHIN} lines. `recx convert table` turns an ordinary table into an atomic file.",
            path=self.path,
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
            raise MissingColumn(
                f"{self.path} has no column {column}, only {columns}.{hint} See the setting {setting}.", column=column
            )
        return column.lower()

    def id_column(self, side: str) -> str:
        """The column of the ids of a side, which is `user` or `item`."""
        return self.require(self._ids[side], f"{side.upper()}_ID_FIELD")

    def rows(self, names: list[str], progress: Progress = SILENT) -> Iterator[Rows]:
        """The named columns, a block at a time. Empty rows are skipped and short ones filled with ''."""
        for first, lines in read_blocks(self.path, self._encoding, progress, _ENCODING_OPTION):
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
                raise BadRow(
                    f"{self.path}, line {number} has {len(fields)} fields, and the header {width}.", line=number
                )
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


class Reader(NamedTuple):
    """How a column of the events becomes an array."""

    column: str
    setting: str  # The setting that names another column.
    read: Callable[[Rows, str], np.ndarray]


class Vocabulary:
    """Numbers opaque text ids from 1, in order of first appearance. 0 is padding, and the blank id."""

    def __init__(self, tokens: Sequence[str] = ("",)) -> None:
        self._index = {token: index for index, token in enumerate(tokens)}

    def encode(self, tokens: Sequence[str]) -> np.ndarray:
        index = self._index
        for token in dict.fromkeys(tokens):
            index.setdefault(token, len(index))
        return np.fromiter(map(index.__getitem__, tokens), np.int32, len(tokens))

    def read(self, rows: Rows, column: str) -> np.ndarray:
        return self.encode(rows.columns[column])

    @property
    def tokens(self) -> list[str]:
        return list(self._index)


def renumber(indices: np.ndarray, tokens: Any) -> tuple[np.ndarray, Any]:
    """Drop the tokens that no longer occur, and keep the order of the rest."""
    used = mapped.each(lambda counts: counts > 0, mapped.tally(indices, len(tokens)))
    used[0] = True
    if used.all():
        return indices, tokens
    places = mapped.running_sums(used, np.int32)
    return mapped.each(lambda own: places[own] - 1, indices), ids_at(tokens, mapped.where(np.asarray, used))


def exact_numbers(rows: Rows, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Whole parts (int64) and fractions. Nanosecond times do not fit in one float64."""
    cells = rows.columns[column]
    fractions = np.zeros(len(cells))
    try:
        return np.fromiter(map(int, cells), np.int64, len(cells)), fractions
    except (ValueError, OverflowError):
        wholes = np.empty(len(cells), np.int64)
    for row, cell in enumerate(cells):
        whole_text, _, digits = cell.partition(".")
        if len(whole_text) < 19 and whole_text.isdecimal() and (digits.isdecimal() or not digits):  # The quick way.
            wholes[row], fractions[row] = int(whole_text), float("0." + digits)
            continue
        try:
            value = Decimal(cell)
            if not value.is_finite() or value.adjusted() > 18:
                raise OverflowError
            wholes[row] = whole = math.floor(value)
            fractions[row] = value - whole
        except (InvalidOperation, OverflowError):
            problem = f"{quoted(cell)} is not a number that fits in 64 bits" if cell else "is empty"
            raise rows.error(row, f"{column} {problem}. `recx convert table` reads dates and skips bad rows.") from None
    return wholes, fractions


def floats(rows: Rows, column: str) -> np.ndarray:
    """An empty cell gives NaN."""
    values = np.empty(len(rows.lines))
    for row, cell in enumerate(rows.columns[column]):
        try:
            values[row] = float(cell or "nan")
        except ValueError:
            raise rows.error(row, f"{column} {quoted(cell)} is not a number.") from None
    return values


def in_shared_vocabulary(own: list[str], shared: list[str], kind: str, dataset: str) -> np.ndarray:
    """The index of each of a site's own tokens among those that all sites have agreed on."""
    index = {token: place for place, token in enumerate(shared)}
    if unknown := [token for token in own if token not in index]:
        raise Mismatch(f"{dataset} has {kind} that the sites did not agree on: {some(map(quoted, unknown))}.")
    return np.array([index[token] for token in own])
