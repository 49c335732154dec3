"""The rows of interaction files as arrays. RecBole's filters apply in RecBole's order, and rows keep theirs."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from recbole_ext import mapped
from recbole_ext.arrays import first_of_each_pair
from recbole_ext.data.atomic import AtomicFile, Reader, Rows, Vocabulary, exact_numbers, floats
from recbole_ext.data.columnar import Coded, IrregularError, regular_file
from recbole_ext.data.settings import LogSettings
from recbole_ext.errors import BadSetting, InputError, MissingColumn, NoData, some, suggestion
from recbole_ext.io import filters
from recbole_ext.io.ids import MappedIds
from recbole_ext.progress import Progress

_POSITION = "position"
GIVEN = ":basket_ids"  # Among the columns of `Events`: the codes of the basket column, with 0 for a blank.
# Epoch times of 1973 to 5138 are told apart by size: (least value, units per second).
_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3), (0, 1))
FILTER_KEYS = ("rm_dup_inter", "val_interval", "user_inter_num_interval", "item_inter_num_interval")


@dataclass(frozen=True)
class Events:
    """Arrays have one entry per row, in file order."""

    user_tokens: Sequence[str]
    item_tokens: list[str]
    users: np.ndarray
    items: np.ndarray
    order: np.ndarray  # int64 that sorts and ties exactly as the time or position column does.
    times: np.ndarray | None  # In the file's own unit, or None for positions. Whole times are the array `order`.
    wanted: np.ndarray  # False where `val_interval` refuses the row.
    parts: np.ndarray | None = None  # Where the user brings the split.
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    basket_tokens: Sequence[str] = ("",)  # What the codes in the column GIVEN stand for.

    def _arrays(self) -> list[np.ndarray]:
        """Each once, by its identity."""
        named = (*vars(self).values(), *self.columns.values())
        return list({id(x): x for x in named if isinstance(x, np.ndarray)}.values())

    def _with_arrays(self, arrays: Iterable[np.ndarray]) -> "Events":
        new = dict(zip(map(id, self._arrays()), arrays, strict=True))
        named: dict[str, Any] = {name: new[id(value)] for name, value in vars(self).items() if id(value) in new}
        return replace(self, **named, columns={name: new[id(value)] for name, value in self.columns.items()})

    def select(self, mask: np.ndarray) -> "Events":
        return self._with_arrays(mapped.compress(x, mask) for x in self._arrays())

    def reordered(self, rows: np.ndarray) -> "Events":
        return self._with_arrays(x[rows] for x in self._arrays())

    def user_by_user(self, arrange: Callable[["Events"], "Events"]) -> "Events":
        """What `arrange` makes of them. It gets all rows of some users at a time, by the users' codes."""
        parts = map(arrange, map(self._with_arrays, mapped.groups(self.users, self._arrays())))
        first = next(parts)
        return first._with_arrays(mapped.joined_columns(part._arrays() for part in itertools.chain([first], parts)))

    def per_second(self) -> float:
        typical = 0 if self.times is None else abs(np.median(self.times[:: max(1, len(self.times) // 10_000)]))
        return next(per_second for least, per_second in _UNITS if typical >= least)

    def seconds(self) -> np.ndarray | None:
        if self.times is None or ((unit := self.per_second()) == 1 and self.times.dtype.kind == "f"):
            return self.times
        return mapped.each(lambda times: times / unit, self.times)


def passes_value_filters(file: AtomicFile, rows: Rows, settings: LogSettings) -> np.ndarray:
    """Which rows `val_interval` keeps, judged by the columns that they have."""
    keep = np.ones(len(rows.lines), bool)
    for name, allowed in (settings["val_interval"] or {}).items():
        if (column := name.lower()) not in rows.columns:
            continue
        if file.types[column] == "float":
            try:
                keep &= filters.in_intervals(allowed, floats(rows, column))
            except ValueError as error:
                raise BadSetting(f"val_interval.{name} {error}.") from None
        else:
            tokens = set(allowed) if isinstance(allowed, list) else {allowed}
            keep &= np.fromiter(map(tokens.__contains__, rows.columns[column]), bool, len(keep))
    return keep


def filtered_columns(file: AtomicFile, settings: LogSettings) -> list[str]:
    return [name.lower() for name in settings["val_interval"] or () if name.lower() in file.types]


def _by_cell(file: AtomicFile, name: str, column: Coded, read: Callable[[Rows], np.ndarray]) -> np.ndarray:
    """Each row's value, from a function that sees each distinct cell once."""

    def of_cells(texts: np.ndarray) -> np.ndarray:
        return read(Rows(file.path, np.zeros(len(texts), np.int64), {name: list(MappedIds(texts))}))

    values = mapped.each(of_cells, column.cells.texts[not column.has_blank :])
    return mapped.each(lambda codes: values[codes - (not column.has_blank)], column.codes)


def _from_columns(
    file: AtomicFile,
    settings: LogSettings,
    readers: Mapping[str, Reader],
    order: str,
    basket: str | None,
    progress: Progress,
) -> Events:
    """The fast form of `read_events`."""
    user, item, filtered = file.id_column("user"), file.id_column("item"), filtered_columns(file, settings)
    of_readers = {key: file.require(reader.column, reader.setting) for key, reader in readers.items()}
    names = dict.fromkeys([user, item, *filtered, *of_readers.values(), *([basket] if basket else [])])
    with regular_file(file, progress) as regular:
        coded, wholes, fractions = regular.read([*names], order)
    ids = coded[user], coded[item]
    if user == item or any(one.has_blank or not all(map(str.strip, one.cells[1:])) for one in ids):
        raise IrregularError
    wanted = mapped.full(len(wholes), True, bool)
    for name in filtered:
        wanted &= _by_cell(file, name, coded[name], lambda rows: passes_value_filters(file, rows, settings))
    columns = {
        key: _by_cell(file, name, coded[name], lambda rows: readers[key].read(rows, name))  # noqa: B023
        for key, name in of_readers.items()
    }
    held: Any = (lambda cells: cells) if mapped.is_large(len(wholes)) else list
    key, times = _order_and_times(wholes, fractions, order == settings["TIME_FIELD"].lower())
    events = Events(
        held(ids[0].cells), list(ids[1].cells), ids[0].codes, ids[1].codes, key, times, wanted, None, columns
    )
    if not basket:
        return events
    return replace(events, columns=columns | {GIVEN: coded[basket].codes}, basket_tokens=held(coded[basket].cells))


def read_events(
    files: Sequence[AtomicFile],
    settings: LogSettings,
    progress: Progress,
    readers: Mapping[str, Reader],
    basket: str | None,
    parts: Sequence[int] = (),
) -> Events:
    """`parts` gives each file's part, where the user brings the split. Such files need no column of order."""
    users, items, baskets, time = Vocabulary(), Vocabulary(), Vocabulary(), settings["TIME_FIELD"].lower()
    order = next((name for name in (time, _POSITION) if name in files[0].types), None if parts else time)
    if order and order in files[0].types and not parts:
        with suppress(IrregularError, InputError), progress.task(f"Reading {files[0].path.name}", None):
            return _from_columns(files[0], settings, readers, order, basket, progress)  # Or the lines below say why.
    readers = {**readers, **({GIVEN: Reader(basket, "BASKET_FIELD", baskets.read)} if basket else {})}
    blocks: dict[str, mapped.Growing] = defaultdict(mapped.Growing)
    for index, file in enumerate(files):
        user, item = file.id_column("user"), file.id_column("item")
        names = [user, item, *filtered_columns(file, settings)]
        names += [file.require(order, "TIME_FIELD")] if order else []
        names += [file.require(reader.column, reader.setting) for reader in readers.values()]
        blank: list[int] = []
        for rows in file.rows(names, progress):
            if "" in rows.columns[user] or "" in rows.columns[item]:
                named = np.array([bool(u and i) for u, i in zip(rows.columns[user], rows.columns[item], strict=True)])
                blank += rows.lines[~named].tolist()
                rows = rows.select(named)
            wholes, fractions = exact_numbers(rows, order) if order else (rows.lines, np.zeros(len(rows.lines)))
            blocks["users"].append(users.encode(rows.columns[user]))
            blocks["items"].append(items.encode(rows.columns[item]))
            blocks["wholes"].append(wholes)
            blocks["fractions"].append(fractions)
            blocks["wanted"].append(passes_value_filters(file, rows, settings))
            for name, reader in readers.items():
                blocks[f"column {name}"].append(reader.read(rows, reader.column.lower()))
            if parts:
                blocks["parts"].append(np.full(len(wholes), parts[index], np.int8))
        if blank:
            progress.warn(f"{file.path}: dropped {len(blank):,} rows with no user or no item: lines {some(blank)}.")

    arrays: dict[str, Any] = {name: blocks.pop(name).array() for name in list(blocks)}
    wholes, fractions = arrays.pop("wholes"), arrays.pop("fractions")
    if not len(wholes):
        raise NoData(f"{files[0].path} has no interactions.")
    order_key, times = _order_and_times(wholes, fractions, order == time)
    columns = {name: arrays.pop(f"column {name}") for name in readers}
    arrays |= {"order": order_key, "times": times, "columns": columns, "basket_tokens": baskets.tokens}
    return Events(users.tokens, items.tokens, **arrays)


def _order_and_times(
    wholes: np.ndarray, fractions: np.ndarray | None, are_times: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The fields `order` and `times` of `Events`. They take over the memory of the arguments."""
    if fractions is None or not fractions.any():
        return wholes, wholes if are_times else None
    parts = list(mapped.spans(len(wholes)))
    largest = max(-int(wholes.min()), int(wholes.max())) + 1
    for scale in (10**digits for digits in (3, 6, 9) if largest * 10**digits < 2**63):
        if all((np.round(fractions[part] * scale) / scale == fractions[part]).all() for part in parts):
            for part in parts:  # The key is the time in milliseconds, microseconds or nanoseconds.
                key = wholes[part] * scale + np.round(fractions[part] * scale).astype(np.int64)
                fractions[part], wholes[part] = fractions[part] + wholes[part], key
            return wholes, fractions if are_times else None
    key, before = mapped.full(len(wholes), 0, np.int64), 0
    for own, rest, rows in mapped.groups(wholes, [wholes, fractions, mapped.arange(len(wholes))]):
        ascending = np.lexsort((rest, own))
        ranks = np.cumsum(np.append(False, (np.diff(own[ascending]) != 0) | (np.diff(rest[ascending]) != 0)))
        key[rows[ascending]], before = before + ranks, before + ranks[-1] + 1
    return key, mapped.each(np.add, wholes, fractions) if are_times else None


def _listed(file: AtomicFile, key: str, tokens: Sequence[str], settings: LogSettings) -> np.ndarray:
    """Which tokens have a row in a side file that passes the value filters."""
    listed = set()
    for rows in file.rows([key, *filtered_columns(file, settings)]):
        listed.update(rows.select(passes_value_filters(file, rows, settings)).columns[key])
    return np.fromiter(map(listed.__contains__, tokens), bool, len(tokens))


def _without_duplicates(events: Events, keep_first: bool) -> np.ndarray:
    """A mask of each user's first or last event of each item."""
    mask = mapped.full(len(events.users), False, bool)
    arrays = events.users, events.items, events.order, mapped.arange(len(mask))
    for users, items, order, rows in mapped.groups(events.users, arrays):
        by_time = np.argsort(order, kind="stable")[:: 1 if keep_first else -1]
        mask[rows[by_time]] = first_of_each_pair(users[by_time], items[by_time])
    return mask


def apply_filters(events: Events, files: Mapping[str, AtomicFile], settings: LogSettings, progress: Progress) -> Events:
    """`files` has `inter`, and `user` and `item` where they exist."""
    columns = {column for file in files.values() for column in file.types}
    for name in settings["val_interval"] or ():
        if name.lower() not in columns:
            raise MissingColumn(
                f"val_interval names {name}, which is in no file.{suggestion(name, columns)}", column=name
            )

    def keep(mask: np.ndarray, reason: str) -> Events:
        if not mask.any():
            raise NoData(f"No interactions are left after {reason}.")
        if mask.all():
            return events
        progress.note(f"{reason} dropped {len(mask) - mask.sum():,} of {len(mask):,} interactions.")
        return events.select(mask)

    if settings["rm_dup_inter"]:
        events = keep(_without_duplicates(events, settings["rm_dup_inter"] == "first"), "rm_dup_inter")
    events = keep(events.wanted, "val_interval")
    for side in ("user", "item"):
        file = files.get(side)
        loaded = settings["load_col"] is None or side in settings["load_col"]
        if file and settings["filter_inter_by_user_or_item"] and (loaded or filtered_columns(file, settings)):
            ids, tokens = (events.users, events.user_tokens) if side == "user" else (events.items, events.item_tokens)
            listed = _listed(file, file.id_column(side), tokens, settings)
            events = keep(mapped.take(listed, ids), f"filter_inter_by_user_or_item with {file.path.name}")
    mask = filters.k_core(
        events.users, events.items, settings["user_inter_num_interval"], settings["item_inter_num_interval"]
    )
    return keep(mask, "user_inter_num_interval and item_inter_num_interval")
