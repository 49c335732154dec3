"""RecBole's pre-split form, in which each row is a history and its target."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from recbole_ext.data.atomic import AtomicFile
from recbole_ext.data.columns import Vocabulary
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.data.settings import LogSettings
from recbole_ext.errors import InputError


class _Row(NamedTuple):
    user: int
    part: Part
    history: list[int]
    target: int


def history_column(settings: LogSettings) -> str:
    return (settings["ITEM_ID_FIELD"] + settings["LIST_SUFFIX"]).lower()


def _read(files: Mapping[Part, AtomicFile], users: Vocabulary, items: Vocabulary, settings: LogSettings) -> list[_Row]:
    table = []
    for part, file in files.items():
        names = [file.id_column("user"), file.id_column("item"), file.require(history_column(settings), "LIST_SUFFIX")]
        for rows in file.rows(names):
            for row, (user, target, history) in enumerate(zip(*(rows.columns[name] for name in names), strict=True)):
                if not user or not target:
                    raise rows.error(row, "the user or the target item is empty.")
                *ids, last = items.encode([*filter(None, history.split(settings["seq_separator"])), target]).tolist()
                table.append(_Row(int(users.encode([user])[0]), part, ids, last))
    if not table:
        raise InputError(f"{files[Part.TRAIN].path} has no interactions.")
    return sorted(table, key=lambda row: (row.user, row.part, len(row.history)))


def read_histories(files: Mapping[Part, AtomicFile], settings: LogSettings) -> Dataset:
    """Rows whose histories continue each other become one sequence, which trains in one pass."""
    users, items = Vocabulary(), Vocabulary()
    owners: list[int] = []
    sequences: list[list[int]] = []
    parts: list[int] = []
    for row in _read(files, users, items, settings):
        chain = sequences[-1] if owners and owners[-1] == row.user else None
        # A history that fills the window may have lost its start, and the model sees no difference.
        full = len(row.history) >= settings["MAX_ITEM_LIST_LENGTH"]
        if chain is not None and full and chain[-len(row.history) :] == row.history:
            unseen = []
        elif chain is not None and row.history[: len(chain)] == chain:
            unseen = row.history[len(chain) :]
        else:
            unseen = row.history
            owners.append(row.user)
            sequences.append([])
        # A sequence's first event is never a target, so it can count as training data as it does elsewhere.
        starts = not sequences[-1] and row.part == Part.TRAIN and len(unseen) == 1
        parts += [Part.TRAIN if starts else Part.CONTEXT] * len(unseen) + [row.part]
        sequences[-1] += [*unseen, row.target]
    events, offsets = np.fromiter(itertools.chain(*sequences), np.int32), np.cumsum([0, *map(len, sequences)])
    tokens = users.tokens, items.tokens
    return Dataset(*tokens, [], np.array(owners, np.int32), offsets, events, np.array(parts, np.int8), "files")
