"""Columns of text as arrays: ids as indices, times as exact numbers."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

import numpy as np

from recbole_ext.data.atomic import Rows
from recbole_ext.errors import InputError, quoted, some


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


def renumber(indices: np.ndarray, tokens: list[str]) -> tuple[np.ndarray, list[str]]:
    """Drop the tokens that no longer occur, and keep the order of the rest."""
    used = np.zeros(len(tokens), bool)
    used[indices] = used[0] = True
    if used.all():
        return indices, tokens
    return (np.cumsum(used, dtype=np.int32) - 1)[indices], [tokens[i] for i in np.flatnonzero(used)]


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
        raise InputError(f"{dataset} has {kind} that the sites did not agree on: {some(map(quoted, unknown))}.")
    return np.array([index[token] for token in own])
