"""Slices of the flat events as batches. No prefix is ever stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext.data.dataset import DOMAINS, SECONDS, Dataset, Split, rows_of
from recbole_ext.ops.layout import Layout, on_host, ranges
from recbole_ext.ops.seen import Pairs, Repeats

NO_DOMAIN = -1  # Of a mask token, whose item is not known.


@dataclass(frozen=True)
class _Origin:
    """Where a batch's windows lie in their users' whole histories."""

    repeats: Repeats
    firsts: np.ndarray  # (B) each history's first event.
    starts: np.ndarray  # (B) each window's first event.


@dataclass(frozen=True)
class Batch:
    """B histories as T packed tokens, and the M places in them where the next item is predicted."""

    layout: Layout
    items: Tensor  # (T)
    at: Tensor  # (M) indices into the tokens.
    targets: Tensor | None = None  # (M) the item that follows each place, in training.
    users: Tensor | None = None  # (B) 0 for a user who is not in the vocabulary.
    # Event columns by name: (T) for the tokens and, in training, (M) for the targets. All are tensors but the times.
    columns: dict[str, Any] = field(default_factory=dict)
    target_columns: dict[str, Any] = field(default_factory=dict)
    origin: _Origin | None = None  # None where the windows are the whole histories.
    hidden: bool = False  # Whether the tokens `at` are themselves the targets, and masked.

    def seen(self, column_of: np.ndarray) -> Pairs:
        """For each place, the items of its whole history. `column_of` (items) renumbers them, or drops them by -1."""
        offsets, at = self.layout.offsets, on_host(self.at)
        origin = self.origin or _Origin(Repeats(on_host(self.items), offsets), offsets[:-1], offsets[:-1])
        rows = np.searchsorted(offsets, at, side="right") - 1
        ends = origin.starts[rows] + at - offsets[rows] + (not self.hidden)
        return origin.repeats.pairs(origin.firsts[rows], ends, column_of)

    @property
    def seconds(self) -> np.ndarray | None:
        """(T) epoch times in float64, which not every device has."""
        return self.columns.get(SECONDS)

    @property
    def domains(self) -> Tensor | None:
        """(T) from 0, or NO_DOMAIN."""
        return self.columns.get(DOMAINS)

    @property
    def target_domains(self) -> Tensor | None:
        return self.target_columns.get(DOMAINS)

    @classmethod
    def of_histories(cls, histories: Sequence[Sequence[int]], device: torch.device | str = "cpu") -> "Batch":
        """A batch that is read at the end of each history."""
        layout = Layout([len(history) for history in histories], device)
        items = np.concatenate([np.asarray(history, dtype=np.int64) for history in histories])
        return cls(layout, layout.tensor(items), layout.last)


@dataclass(frozen=True)
class Windows:
    """Window i feeds events start[i] up to but not including end[i] to the model."""

    start: np.ndarray
    end: np.ndarray
    n_targets: np.ndarray

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, index: np.ndarray | slice) -> "Windows":
        return Windows(self.start[index], self.end[index], self.n_targets[index])


def prefixes(data: Dataset, targets: np.ndarray, length: int) -> Windows:
    """One window per target: the `length` events before it, or fewer."""
    return Windows(np.maximum(data.first_of(targets), targets - length), targets, np.ones_like(targets))


def one_pass_windows(data: Dataset, length: int, generator: np.random.Generator | None = None) -> Windows:
    """Windows of at most `length` events that together predict every training target exactly once.

    A long history is cut from its end, so its latest targets get the most context. With a `generator`, it is cut at a
    random place instead.
    """
    targets = data.targets(Split.TRAIN)
    first = data.first_of(targets)
    latest = targets[np.searchsorted(first, first, side="right") - 1]
    shift = 0
    if generator:
        shift = generator.integers(length, size=len(data.sequence_users))[data.sequence_of(targets)] * (
            latest - first > length
        )
    window_ends = latest + shift - (latest + shift - targets) // length * length
    index = np.flatnonzero(np.append(True, (np.diff(window_ends) != 0) | (np.diff(first) != 0)))[: len(targets)]
    ends, counts = np.minimum(window_ends, latest)[index], np.diff(index, append=len(targets))
    return Windows(np.maximum(first[index], window_ends[index] - length), ends, counts)


def groups(sizes: np.ndarray, budget: int) -> Iterator[slice]:
    """Consecutive runs whose sizes sum to at most `budget`. One larger than that goes alone."""
    totals = np.cumsum(sizes)
    start = 0
    while start < len(sizes):
        before = totals[start] - sizes[start]
        end = max(start + 1, int(np.searchsorted(totals, before + budget, side="right")))
        yield slice(start, end)
        start = end


def _columns_at(data: Dataset, events: np.ndarray, layout: Layout) -> dict[str, Any]:
    def placed(values: np.ndarray) -> Tensor:
        return layout.tensor(values if values.dtype.kind == "f" else values.astype(np.int64))

    return {key: x if key == SECONDS else placed(x) for key, x in rows_of(data.model_columns, events).items()}


def make_batch(
    data: Dataset, windows: Windows, device: torch.device, *, one_pass: bool = False, targets: bool = True
) -> Batch:
    """A batch read at each window's end or, in one pass, wherever a training target follows."""
    layout = Layout(windows.end - windows.start, device)
    events = ranges(windows.start, layout.lengths)
    at = np.flatnonzero(data.parts[events + 1] == Split.TRAIN) if one_pass else layout.offsets[1:] - 1
    following, sequences = events[at] + 1, data.sequence_of(windows.start)
    return Batch(
        layout,
        items=layout.tensor(data.items[events].astype(np.int64)),
        at=layout.tensor(at),
        targets=layout.tensor(data.items[following].astype(np.int64)) if targets else None,
        users=layout.tensor(data.sequence_users[sequences].astype(np.int64)),
        columns=_columns_at(data, events, layout),
        target_columns=_columns_at(data, following, layout) if targets else {},
        origin=_Origin(data.seen_index, data.offsets[sequences], windows.start),
    )
