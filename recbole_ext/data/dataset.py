"""Ordered, split events, stored once and flat."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from recbole_ext.arrays import first_of_each_pair, ranges, stable_order

if TYPE_CHECKING:
    from recbole_ext.data.features import ItemTable
    from recbole_ext.ops.seen import Repeats

_STORED_USERS = "owners"  # The name of `sequence_users` in a run's file.
Columns = dict[str, np.ndarray]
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


@dataclass(frozen=True, eq=False)
class Dataset:
    """S sequences of events, end to end. An event is named by its index, and id 0 is padding.

    A user has one sequence, except in pre-split files whose histories do not continue each other. A sequence is made
    of baskets, and an event's history is the baskets before its own. Without `baskets`, each event is one.
    """

    user_tokens: list[str]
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
        member[self.domains, self.items] = True
        member[:, 0] = False
        return member

    @cached_property
    def basket_bounds(self) -> np.ndarray:
        """(baskets + 1) where each basket starts."""
        starts = np.ones(len(self.items) + 1, bool)
        if self.baskets is not None:
            starts[1:-1] = self.baskets[1:] != self.baskets[:-1]
            starts[self.offsets] = True
        return np.flatnonzero(starts)

    @cached_property
    def _basket_numbers(self) -> np.ndarray:
        """(events + 1)"""
        return np.repeat(np.arange(len(self.basket_bounds)), np.append(np.diff(self.basket_bounds), 1))

    def basket_of(self, events: np.ndarray) -> np.ndarray:
        """Baskets are numbered through all sequences."""
        return events if self.baskets is None else self._basket_numbers[events]

    def basket_start(self, baskets: np.ndarray) -> np.ndarray:
        return baskets if self.baskets is None else self.basket_bounds[baskets]

    def history_end(self, events: np.ndarray) -> np.ndarray:
        """The first event of each event's basket."""
        return self.basket_start(self.basket_of(events))

    def _without_history(self) -> np.ndarray:
        firsts = self.offsets[:-1]
        return ranges(firsts, self.basket_start(self.basket_of(firsts) + 1) - firsts)

    def targets(self, part: Split) -> np.ndarray:
        """The events of a part that have a history. Those of one basket are one case."""
        mask = self.parts == part
        mask[self._without_history()] = False
        if part > Split.TRAIN and self.skipped is not None:
            mask &= ~self.skipped
        return np.flatnonzero(mask)

    def count_cases(self, targets: np.ndarray) -> int:
        """`targets` ascend."""
        return int(np.count_nonzero(np.diff(self.basket_of(targets), prepend=-1)))

    def sequence_of(self, events: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, events, side="right") - 1

    def event_users(self) -> np.ndarray:
        """(events) each event's user."""
        return np.repeat(self.sequence_users, np.diff(self.offsets))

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
        return np.bincount(self.items[self.parts == Split.TRAIN], minlength=self.n_items)

    @cached_property
    def first_sightings(self) -> np.ndarray:
        """(events) whether it is its sequence's first event of that item."""
        sequences = np.repeat(np.arange(len(self.sequence_users), dtype=np.int32), np.diff(self.offsets))
        return first_of_each_pair(sequences, self.items)

    @cached_property
    def repeated(self) -> np.ndarray:
        """(events) whether the item is in the event's history."""
        if self.baskets is None:
            return ~self.first_sightings
        baskets = self._basket_numbers[:-1]
        order = stable_order([self.items])  # The lines of one item in one basket are then neighbours.
        leaders = np.where(first_of_each_pair(baskets, self.items)[order], np.arange(len(order)), 0)
        repeated = np.empty(len(order), bool)
        repeated[order] = ~self.first_sightings[order[np.maximum.accumulate(leaders)]]
        return repeated

    @cached_property
    def seen_index(self) -> "Repeats":
        """Finds the items of any event's earlier history."""
        from recbole_ext.ops.seen import Repeats  # Imports PyTorch and Numba.

        return Repeats(self.items, self.offsets)

    def in_training(self) -> np.ndarray:
        """A mask of the training events. It has those of every type, also where only some types are targets."""
        return (self.parts if self.periods is None else self.periods) == Split.TRAIN

    def cold(self, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Two masks of these events: those whose item has no training event, and those whose user has none."""
        items, users, training = np.ones(self.n_items, bool), np.ones(self.n_users, bool), self.in_training()
        items[self.items[training]] = users[self.event_users()[training]] = False
        return items[self.items[events]], users[self.sequence_users[self.sequence_of(events)]]

    def repeat_share(self, up_to: Split = Split.TEST) -> float:
        """Of the events that have a history, in the parts up to this one: the share whose item is in it."""
        counted = self.parts <= up_to
        counted[self._without_history()] = False
        return round(float((self.repeated & counted).sum() / max(1, counted.sum())), 4)

    def select(self, keep: np.ndarray) -> "Dataset":
        """With only the events in the mask `keep`, which must leave every sequence at least one."""
        offsets, columns = np.concatenate([[0], np.cumsum(keep)])[self.offsets], rows_of(self.columns, keep)
        return replace(self, offsets=offsets, items=self.items[keep], parts=self.parts[keep], columns=columns)

    def all_for_training(self, up_to: Split = Split.TEST) -> "Dataset":
        """With the held-out parts, up to this one, turned into training events."""

        def joined(parts: np.ndarray) -> np.ndarray:
            return np.where((parts > Split.TRAIN) & (parts <= up_to), Split.TRAIN, parts).astype(np.int8)

        periods = None if self.periods is None else joined(self.periods)
        return replace(self, parts=joined(self.parts)).with_columns(periods=periods)

    def stored(self) -> tuple[dict[str, np.ndarray], dict[str, object]]:
        """recx's own columns are stored by their names, and named ones as `table/name`."""
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        values = {_STORED_USERS if name == "sequence_users" else name: x for name, x in values.items()}
        for table in TABLES:
            values |= {key[1:] if key[0] == ":" else f"{table}/{key}": x for key, x in values.pop(table).items()}
        return stored_fields(values | {"column_tokens": self.column_tokens or None, "choices": self.choices or None})

    @classmethod
    def from_stored(cls, arrays: dict[str, Any], texts: dict[str, Any]) -> Self:
        tables: dict[str, Any] = {table: {} for table in TABLES}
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
        digest = hashlib.sha256(json.dumps([self.user_tokens, self.item_tokens]).encode())
        optional = (array for array in (self.domains, self.clicks, self.skipped) if array is not None)
        for array in (self.sequence_users, self.offsets, self.items, self.parts, *optional):
            digest.update(array.astype("<i8").data)
        if self.baskets is not None:
            digest.update(self.basket_bounds.astype("<i8").data)
        return digest.hexdigest()

    def _users_among(self, events: np.ndarray) -> int:
        return int(np.count_nonzero(np.bincount(self.sequence_users[self.sequence_of(events)])))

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
            "cold_user_test_cases": self.count_cases(test[cold_users]),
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
