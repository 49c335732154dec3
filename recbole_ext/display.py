"""Text for people. It keeps users' text inert in terminals and spreadsheets."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Letters, digits, `_`, `-` and `.` alone can call nothing, so an id such as -9dQk_x is written as it is.
_FORMULA = re.compile(r"(?!(?:-[\w.-]*|\+\d+(?:\.\d+)?)\Z)'*[=+\-@]")
_IN_NAME = ("mode", "mask_seen", "sampler", "eval_seed", "cases_with_fewer_negatives")
_PHRASES = {  # For the keys of a protocol. A bar parts the words for true from those for false.
    "split": "the split is {}",
    "clients": "the clients are {}",
    "test_share": "the last {} are for the test",
    "valid_share": "the last {} of the rest are for validation",
    "matching": "prototypes are matched by {}",
    "past_labels": "predictions read the user's earlier labels|predictions read no earlier labels",
    "benchmark": "RecBole's protocol|the defaults for served lists",
    "tie_order": "events at one time are ordered by {}",
    "refresh": "counts are refreshed every {}",
    "repeats": "masked repeats count as {}",
    "candidates": "the candidates are chosen by {}",
    "allowed_items": "the rules allow {} items",
    "on": "the data set is {}",
    "samples": "{} samples",
    "own_models": "{} have their own model",
    "trained_on": "{} samples are left out as trained on",
    "unknown_labels": "{} samples are left out for unknown labels",
}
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


def _listed(value: Any) -> str:
    *first, last = [str(one) for one in (value if isinstance(value, list) else [value])] or [""]
    return f"{', '.join(first)} and {last}" if first else last


def _phrase(key: str, value: Any) -> str:
    if key == "threshold":
        return "a click is " + _listed([f"a {column} of at least {least:g}" for column, least in value.items()])
    if key == "clients" and value.startswith("Dirichlet"):
        return f"the clients are a random partition by {value}"
    if key == "clients" and value not in ("at each site", "one"):
        return f"one client for each {_listed(value.split(' x '))}"
    if key in ("past_labels", "benchmark"):
        return _PHRASES[key].split("|")[not value]
    if key.startswith("holdout_") and isinstance(value, list):
        return f"the {key.removeprefix('holdout_')} held out are {_listed(value)}"
    if key in _PHRASES:
        return _PHRASES[key].format(f"{100 * value:g}%" if key.endswith("_share") else _listed(value))
    return f"{key} is {'on' if value is True else _listed(value)}"


def protocol_in_full(protocol: dict[str, Any]) -> str:
    """In words. A control that has none here keeps the name of its setting."""
    rest = (_phrase(key, value) for key, value in protocol.items() if key not in _IN_NAME)
    return "; ".join([protocol_name(protocol), *rest])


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
