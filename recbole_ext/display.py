"""Text for people. It keeps users' text inert in terminals and spreadsheets."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from recbole_ext.errors import some

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Letters, digits, `_`, `-` and `.` alone can call nothing, so an id such as -9dQk_x is written as it is.
_FORMULA = re.compile(r"(?!(?:-[\w.-]*|\+\d+(?:\.\d+)?)\Z)'*[=+\-@]")
_IN_NAME = ("mode", "mask_seen", "sampler", "eval_seed", "cases_with_fewer_negatives")
INERT = "^'+[-=+@]"  # A cell that `csv_text` has put an apostrophe before.


def printable(text: str) -> str:
    """`text` with control characters other than the line feed spelt out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def from_csv(cell: str) -> str:
    return cell[1:] if re.match(INERT, cell) else cell


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def cell(value: object) -> object:
        value = str(value) if isinstance(value, Cell) else value
        if not isinstance(value, str):
            return value
        return ("'" if _FORMULA.match(value) else "") + printable(value)

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()


def protocol_name(protocol: dict[str, Any]) -> str:
    if "mask_seen" not in protocol:
        return str(protocol["mode"])
    if protocol.get("sampler") == "distinct":
        return f"{protocol['mode']}, distinct unseen negatives"
    rules = ", RecBole's rules" if protocol.get("sampler") else ""
    return f"{protocol['mode']}{rules}, seen items {'masked' if protocol['mask_seen'] else 'kept'}"


def protocol_in_full(protocol: dict[str, Any]) -> str:
    rest = {
        key: value if isinstance(value, list) else [value] for key, value in protocol.items() if key not in _IN_NAME
    }
    return "; ".join([protocol_name(protocol), *(f"{key}: {some(values)}" for key, values in rest.items())])


class PValue(float):
    """It is never shown as zero."""


@dataclass(frozen=True)
class Cell:
    """A number of a paper's table, as text with its emphasis."""

    text: str
    style: str = ""  # bold or underline.
    mark: str = ""  # A superscript.

    def __str__(self) -> str:
        return self.text + self.mark


@dataclass(frozen=True)
class Table:
    """Rows of results with a title and a note, for the terminal, a report or a paper."""

    key: str  # What --table calls it.
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    note: str = ""
    groups: Sequence[str] = ()  # A second header above the first, with one entry for each column.

    def flat_header(self) -> list[str]:
        """For formats that have only one row of headers."""
        pairs = zip(self.groups or [""] * len(self.header), self.header, strict=True)
        return [f"{group}: {name}" if group else name for group, name in pairs]

    def spans(self) -> list[tuple[str, int]]:
        """Each group, and how many columns it has."""
        return [(group, len(list(columns))) for group, columns in itertools.groupby(self.groups)]

    def numeric(self) -> list[bool]:
        """For each column, whether it holds numbers."""
        return [any(isinstance(row[i], int | float | Cell) for row in self.rows) for i in range(len(self.header))]


def counted(count: float, plural: str) -> str:
    """As in `2 users` and `1 class`."""
    singular = plural.removesuffix("es" if plural.endswith("sses") else "s")
    return f"{count:,} {singular if count == 1 else plural}"


def shown(value: Any) -> str:
    if isinstance(value, PValue) and value < 0.0001:
        return "<0.0001"
    if isinstance(value, float):
        return f"{value:.2f}" if abs(value) >= 10 else f"{value:.4f}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return "-" if value is None else printable(str(value)).replace("\n", "\\n")


def moment_text(seconds: float) -> str:
    """Numbers that are too small or too large to be epoch times are shown as they are."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC" if 1e8 < seconds < 1e11 else f"{seconds:g}"
