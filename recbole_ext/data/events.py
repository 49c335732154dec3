"""The rows of interaction files as arrays. RecBole's filters apply in RecBole's order, and rows keep theirs."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from recbole_ext.arrays import first_of_each_pair
from recbole_ext.data.atomic import AtomicFile, Reader, Rows, Vocabulary, exact_numbers, floats
from recbole_ext.data.columnar import IrregularError, regular_file
from recbole_ext.data.settings import LogSettings
from recbole_ext.errors import BadSetting, InputError, MissingColumn, NoData, some, suggestion
from recbole_ext.io import filters
from recbole_ext.progress import Progress

_POSITION, _CHUNK = "position", 2**20
# Epoch times of 1973 to 5138 are told apart by size: (least value, units per second).
_UNITS = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3), (0, 1))
FILTER_KEYS = ("rm_dup_inter", "val_interval", "user_inter_num_interval", "item_inter_num_interval")


@dataclass(frozen=True)
class Events:
    """Arrays have one entry per row, in file order."""

    user_tokens: list[str]
    item_tokens: list[str]
    users: np.ndarray
    items: np.ndarray
    order: np.ndarray  # int64 that sorts and ties exactly as the time or position column does.
    times: np.ndarray | None  # In the file's own unit, or None for positions. Whole times are the array `order`.
    wanted: np.ndarray  # False where `val_interval` refuses the row.
    parts: np.ndarray | None = None  # Where the user brings the split.
    columns: dict[str, np.ndarray] = field(default_factory=dict)

    def _arrays(self) -> dict[int, np.ndarray]:
        """Each once, by its identity."""
        return {id(x): x for x in (*vars(self).values(), *self.columns.values()) if isinstance(x, np.ndarray)}

    def select(self, rows: np.ndarray) -> "Events":
        selected = {key: value[rows] for key, value in self._arrays().items()}
        arrays = {name: selected[id(value)] for name, value in vars(self).items() if id(value) in selected}
        return replace(self, **arrays, columns={name: selected[id(value)] for name, value in self.columns.items()})

    def reorder(self, rows: np.ndarray) -> None:
        """In place, so that only one array is held twice at a time."""
        for array in self._arrays().values():
            array[:] = array[rows]

    def per_second(self) -> float:
        typical = 0 if self.times is None else abs(np.median(self.times[:: max(1, len(self.times) // 10_000)]))
        return next(per_second for least, per_second in _UNITS if typical >= least)

    def seconds(self) -> np.ndarray | None:
        if self.times is None or (self.times.dtype.kind == "f" and self.per_second() == 1):
            return self.times
        return self.times / self.per_second()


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


def _from_columns(file: AtomicFile, settings: LogSettings, readers: Mapping[str, Reader], order: str) -> Events:
    """The fast form of `read_events`. Filters and readers see each distinct cell once."""
    user, item, filtered = file.id_column("user"), file.id_column("item"), filtered_columns(file, settings)
    of_readers = {key: file.require(reader.column, reader.setting) for key, reader in readers.items()}
    with regular_file(file) as regular:
        coded, wholes, fractions = regular.read([*dict.fromkeys([user, item, *filtered, *of_readers.values()])], order)
    user_tokens, item_tokens = (coded[name][1].columns[name] for name in (user, item))
    if user == item or not all(map(str.strip, itertools.chain(user_tokens, item_tokens))):
        raise IrregularError
    wanted = np.ones(len(wholes), bool)
    for codes, cells in (coded[name] for name in filtered):
        wanted &= passes_value_filters(file, cells, settings)[codes]
    columns = {key: readers[key].read(coded[name][1], name)[coded[name][0]] for key, name in of_readers.items()}
    users, items = (coded.pop(name)[0] + 1 for name in (user, item))
    key, times = _order_and_times(wholes, fractions, order == settings["TIME_FIELD"].lower())
    return Events(["", *user_tokens], ["", *item_tokens], users, items, key, times, wanted, columns=columns)


def read_events(
    files: Sequence[AtomicFile],
    settings: LogSettings,
    progress: Progress,
    readers: Mapping[str, Reader],
    parts: Sequence[int] = (),
) -> Events:
    """`parts` gives each file's part, where the user brings the split. Such files need no column of order."""
    users, items, time = Vocabulary(), Vocabulary(), settings["TIME_FIELD"].lower()
    order = next((name for name in (time, _POSITION) if name in files[0].types), None if parts else time)
    if order and order in files[0].types and not parts:
        with suppress(IrregularError, InputError), progress.task(f"Reading {files[0].path.name}", None):
            return _from_columns(files[0], settings, readers, order)  # Otherwise the lines below give the message.
    blocks: dict[str, list[np.ndarray]] = defaultdict(list)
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

    arrays = {name: np.concatenate(blocks.pop(name)) for name in list(blocks)}
    wholes, fractions = arrays.pop("wholes"), arrays.pop("fractions")
    if not len(wholes):
        raise NoData(f"{files[0].path} has no interactions.")
    order_key, times = _order_and_times(wholes, fractions, order == time)
    columns = {name: arrays.pop(f"column {name}") for name in readers}
    return Events(users.tokens, items.tokens, order=order_key, times=times, columns=columns, **arrays)


def _order_and_times(
    wholes: np.ndarray, fractions: np.ndarray, are_times: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The fields `order` and `times` of `Events`. They take over the memory of the arguments."""
    if not fractions.any():
        return wholes, wholes if are_times else None
    parts = [slice(start, start + _CHUNK) for start in range(0, len(wholes), _CHUNK)]
    largest = max(-int(wholes.min()), int(wholes.max())) + 1
    for scale in (10**digits for digits in (3, 6, 9) if largest * 10**digits < 2**63):
        if all((np.round(fractions[part] * scale) / scale == fractions[part]).all() for part in parts):
            for part in parts:  # The key is the time in milliseconds, microseconds or nanoseconds.
                key = wholes[part] * scale + np.round(fractions[part] * scale).astype(np.int64)
                fractions[part], wholes[part] = fractions[part] + wholes[part], key
            return wholes, fractions if are_times else None
    ascending = np.lexsort((fractions, wholes))
    rises = (np.diff(wholes[ascending]) != 0) | (np.diff(fractions[ascending]) != 0)
    key = np.zeros_like(wholes)
    key[ascending[1:]] = np.cumsum(rises)
    return key, wholes + fractions if are_times else None


def _listed(file: AtomicFile, key: str, tokens: list[str], settings: LogSettings) -> np.ndarray:
    """Which tokens have a row in a side file that passes the value filters."""
    listed = set()
    for rows in file.rows([key, *filtered_columns(file, settings)]):
        listed.update(rows.select(passes_value_filters(file, rows, settings)).columns[key])
    return np.fromiter(map(listed.__contains__, tokens), bool, len(tokens))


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
        by_time = np.argsort(events.order, kind="stable")[:: 1 if settings["rm_dup_inter"] == "first" else -1]
        mask = np.empty(len(by_time), bool)
        mask[by_time] = first_of_each_pair(events.users[by_time], events.items[by_time])
        events = keep(mask, "rm_dup_inter")
    events = keep(events.wanted, "val_interval")
    for side in ("user", "item"):
        file = files.get(side)
        loaded = settings["load_col"] is None or side in settings["load_col"]
        if file and settings["filter_inter_by_user_or_item"] and (loaded or filtered_columns(file, settings)):
            ids, tokens = (events.users, events.user_tokens) if side == "user" else (events.items, events.item_tokens)
            listed = _listed(file, file.id_column(side), tokens, settings)
            events = keep(listed[ids], f"filter_inter_by_user_or_item with {file.path.name}")
    mask = filters.k_core(
        events.users, events.items, settings["user_inter_num_interval"], settings["item_inter_num_interval"]
    )
    return keep(mask, "user_inter_num_interval and item_inter_num_interval")
