"""Checks an .xlsx file for what calamine, the library that reads it, would fail on or hide."""

import re
import zipfile
from functools import reduce
from pathlib import Path
from typing import IO

from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError

MAX_BYTES = 2**31  # Unpacked.
MAX_CELLS = 50_000_000
_BLOCK = 2**22
_FILLED_CELL = re.compile(rb""" r=["']([A-Za-z]{1,9})(\d{1,18})["'][^<>/]*+>""")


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
            raise InputError(f"{path} unpacks to more than the limit of {MAX_BYTES:,} bytes. Save it as CSV first.")
        for name in archive.namelist():
            with archive.open(name) as member:
                cells, errors = _scan(member) if "worksheets/" in name else (0, False)
            if cells > MAX_CELLS:
                raise InputError(
                    f"{path} has a sheet that spans {cells:,} cells, more than the limit of {MAX_CELLS:,}. "
                    "Delete stray cells far from the table, or save it as CSV."
                )
            if errors:
                space.note_once(f"{path} has cells with errors such as #N/A. They are read as empty.")
