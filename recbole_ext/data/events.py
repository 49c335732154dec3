"""The rows of interaction files as arrays, before filtering and splitting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from recbole_ext.config import intervals
from recbole_ext.config.settings import Settings
from recbole_ext.data.atomic import AtomicFile, Rows
from recbole_ext.data.columns import Vocabulary, exact_numbers, floats
from recbole_ext.errors import InputError, some
from recbole_ext.progress import Progress

_POSITION = "position"
# Epoch times of 1973 to 5138 are told apart by size: (least value, units per second).
_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3), (0, 1))


@dataclass(frozen=True)
class Events:
    """Arrays have one entry per row, in file order."""

    user_tokens: list[str]
    item_tokens: list[str]
    users: np.ndarray
    items: np.ndarray
    order: np.ndarray  # int64 that sorts and ties exactly as the time or position column does.
    times: np.ndarray | None  # float64 in the file's own unit; None where there are only positions.
    wanted: np.ndarray  # False where `val_interval` refuses the row.

    def select(self, rows: np.ndarray) -> "Events":
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **arrays)

    def seconds(self) -> np.ndarray | None:
        if self.times is None:
            return None
        typical = abs(np.median(self.times[:: max(1, len(self.times) // 10_000)]))
        return self.times / next(per_second for least, per_second in _UNITS if typical >= least)


def passes_value_filters(file: AtomicFile, rows: Rows, settings: Settings) -> np.ndarray:
    """Which rows `val_interval` keeps, judged by the columns that this file has."""
    keep = np.ones(len(rows.lines), bool)
    for name, allowed in (settings["val_interval"] or {}).items():
        column = name.lower()
        if file.types.get(column) == "float":
            try:
                keep &= intervals.contains(allowed, floats(rows, column))
            except ValueError as error:
                raise InputError(f"val_interval.{name} {error}.") from None
        elif column in file.types:
            tokens = set(allowed) if isinstance(allowed, list) else {allowed}
            keep &= np.fromiter(map(tokens.__contains__, rows.columns[column]), bool, len(keep))
    return keep


def filtered_columns(file: AtomicFile, settings: Settings) -> list[str]:
    return [name.lower() for name in settings["val_interval"] or () if name.lower() in file.types]


def read_events(files: Sequence[AtomicFile], settings: Settings, progress: Progress) -> Events:
    users, items = Vocabulary(), Vocabulary()
    time = settings["TIME_FIELD"].lower()
    timed = time in files[0].types or _POSITION not in files[0].types
    blocks = []
    for file in files:
        user = file.require(settings["USER_ID_FIELD"], "USER_ID_FIELD")
        item = file.require(settings["ITEM_ID_FIELD"], "ITEM_ID_FIELD")
        order = file.require(time if timed else _POSITION, "TIME_FIELD")
        blank: list[int] = []
        for rows in file.rows([user, item, order, *filtered_columns(file, settings)]):
            user_ids, item_ids = users.encode(rows.columns[user]), items.encode(rows.columns[item])
            named = (user_ids > 0) & (item_ids > 0)
            if not named.all():
                blank += rows.lines[~named].tolist()
                rows = rows.select(named)
            wanted = passes_value_filters(file, rows, settings)
            blocks.append([user_ids[named], item_ids[named], *exact_numbers(rows, order), wanted])
        if blank:
            progress.warn(f"{file.path}: dropped {len(blank):,} rows with no user or no item: lines {some(blank)}.")

    user_ids, item_ids, wholes, fractions, wanted = (np.concatenate(column) for column in zip(*blocks, strict=True))
    blocks.clear()
    if not len(wholes):
        raise InputError(f"{files[0].path} has no interactions.")
    times = wholes + fractions if timed else None
    return Events(users.tokens, items.tokens, user_ids, item_ids, _order_key(wholes, fractions), times, wanted)


def _order_key(wholes: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    if not fractions.any():
        return wholes
    ascending = np.lexsort((fractions, wholes))
    rises = (np.diff(wholes[ascending]) != 0) | (np.diff(fractions[ascending]) != 0)
    key = np.zeros_like(wholes)
    key[ascending[1:]] = np.cumsum(rises)
    return key
