"""Ordered, split events, stored once and flat."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Self

import numpy as np

_BY_EVENT = ("items", "parts", "seconds", "tied", "domains", "shown_domains", "origins", "clicks")


class Part(IntEnum):
    """What an event is for. Any event can be in the history of a later one."""

    CONTEXT = -1  # Only history: never a target, and not counted as training data.
    TRAIN = 0
    VALID = 1
    TEST = 2


def stored_fields(data: Any) -> tuple[dict[str, np.ndarray], dict[str, object]]:
    """A dataclass's arrays, and its other fields."""
    values = {name: value for name in data.__dataclass_fields__ if (value := getattr(data, name)) is not None}
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.ascontiguousarray(value) for name, value in values.items() if isinstance(value, np.ndarray)}
    return arrays, {name: value for name, value in values.items() if name not in arrays}


@dataclass(frozen=True, eq=False)
class Dataset:
    """S sequences of events, end to end. An event is named by its index, and id 0 is padding.

    A user has one sequence, except in pre-split files whose histories do not continue each other.
    """

    user_tokens: list[str]
    item_tokens: list[str]
    titles: list[str]  # By item; '' where there is none.
    owners: np.ndarray  # (S) each sequence's user, ascending.
    offsets: np.ndarray  # (S+1) where each sequence starts.
    items: np.ndarray  # (events)
    parts: np.ndarray  # (events) values of Part.
    seconds: np.ndarray | None = None  # (events) float64, where the data has times.
    split: str = "leave-one-out"
    tied: np.ndarray | None = None  # (events) whether the user's previous event has exactly the same time.
    domains: np.ndarray | None = None  # (events) indices into domain_tokens.
    domain_tokens: list[str] = field(default_factory=list)
    shown_domains: np.ndarray | None = None  # (events) what models see instead, under a control.
    origins: np.ndarray | None = None  # (events) each one's index in the merged data, for a single domain.
    clicks: np.ndarray | None = None  # (events) 0 or 1, for click models.
    item_features: np.ndarray | None = None  # (items, features) codes; 0 is padding or a blank.
    user_features: np.ndarray | None = None
    feature_names: dict[str, list[str]] = field(default_factory=dict)
    text: np.ndarray | None = None  # (items, W) unit rows, or zeros where an item has no text.
    text_whitening: np.ndarray | None = None  # What made those rows from an encoder's vectors.
    text_report: dict[str, Any] = field(default_factory=dict)

    @property
    def n_users(self) -> int:
        """With padding, as RecBole counts."""
        return len(self.user_tokens)

    @property
    def n_items(self) -> int:
        """With padding, as RecBole counts."""
        return len(self.item_tokens)

    @property
    def labels(self) -> np.ndarray | None:
        """(events) the domains that a model is shown."""
        return self.domains if self.shown_domains is None else self.shown_domains

    @cached_property
    def domain_items(self) -> np.ndarray:
        """(domains, items) whether the item has an event in the domain."""
        member = np.zeros((len(self.domain_tokens), self.n_items), bool)
        member[self.domains, self.items] = True
        member[:, 0] = False
        return member

    def targets(self, part: Part) -> np.ndarray:
        """The events of a part that have a history."""
        mask = self.parts == part
        mask[self.offsets[:-1]] = False
        return np.flatnonzero(mask)

    def sequence_of(self, events: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.offsets, events, side="right") - 1

    def first_of(self, events: np.ndarray) -> np.ndarray:
        """The first event of each event's sequence."""
        return self.offsets[self.sequence_of(events)]

    def events_of(self, user: int) -> range:
        """A user's whole history: their last sequence."""
        sequence = np.searchsorted(self.owners, self.owners.dtype.type(user), side="right") - 1
        return range(self.offsets[sequence], self.offsets[sequence + 1])

    def items_seen_by(self, user: int) -> np.ndarray:
        """The items of all the user's sequences."""
        first, end = np.searchsorted(self.owners, np.array([user, user + 1], self.owners.dtype))
        return self.items[self.offsets[first] : self.offsets[end]]

    @cached_property
    def train_counts(self) -> np.ndarray:
        """(items) how often each item occurs in the training events."""
        return np.bincount(self.items[self.parts == Part.TRAIN], minlength=self.n_items)

    def select(self, keep: np.ndarray) -> "Dataset":
        """With only the events in the mask `keep`, which must leave every sequence at least one."""
        arrays = {name: value[keep] for name in _BY_EVENT if (value := getattr(self, name)) is not None}
        return replace(self, offsets=np.concatenate([[0], np.cumsum(keep)])[self.offsets], **arrays)

    def all_for_training(self) -> "Dataset":
        return replace(self, parts=np.minimum(self.parts, Part.TRAIN).astype(np.int8))

    def stored(self) -> tuple[dict[str, np.ndarray], dict[str, object]]:
        return stored_fields(self)

    @classmethod
    def from_stored(cls, arrays: dict[str, Any], texts: dict[str, Any]) -> Self:
        return cls(**arrays, **texts)

    def fingerprint(self) -> str:
        """Changes with the ids, the order, the split, the domains or the clicks; not with how the files were saved."""
        digest = hashlib.sha256(json.dumps([self.user_tokens, self.item_tokens]).encode())
        optional = (array for array in (self.domains, self.clicks) if array is not None)
        for array in (self.owners, self.offsets, self.items, self.parts, *optional):
            digest.update(array.astype("<i8").data)
        return digest.hexdigest()

    def counts(self) -> dict[str, int]:
        train, valid, test = (self.targets(part) for part in (Part.TRAIN, Part.VALID, Part.TEST))
        users = self.n_users - 1
        return {
            "users": users,
            "items": self.n_items - 1,
            "interactions": int(np.count_nonzero(self.items)),
            "train_targets": len(train),
            "valid_cases": len(valid),
            "test_cases": len(test),
            "users_without_valid_case": users - len(np.unique(self.owners[self.sequence_of(valid)])),
            "users_without_test_case": users - len(np.unique(self.owners[self.sequence_of(test)])),
        }

    def notes(self) -> list[str]:
        """The counts, in words."""
        if not len(self.items):  # The server of real sites has only their vocabulary.
            return []
        counts = self.counts()
        texts = [
            "{users:,} users, {items:,} items, {interactions:,} interactions: {train_targets:,} training targets, "
            "{valid_cases:,} validation cases, {test_cases:,} test cases."
        ]
        if counts["users_without_valid_case"] or counts["users_without_test_case"]:
            texts.append(
                "{users_without_valid_case:,} users have no validation case, and {users_without_test_case:,} "
                "no test case."
            )
        return [text.format(**counts) for text in texts]
