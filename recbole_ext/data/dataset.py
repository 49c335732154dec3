"""Ordered, split events, stored once and flat."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from recbole_ext import mapped
from recbole_ext.arrays import first_of_each_pair, ranges, stable_order
from recbole_ext.io.ids import MappedIds

if TYPE_CHECKING:
    from recbole_ext.data.features import ItemTable
    from recbole_ext.ops.seen import Repeats

_STORED_USERS = "owners"  # The name of `sequence_users` in a run's file.
_USER_IDS, _USER_ORDER = "user_ids", "user_order"  # The arrays of `MappedIds` there.
Columns = dict[str, np.ndarray]
Value = TypeVar("Value")
TABLES = ("columns", "item_columns", "user_columns")  # Their arrays have a row for each event, item and user.
MANY_REPEATS = 0.05  # From this share of repeats on, lists should keep seen items.
ITEM_TABLE = "items.json"
STORED_APART = {"item_table": ITEM_TABLE}  # See `tasks.Task`.
UNSCORED = ("choices", "plan", "titles", "item_table", "merged_fingerprint", "text_report")
SECONDS, DOMAINS, BASKETS = ":seconds", ":domains", ":baskets"  # The keys of recx's own columns start with a colon.


class Split(IntEnum):
    """What an event is for. Any event can be in the history of a later one."""

    CONTEXT = -1  # Only history: never a target, and not counted as training data.
    TRAIN = 0
    VALID = 1
    TEST = 2


def stored_fields(values: dict[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, object]]:
    """The arrays, and the other values."""
    values = {name: value for name, value in values.items() if value is not None}
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.ascontiguousarray(value) for name, value in values.items() if isinstance(value, np.ndarray)}
    return arrays, {name: value for name, value in values.items() if name not in arrays}


def rows_of(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


class _Column:
    """One of recx's own columns as an attribute of a `Dataset`. It is None where the data does not have it."""

    def __init__(self, table: str = "columns") -> None:
        self.table = table

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = f":{name}"

    def __get__(self, data: "Dataset", owner: type) -> np.ndarray | None:
        return getattr(data, self.table).get(self.key)


def _derived(*sources: str) -> Callable[[Callable[["Dataset"], Value]], cached_property[Value]]:
    """A property that is computed once for all copies of a `Dataset` that share the arrays with these names."""

    def decorate(method: Callable[["Dataset"], Value]) -> cached_property[Value]:
        @wraps(method)
        def shared(data: "Dataset") -> Value:
            return mapped.remembered(method, [getattr(data, name) for name in sources], lambda: method(data))

        return cached_property(shared)

    return decorate


def _as_json(tokens: Sequence[str]) -> Iterator[str]:
    """What `json.dumps` makes of their list, in pieces."""
    yield "["
    for start in range(0, len(tokens), 2**16):
        yield (", " if start else "") + json.dumps(list(tokens[start : start + 2**16]))[1:-1]
    yield "]"


@dataclass(frozen=True, eq=False)
class Dataset:
    """S sequences of events, end to end. An event is named by its index, and id 0 is padding.

    A user has one sequence, except in pre-split files whose histories do not continue each other. A sequence is made
    of baskets, and an event's history is the baskets before its own. Without `baskets`, each event is one.

    The arrays of a large log are mapped from files, so whatever reads all events goes through `mapped` or `shards`.
    """

    user_tokens: Sequence[str]  # A list, or `MappedIds`.
    item_tokens: list[str]
    titles: list[str]  # By item; '' where there is none.
    sequence_users: np.ndarray  # (S) each sequence's user, ascending.
    offsets: np.ndarray  # (S+1) where each sequence starts.
    items: np.ndarray  # (events)
    parts: np.ndarray  # (events) values of Split.
    split: str = "leave-one-out"
    # Everything else that is known of an event, an item or a user: recx's own columns, and those that a model names.
    columns: Columns = field(default_factory=dict)
    item_columns: Columns = field(default_factory=dict)
    user_columns: Columns = field(default_factory=dict)
    column_tokens: dict[str, list[str]] = field(default_factory=dict)  # What the codes of a named column stand for.
    per_second: float | None = None  # How many units of the file's times make a second, if they are not seconds.
    domain_tokens: list[str] = field(default_factory=list)
    feature_names: dict[str, list[str]] = field(default_factory=dict)
    text_whitening: np.ndarray | None = None  # What made the rows of `text` from an encoder's vectors.
    text_report: dict[str, Any] = field(default_factory=dict)
    merged_fingerprint: str | None = None  # For a single domain: that of the data which it was taken from.
    choices: dict[str, Any] = field(default_factory=dict)  # For each setting that was `auto`: its value, and why.
    plan: dict[str, Any] | None = None  # How the log was converted: see `convert.plan`.
    item_table: "ItemTable | None" = None  # A run stores it apart, and reads it only for the rules of a list.

    seconds = _Column()  # float64
    baskets = _Column()  # A sequence's consecutive events with one number here are a basket.
    tied = _Column()  # Whether the user's previous event has exactly the same time.
    domains = _Column()  # Indices into domain_tokens.
    shown_domains = _Column()  # What models see instead, under a control.
    origins = _Column()  # For a single domain: the event's index in the merged data.
    periods = _Column()  # Where only some types of event are targets: the part that each event falls in.
    skipped = _Column()  # Held-out events that are not scored. A refit still trains on them.
    leaked = _Column()  # Of those, the ones that a warm start's weights were trained on.
    clicks = _Column()  # 0 or 1, for click models.
    text = _Column("item_columns")  # (items, W) unit rows, or zeros where an item has no text.
    allowed = _Column("item_columns")  # While a run is scored under rules: whether the item may be listed.
    item_features = _Column("item_columns")  # (items, features) codes for click models; 0 is padding or a blank.
    user_features = _Column("user_columns")

    def with_columns(self, **arrays: np.ndarray | None) -> Self:
        """With some of recx's own columns set, or removed by None."""
        tables: dict[str, Any] = {table: dict(getattr(self, table)) for table in TABLES}
        for name, array in arrays.items():
            column = vars(Dataset)[name]
            tables[column.table].pop(column.key, None)
            tables[column.table] |= {} if array is None else {column.key: array}
        return replace(self, **tables)

    def with_choice(self, key: str, value: Any, reason: str) -> Self:
        """Records what the setting `key` is in place of `auto`. The reason is a sentence for the user."""
        return replace(self, choices=self.choices | {key: {"value": value, "reason": reason}})

    def named(self, table: str) -> Columns:
        """The columns of one of the TABLES that a model has asked for by name."""
        return {name: values for name, values in getattr(self, table).items() if not name.startswith(":")}

    @cached_property
    def model_columns(self) -> Columns:
        """The event columns that go into a batch."""
        own = {SECONDS: self.seconds, DOMAINS: self.domains if self.shown_domains is None else self.shown_domains}
        return {key: values for key, values in own.items() if values is not None} | self.named("columns")

    @property
    def n_users(self) -> int:
        """With padding, as RecBole counts."""
        return len(self.user_tokens)

    @property
    def n_items(self) -> int:
        """With padding, as RecBole counts."""
        return len(self.item_tokens)

    @cached_property
    def domain_items(self) -> np.ndarray:
        """(domains, items) whether the item has an event in the domain."""
        member = np.zeros((len(self.domain_tokens), self.n_items), bool)
        for domains, items in mapped.blocks(self.domains, self.items):
            member[domains, items] = True
        member[:, 0] = False
        return member

    def _of_rows(self, sequences: Any, offsets: np.ndarray, events: Any) -> "Dataset":
        own: Any = {"items": self.items[events], "parts": self.parts[events], "columns": rows_of(self.columns, events)}
        return replace(self, sequence_users=self.sequence_users[sequences], offsets=offsets, **own)

    def of_sequences(self, sequences: np.ndarray) -> "Dataset":
        """With these sequences alone, in memory."""
        lengths = self.offsets[sequences + 1] - self.offsets[sequences]
        return self._of_rows(sequences, np.append(0, np.cumsum(lengths)), ranges(self.offsets[sequences], lengths))

    def sample(self) -> "Dataset":
        """Itself or, if it is large, evenly spaced sequences that fit in memory."""
        step = math.ceil(len(self.items) / mapped.LARGE)
        return self.of_sequences(np.arange(0, len(self.sequence_users), step)) if self.is_large else self

    @property
    def is_large(self) -> bool:
        return mapped.is_large(len(self.items)) and len(self.sequence_users) > 1

    def shards(self) -> Iterator["Dataset"]:
        """Consecutive sequences, as many as fit in memory. A log that is not large is its own only shard."""
        if not self.is_large:
            return iter([self])
        return (self._of_rows(own, at - at[0], slice(at[0], at[-1])) for own, at in mapped.shards(self.offsets))

    def by_shard(self, function: Callable[["Dataset"], np.ndarray]) -> np.ndarray:
        """`function(self)`, for one that looks at each sequence alone."""
        return mapped.joined(map(function, self.shards()))

    @_derived("offsets", "baskets")
    def basket_bounds(self) -> np.ndarray:
        """(baskets + 1) where each basket starts."""
        starts = mapped.full(len(self.items) + 1, True, bool)
        if self.baskets is not None:
            np.not_equal(self.baskets[1:], self.baskets[:-1], out=starts[1:-1])
            starts[self.offsets] = True
        return mapped.where(np.asarray, starts)

    @_derived("offsets", "baskets")
    def _basket_numbers(self) -> np.ndarray:
        """(events + 1)"""
        starts = mapped.full(len(self.items) + 1, False, bool)
        starts[self.basket_bounds[1:]] = True
        return mapped.running_sums(starts)

    def basket_of(self, events: np.ndarray) -> np.ndarray:
        """Baskets are numbered through all sequences."""
        return events if self.baskets is None else self._basket_numbers[events]

    def basket_start(self, baskets: np.ndarray) -> np.ndarray:
        return baskets if self.baskets is None else self.basket_bounds[baskets]

    def history_end(self, events: np.ndarray) -> np.ndarray:
        """The first event of each event's basket."""
        return self.basket_start(self.basket_of(events))

    @_derived("offsets", "baskets")
    def _has_history(self) -> np.ndarray:
        """(events)"""
        mask = mapped.full(len(self.items), True, bool)
        for (firsts,) in mapped.blocks(self.offsets[:-1]):
            mask[ranges(firsts, self.basket_start(self.basket_of(firsts) + 1) - firsts)] = False
        return mask

    def in_part(self, part: Split) -> np.ndarray:
        """A mask of its events."""
        return mapped.each(lambda parts: parts == int(part), self.parts)

    def time_span(self, first: Split, last: Split) -> tuple[float, float]:
        """The earliest and the latest time of the events in these parts and in those between them."""
        start, end = np.inf, -np.inf
        for parts, seconds in mapped.blocks(self.parts, self.seconds):
            own = seconds[(parts >= int(first)) & (parts <= int(last))]
            start, end = own.min(initial=start), own.max(initial=end)
        return start, end

    def targets(self, part: Split) -> np.ndarray:
        """The events of a part that have a history. Those of one basket are one case."""

        def wanted(parts: np.ndarray, has_history: np.ndarray, skipped: np.ndarray | None) -> np.ndarray:
            return (parts == int(part)) & (has_history if skipped is None else has_history & ~skipped)

        return mapped.where(wanted, self.parts, self._has_history, self.skipped if part > Split.TRAIN else None)

    def count_cases(self, targets: np.ndarray) -> int:
        """`targets` ascend."""
        return mapped.count_runs(self.basket_of, targets)

    def sequence_of(self, events: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, events, side="right") - 1

    def event_users(self) -> np.ndarray:
        """(events) each event's user."""
        return self.by_shard(lambda shard: np.repeat(shard.sequence_users, np.diff(shard.offsets)))

    def last_times(self) -> np.ndarray:
        """(users) the time of each user's last event, or -inf if there is none."""
        ends = np.full(self.n_users, -np.inf)
        if self.seconds is not None:
            np.maximum.at(ends, self.event_users(), self.seconds)
        return ends

    def first_of(self, events: np.ndarray) -> np.ndarray:
        """The first event of each event's sequence."""
        return self.offsets[self.sequence_of(events)]

    def events_of(self, user: int) -> range:
        """A user's whole history: their last sequence."""
        sequence = np.searchsorted(self.sequence_users, self.sequence_users.dtype.type(user), side="right") - 1
        return range(self.offsets[sequence], self.offsets[sequence + 1])

    def items_seen_by(self, user: int) -> np.ndarray:
        """The items of all the user's sequences."""
        first, end = np.searchsorted(self.sequence_users, np.array([user, user + 1], self.sequence_users.dtype))
        return self.items[self.offsets[first] : self.offsets[end]]

    @cached_property
    def train_counts(self) -> np.ndarray:
        """(items) how often each item occurs in the training events."""
        return mapped.tally(self.items, self.n_items, self.in_part(Split.TRAIN))

    def _is_first_sighting(self) -> np.ndarray:
        sequences = np.repeat(np.arange(len(self.sequence_users), dtype=np.int32), np.diff(self.offsets))
        return first_of_each_pair(sequences, self.items)

    @_derived("offsets", "items")
    def first_sightings(self) -> np.ndarray:
        """Each sequence's first event of each item."""
        return mapped.where(np.asarray, self.by_shard(Dataset._is_first_sighting))

    def _is_repeated(self) -> np.ndarray:
        firsts = self._is_first_sighting()
        if self.baskets is None:
            return ~firsts
        order = stable_order([self.items])  # The lines of one item in one basket are then neighbours.
        leaders = np.where(first_of_each_pair(self._basket_numbers[:-1], self.items)[order], np.arange(len(order)), 0)
        repeated = np.empty(len(order), bool)
        repeated[order] = ~firsts[order[np.maximum.accumulate(leaders)]]
        return repeated

    @_derived("offsets", "items", "baskets")
    def repeated(self) -> np.ndarray:
        """(events) whether the item is in the event's history."""
        return self.by_shard(Dataset._is_repeated)

    @cached_property
    def seen_index(self) -> "Repeats":
        """Finds the items of any event's earlier history."""
        from recbole_ext.ops.seen import Repeats  # Imports PyTorch and Numba.

        return Repeats(self.items, self.offsets)

    def in_training(self) -> np.ndarray:
        """A mask of the training events. It has those of every type, also where only some types are targets."""
        return mapped.each(
            lambda parts: parts == Split.TRAIN.value, self.parts if self.periods is None else self.periods
        )

    def cold(self, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two masks of these events: those whose item has no training event, and those whose user has none."""
        items, users, training = np.ones(self.n_items, bool), np.ones(self.n_users, bool), self.in_training()
        for own, mask in mapped.blocks(self.items, training):
            items[own[mask]] = False
        for sequences, at in mapped.shards(self.offsets):
            users[np.repeat(self.sequence_users[sequences], np.diff(at))[training[at[0] : at[-1]]]] = False
        return mapped.each(lambda own: items[self.items[own]], events), mapped.take(users, self.users_of(events))

    def users_of(self, events: np.ndarray) -> np.ndarray:
        return mapped.each(lambda own: self.sequence_users[self.sequence_of(own)], events)

    def repeat_share(self, up_to: Split = Split.TEST) -> float:
        """Of the events that have a history, in the parts up to this one: the share whose item is in it."""
        counted = mapped.each(lambda parts, has_history: (parts <= up_to) & has_history, self.parts, self._has_history)
        return round(
            mapped.count(np.logical_and, self.repeated, counted) / max(1, mapped.count(np.asarray, counted)), 4
        )

    def select(self, keep: np.ndarray) -> "Dataset":
        """With only the events in the mask `keep`, which must leave every sequence at least one."""
        offsets, columns = np.concatenate([[0], np.cumsum(keep)])[self.offsets], rows_of(self.columns, keep)
        return replace(self, offsets=offsets, items=self.items[keep], parts=self.parts[keep], columns=columns)

    def all_for_training(self, up_to: Split = Split.TEST) -> "Dataset":
        """With the held-out parts, up to this one, turned into training events."""

        def joined(parts: np.ndarray) -> np.ndarray:
            return np.where((parts > Split.TRAIN) & (parts <= up_to), Split.TRAIN, parts).astype(np.int8)

        periods = None if self.periods is None else mapped.each(joined, self.periods)
        return replace(self, parts=mapped.each(joined, self.parts)).with_columns(periods=periods)

    def stored(self) -> tuple[dict[str, np.ndarray], dict[str, object]]:
        """recx's own columns are stored by their names, and named ones as `table/name`."""
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        values = {_STORED_USERS if name == "sequence_users" else name: x for name, x in values.items()}
        if isinstance(users := self.user_tokens, MappedIds):
            texts = users.texts.view(np.uint8).reshape(len(users), -1)
            values |= {"user_tokens": None, _USER_IDS: texts, _USER_ORDER: users.order}
        for table in TABLES:
            values |= {key[1:] if key[0] == ":" else f"{table}/{key}": x for key, x in values.pop(table).items()}
        return stored_fields(values | {"column_tokens": self.column_tokens or None, "choices": self.choices or None})

    @classmethod
    def from_stored(cls, arrays: dict[str, Any], texts: dict[str, Any]) -> Self:
        tables: dict[str, Any] = {table: {} for table in TABLES}
        if _USER_IDS in (arrays := dict(arrays)):
            ids = arrays.pop(_USER_IDS)
            tables["user_tokens"] = MappedIds(ids.view(f"S{ids.shape[1]}")[:, 0], arrays.pop(_USER_ORDER))
        for key, array in arrays.items():
            if "/" in key:
                table, _, name = key.partition("/")
                tables[table][name] = array
            elif isinstance(column := vars(cls).get(key), _Column):
                tables[column.table][column.key] = array
            else:
                tables["sequence_users" if key == _STORED_USERS else key] = array
        return cls(**tables, **texts)

    def fingerprint(self) -> str:
        """Changes with the ids, the order, the baskets, the split, the domains or the clicks."""
        digest, bounds = hashlib.sha256(), None if self.baskets is None else self.basket_bounds
        for text in itertools.chain(["["], _as_json(self.user_tokens), [", "], _as_json(self.item_tokens), ["]"]):
            digest.update(text.encode())
        optional = (array for array in (self.domains, self.clicks, self.skipped, bounds) if array is not None)
        for array in (self.sequence_users, self.offsets, self.items, self.parts, *optional):
            for (block,) in mapped.blocks(array):
                digest.update(block.astype("<i8").data)
        return digest.hexdigest()

    def _users_among(self, events: np.ndarray) -> int:
        return int(np.count_nonzero(mapped.tally(self.users_of(events), self.n_users)))

    def counts(self) -> dict[str, int]:
        train, valid, test = (self.targets(part) for part in (Split.TRAIN, Split.VALID, Split.TEST))
        users, (cold_items, cold_users) = self.n_users - 1, self.cold(test)
        return {
            "users": users,
            "items": self.n_items - 1,
            "interactions": int(np.count_nonzero(self.items)),
            "train_targets": len(train),
            "valid_cases": self.count_cases(valid),
            "test_cases": self.count_cases(test),
            **({} if self.baskets is None else {"baskets": len(self.basket_bounds) - 1, "test_targets": len(test)}),
            "users_without_valid_case": users - self._users_among(valid),
            "users_without_test_case": users - self._users_among(test),
            "cold_test_cases": int(cold_items.sum()),  # In data with baskets, these are targets.
            "cold_user_test_cases": self.count_cases(mapped.compress(test, cold_users)),
        }

    def notes(self) -> list[str]:
        """The counts, in words."""
        if not len(self.items):  # The server of real sites has only their vocabulary.
            return []
        counts = self.counts()
        texts = [
            "{users:,} users, {items:,} items, {interactions:,} interactions"
            + (" in {baskets:,} baskets" if "baskets" in counts else "")
            + ": {train_targets:,} training targets, {valid_cases:,} validation cases, {test_cases:,} test cases."
        ]
        if counts["users_without_valid_case"] or counts["users_without_test_case"]:
            texts.append(
                "{users_without_valid_case:,} users have no validation case, and {users_without_test_case:,} "
                "no test case."
            )
        return [text.format(**counts) for text in texts]
