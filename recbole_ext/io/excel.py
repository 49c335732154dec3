"""Excel workbooks, read by calamine. One sheet at a time is held in memory, and copied to a CSV file for DuckDB."""

import csv
import itertools
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from pathlib import Path
from typing import IO

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from recbole_ext.errors import Ambiguous, BadFile, OverLimit, quoted, some
from recbole_ext.io import names
from recbole_ext.io.lines import HEADER_WITHIN
from recbole_ext.io.table_base import (
    File,
    HeaderScore,
    check_width,
    reader_options,
    select_cells,
    sql_path,
)
from recbole_ext.io.workspace import Workspace

MAX_BYTES = 2**31  # Unpacked.
MAX_CELLS = 50_000_000
_BLOCK = 2**22
_FILLED_CELL = re.compile(rb""" r=["']([A-Za-z]{1,9})(\d{1,18})["'][^<>/]*+>""")
_DAMAGED = CalamineError, SyntaxError, zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError


def column_number(letters: bytes) -> int:
    """A is 1, and AA is 27."""
    return reduce(lambda number, letter: 26 * number + letter - 64, letters.upper(), 0)


def _scan(sheet: IO[bytes]) -> tuple[int, bool]:
    """The number of cells from A1 to the last filled row and column, and whether any cell holds an error."""
    width = height = 0
    errors, tail = False, b""
    while block := sheet.read(_BLOCK):
        text, tail = tail + block, block[-200:]
        errors = errors or b' t="e"' in text
        cells = _FILLED_CELL.findall(text)
        width = max([width, *map(column_number, {cell[0] for cell in cells})])
        height = max([height, *map(int, {cell[1] for cell in cells})])
    return width * height, errors


def check_workbook(path: Path, space: Workspace) -> None:
    """calamine allocates a sheet's whole rectangle, so one stray cell far from the others would exhaust the memory."""
    with zipfile.ZipFile(path) as archive:
        if sum(info.file_size for info in archive.infolist()) > MAX_BYTES:
            raise OverLimit(
                f"{path} unpacks to more than the limit of {MAX_BYTES:,} bytes. Save it as CSV first.", limit=MAX_BYTES
            )
        for name in archive.namelist():
            with archive.open(name) as member:
                cells, errors = _scan(member) if "worksheets/" in name else (0, False)
            if cells > MAX_CELLS:
                raise OverLimit(
                    f"{path} has a sheet that spans {cells:,} cells, more than the limit of {MAX_CELLS:,}. "
                    "Delete stray cells far from the table, or save it as CSV.",
                    limit=MAX_CELLS,
                )
            if errors:
                space.note_once(f"{path} has cells with errors such as #N/A. They are read as empty.")


def padded_cells(path: Path, sheet: str) -> dict[int, dict[int, int]]:
    """The digits that a format such as 00000 shows, by column and row, which count from 1. calamine has no formats."""
    found: dict[int, dict[int, int]] = defaultdict(dict)
    with zipfile.ZipFile(path) as archive:
        if "xl/styles.xml" not in archive.namelist() or not re.search(rb'Code="00+"', archive.read("xl/styles.xml")):
            return found
    import openpyxl  # It reads ten times slower, so only such a workbook is given to it.

    with warnings.catch_warnings(action="ignore"), closing(openpyxl.load_workbook(path, read_only=True)) as book:
        book[sheet].reset_dimensions()  # Some programs record a wrong size.
        for cell in itertools.chain.from_iterable(book[sheet].rows):
            if cell.data_type in "nf" and re.fullmatch("0{2,255}", cell.number_format or ""):
                found[cell.column][cell.row] = len(cell.number_format)
    return found


@dataclass(frozen=True)
class _Sheet:
    name: str
    header: list[str]
    copy: Path  # Each row's number in the sheet, and then its cells.
    rows: int

    def named_columns(self) -> list[tuple[str, int]]:
        """The names and indices of the columns, in an order that does not depend on the sheet's."""
        return sorted((names.simplified(name), index) for index, name in enumerate(self.header) if name)


def _text(value: object) -> str:
    """A workbook stores every number as a float, of which it keeps 15 digits. Dates and times print in ISO 8601."""
    if isinstance(value, float) and abs(value) >= 1e15:
        return f"{value:.16e}"
    if isinstance(value, float):
        return str(int(value) if value.is_integer() else value)
    return str(value.total_seconds() if isinstance(value, timedelta) else value)


def _rows(path: Path, sheet: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its number. calamine leaves out the empty columns on the left."""
    if sheet.start is None:
        return
    padded = {column - 1 - sheet.start[1]: digits for column, digits in padded_cells(path, sheet.name).items()}
    for number, values in enumerate(sheet.iter_rows(), 1):
        row = [value if type(value) is str else _text(value) for value in values]
        for index, digits in padded.items():
            if number in digits and 0 <= index < len(row) and row[index].isdigit():
                row[index] = row[index].zfill(digits[number])
        if any(map(str.strip, row)):
            yield number, row


def _copy_sheet(file: File, sheet: CalamineSheet, header_score: HeaderScore, space: Workspace) -> _Sheet | None:
    """None if the sheet is empty."""
    where = f"{file.path}, sheet {quoted(sheet.name)}"
    check_width(where, sheet.width)
    rows = _rows(file.path, sheet)
    if not (top := list(itertools.islice(rows, HEADER_WITHIN))):
        return None
    if file.header:
        if len(file.header) != sheet.width:
            raise BadFile(f"{where} has {sheet.width} columns, and --columns names {len(file.header)}.")
        last_title, header = 0, list(file.header)
    else:
        last_title, header = max(top, key=lambda row: (header_score(row[1]), sum(map(bool, row[1])) > 1))
    path, count = space.new_path(), 0
    with path.open("w", encoding="utf-8", newline="") as copy:
        writer = csv.writer(copy, quoting=csv.QUOTE_ALL, lineterminator="\n")
        for number, row in itertools.chain(top, rows):
            if number > last_title:
                writer.writerow([number, *row])
                count += 1
    return _Sheet(sheet.name, [name.strip() for name in header], path, count)


def _copy_sheets(file: File, header_score: HeaderScore, space: Workspace) -> list[_Sheet]:
    sheets = []
    try:
        check_workbook(file.path, space)
        with CalamineWorkbook.from_path(file.path) as book:
            for about in book.sheets_metadata:
                if about.visible != SheetVisibleEnum.Visible:
                    space.note_once(f"{file.path}: the sheet {quoted(about.name)} is hidden. Unhide it to read it.")
                elif about.typ == SheetTypeEnum.WorkSheet:
                    sheets.append(_copy_sheet(file, book.get_sheet_by_name(about.name), header_score, space))
    except _DAMAGED as error:
        reason = str(error).partition("\n")[0]
        raise BadFile(
            f"Cannot read {file.path} as an Excel workbook: {reason}. Save it as CSV first.", path=file.path
        ) from error
    return [sheet for sheet in sheets if sheet]


class Workbook:
    """A table made of the sheets whose headers fit best, one after another. They must have the same columns."""

    def __init__(self, file: File, header_score: HeaderScore, space: Workspace) -> None:
        self.path, self._space = file.path, space
        with space.progress.task(f"Reading {self.path.name}", None):
            sheets = _copy_sheets(file, header_score, space)
        if not sheets:
            raise BadFile(f"{self.path} is empty.", path=self.path)
        best = max(header_score(sheet.header) for sheet in sheets)
        self._sheets = [sheet for sheet in sheets if header_score(sheet.header) == best]
        self.columns = self._sheets[0].header
        listed = some((quoted(sheet.name) for sheet in self._sheets), 10)
        if len({tuple(name for name, _ in sheet.named_columns()) for sheet in self._sheets}) > 1:
            raise Ambiguous(
                f"{self.path}: the sheets {listed} have different columns. "
                "Hide those that should not be read, or save one as CSV."
            )
        if others := [quoted(sheet.name) for sheet in sheets if sheet not in self._sheets]:
            space.progress.warn(
                f"{self.path}: these sheets lack the columns of {listed}, and are not read: {some(others)}."
            )
        if len(self._sheets) > 1:
            space.note_once(f"{self.path}: the sheets {listed} are read as one table. Hide a sheet to leave it out.")

    def load(self, into: str, indices: Sequence[int | None], skip_bad_rows: bool, sample: bool = False) -> int:
        for sheet in self._sheets:
            pairs = zip(self._sheets[0].named_columns(), sheet.named_columns(), strict=True)
            cells = {first: f"c{own}" for (_, first), (_, own) in pairs}
            columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(sheet.header)))
            self._space.rows(
                f"""INSERT INTO {into} SELECT {select_cells(indices, cells.__getitem__)}
                    FROM read_csv({sql_path(sheet.copy)}, auto_detect=false, header=false, delim=',', quote='"',
                        escape='"', new_line='\\n', columns={{number: 'BIGINT', {columns}}}, {reader_options()})"""
            )
        return 0

    def location(self, row: int) -> str:
        for sheet in self._sheets:
            if row < sheet.rows:
                with sheet.copy.open(encoding="utf-8", newline="") as copy:
                    number = next(itertools.islice(csv.reader(copy), row, None))[0]
                return f"{self.path}, sheet {quoted(sheet.name)}, row {number}"
            row -= sheet.rows
        return str(self.path)
