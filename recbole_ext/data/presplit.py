"""RecBole's pre-split form, in which each row is a history and its target."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from recbole_ext.data.atomic import AtomicFile
from recbole_ext.data.columns import Vocabulary
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.data.settings import LogSettings
from recbole_ext.errors import InputError

_History = tuple[str, ...]


class _Row(NamedTuple):
    user: str
    part: Part
    history: _History
    target: str


def history_column(settings: LogSettings) -> str:
    return (settings["ITEM_ID_FIELD"] + settings["LIST_SUFFIX"]).lower()


def _read(files: Mapping[Part, AtomicFile], settings: LogSettings) -> list[_Row]:
    table = []
    for part, file in files.items():
        names = [file.id_column("user"), file.id_column("item"), file.require(history_column(settings), "LIST_SUFFIX")]
        for rows in file.rows(names):
            for row, (user, target, history) in enumerate(zip(*(rows.columns[name] for name in names), strict=True)):
                if not user or not target:
                    raise rows.error(row, "the user or the target item is empty.")
                items = map(sys.intern, filter(None, history.split(settings["seq_separator"])))
                table.append(_Row(user, part, tuple(items), sys.intern(target)))
    if not table:
        raise InputError(f"{files[Part.TRAIN].path} has no interactions.")
    return table


def _continuing(rows: list[_Row], previous: _History | None, window: int) -> list[_Row]:
    """One user's rows of one part, so that each continues the one before wherever that is possible.

    A row leads from its history to the next one, so this is an Eulerian path, found by Hierholzer's algorithm.
    `previous` is the history at which the user's earlier parts ended.
    """
    leaving: dict[_History, list[_Row]] = {}
    for row in sorted(rows, reverse=True):
        leaving.setdefault(row.history, []).append(row)
    arriving = Counter((*row.history, row.target)[-window:] for row in rows)
    ordered: list[_Row] = []
    for start in sorted(leaving, key=lambda h: (h != previous, arriving[h] >= len(leaving[h]), len(h), h)):
        path: list[_Row] = []
        finished: list[_Row] = []
        while (onward := leaving.get((*path[-1].history, path[-1].target)[-window:] if path else start)) or path:
            if onward:
                path.append(onward.pop())
            else:
                finished.append(path.pop())
        ordered += reversed(finished)
    return ordered


def _in_sequence_order(rows: list[_Row]) -> Iterator[_Row]:
    """It depends on the set of rows alone, and so do the indices of users and items."""
    window, last = max(1, *(len(row.history) for row in rows)), None
    rows.sort(key=lambda row: (len(row.user), row.user, row.part))
    for (user, _), group in itertools.groupby(rows, lambda row: (row.user, row.part)):
        previous = (*last.history, last.target)[-window:] if last and last.user == user else None
        ordered = _continuing(list(group), previous, window)
        last = ordered[-1]
        yield from ordered


def read_histories(files: Mapping[Part, AtomicFile], settings: LogSettings) -> Dataset:
    """Rows whose histories continue each other become one sequence, which trains in one pass."""
    owners: list[str] = []
    sequences: list[list[str]] = []
    parts: list[int] = []
    for row in _in_sequence_order(_read(files, settings)):
        history = list(row.history)
        chain = sequences[-1] if owners and owners[-1] == row.user else None
        # A history that fills the window may have lost its start, and the model sees no difference.
        full = len(history) >= settings["MAX_ITEM_LIST_LENGTH"]
        if chain is not None and full and chain[-len(history) :] == history:
            unseen = []
        elif chain is not None and history[: len(chain)] == chain:
            unseen = history[len(chain) :]
        else:
            unseen = history
            owners.append(row.user)
            sequences.append([])
        # A sequence's first event is never a target, so it can count as training data as it does elsewhere.
        starts = not sequences[-1] and row.part == Part.TRAIN and len(unseen) == 1
        parts += [Part.TRAIN if starts else Part.CONTEXT] * len(unseen) + [row.part]
        sequences[-1] += [*unseen, row.target]
    users, items = Vocabulary(), Vocabulary()
    arrays = users.encode(owners), np.cumsum([0, *map(len, sequences)]), items.encode([*itertools.chain(*sequences)])
    return Dataset(users.tokens, items.tokens, [], *arrays, np.array(parts, np.int8), "files")
