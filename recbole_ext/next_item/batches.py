"""Slices of the flat events as batches. No prefix is ever stored.

A model reads a history as tokens. One that pools baskets gets a token for each basket. Any other gets a token for each
event, and is read after a basket's last one. Without baskets, the two are the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recbole_ext.arrays import ranges, run_numbers, run_starts
from recbole_ext.data.dataset import DOMAINS, SECONDS, Dataset, Split, rows_of
from recbole_ext.data.replay import Replay
from recbole_ext.ops.layout import Layout, on_host
from recbole_ext.ops.seen import Pairs

NO_DOMAIN = -1  # Of a mask token, whose item is not known.


@dataclass(frozen=True)
class _Origin:
    """Where a batch's windows lie in their users' whole histories."""

    data: Dataset
    firsts: np.ndarray  # (B) each history's first event.
    starts: np.ndarray  # (B) each window's first event.


class Past(NamedTuple):
    """The whole history of each of M places: the events of `data` from firsts[m] up to but not including ends[m]."""

    data: Dataset
    firsts: np.ndarray
    ends: np.ndarray

    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows and items."""
        sizes = self.ends - self.firsts
        return np.repeat(np.arange(len(sizes)), sizes), self.data.items[ranges(self.firsts, sizes)].astype(np.int64)

    def last_baskets(self) -> tuple[np.ndarray, np.ndarray]:
        return self._replace(firsts=self.data.history_end(self.ends - 1)).cells()


@dataclass(frozen=True)
class Lines:
    """The N events that a batch's T tokens stand for."""

    items: Tensor  # (N)
    columns: dict[str, Any]  # (N) each.
    layout: Layout | None = None  # Which token each belongs to. None where each event is a token.

    def pool(self, x: Tensor) -> Tensor:
        """(N, D) to (T, D): each token's sum, divided by the root of its size."""
        if self.layout is None:
            return x
        sums = x.new_zeros(len(self.layout.lengths), x.shape[1]).index_add(0, self.layout.rows, x)
        return sums * self.layout.tensor(self.layout.lengths[:, None].astype(np.float32) ** -0.5).to(x.dtype)


class Recent(NamedTuple):
    """The events in the windows of M places, place by place and from the latest token back."""

    rows: np.ndarray  # Each event's place.
    items: np.ndarray
    back: np.ndarray  # How many tokens lie between its own and the place.
    tokens: np.ndarray
    sizes: np.ndarray  # How many events its token has.


@dataclass(frozen=True)
class Batch:
    """B histories as T packed tokens, and the M places in them where the next item or basket is predicted."""

    layout: Layout
    items: Tensor  # (T) A pooled basket has its first event's item and columns here, and all its events in `lines`.
    at: Tensor  # (M) indices into the tokens.
    targets: Tensor | None = None  # (M) the item that follows each place, in training. See `target_rows`.
    users: Tensor | None = None  # (B) 0 for a user who is not in the vocabulary.
    # Event columns by name: (T) for the tokens and, in training, one for each target. All are tensors but the times.
    columns: dict[str, Any] = field(default_factory=dict)
    target_columns: dict[str, Any] = field(default_factory=dict)
    origin: _Origin | None = None  # None where the windows are the whole histories.
    hidden: bool = False  # Whether the tokens `at` are themselves the targets, and masked.
    baskets: Lines | None = None  # Where tokens are pooled baskets.
    target_rows: np.ndarray | None = None  # A place then has several targets, and this ascends with each one's place.
    # When lists are made:
    replay: Replay | None = None  # The counts that move,
    moments: np.ndarray | None = None  # (M) and the times as of which they are read.
    folds: np.ndarray | None = None  # (M) of validation cases, for what was fitted on some and is scored on others.
    left_out: Tensor | None = None  # (V) or (M, V): a mask of the items that the lists may not hold.
    favoured: tuple[Tensor, ...] = ()  # Masks (V) of items that may be listed in spite of low scores.
    is_cart: bool = False  # Whether the last basket is unfinished, and its rest is predicted.

    @property
    def lines(self) -> Lines:
        return self.baskets or Lines(self.items, self.columns)

    @cached_property
    def rows(self) -> np.ndarray:
        """(M) each place's history."""
        return np.searchsorted(self.layout.offsets, on_host(self.at), side="right") - 1

    @cached_property
    def depths(self) -> np.ndarray:
        """(M) how many tokens lead up to each place, with its own."""
        return on_host(self.at) - self.layout.offsets[self.rows] + 1

    @cached_property
    def past(self) -> Past:
        offsets, rows, origin = self.layout.offsets, self.rows, self.origin
        if origin is None:
            parts = np.zeros(offsets[-1], np.int8)
            alone = Dataset([], [], [], np.zeros(len(offsets) - 1, np.int64), offsets, on_host(self.items), parts)
            origin = _Origin(alone.with_columns(seconds=self.seconds), offsets[:-1], offsets[:-1])
        data, starts, tokens = origin.data, origin.starts[rows], self.depths - self.hidden
        ends = data.basket_start(data.basket_of(starts) + tokens) if self.baskets else starts + tokens
        return Past(data, origin.firsts[rows], ends)

    def seen(self, column_of: np.ndarray) -> Pairs:
        """For each place, the items of its whole history. `column_of` (items) renumbers them, or drops them by -1."""
        data, firsts, ends = self.past
        return data.seen_index.pairs(firsts, ends, column_of)

    @cached_property
    def recent(self) -> Recent:
        rows, back = np.repeat(np.arange(len(self.at)), self.depths), ranges(np.zeros_like(self.depths), self.depths)
        tokens, lines = on_host(self.at)[rows] - back, self.lines
        if lines.layout is None:
            return Recent(rows, on_host(self.items)[tokens], back, tokens, np.ones_like(rows))
        sizes = lines.layout.lengths[tokens]
        rows, back, own, of_own = (np.repeat(x, sizes) for x in (rows, back, tokens, sizes))
        return Recent(rows, on_host(lines.items)[ranges(lines.layout.offsets[tokens], sizes)], back, own, of_own)

    @property
    def seconds(self) -> np.ndarray | None:
        """(T) epoch times in float64, which not every device has."""
        return self.columns.get(SECONDS)

    @property
    def domains(self) -> Tensor | None:
        """(T) from 0, or NO_DOMAIN."""
        return self.columns.get(DOMAINS)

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
    pooled: bool = False  # Whether each basket becomes one token.

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, index: np.ndarray | slice) -> "Windows":
        return Windows(self.start[index], self.end[index], self.n_targets[index], self.pooled)

    def lengths(self, data: Dataset) -> np.ndarray:
        """In tokens."""
        return _tokens(data, self.end, self.pooled) - _tokens(data, self.start, self.pooled)


def _tokens(data: Dataset, events: np.ndarray, pooled: bool) -> np.ndarray:
    """The token that each of these events starts, numbered through all sequences."""
    return data.basket_of(events) if pooled else events


def _windows(data: Dataset, start: np.ndarray, end: np.ndarray, n_targets: np.ndarray, pooled: bool) -> Windows:
    """From the numbers of tokens."""
    if pooled and data.baskets is not None:
        return Windows(data.basket_start(start), data.basket_start(end), n_targets, pooled=True)
    return Windows(start, end, n_targets)


def windows_before(data: Dataset, firsts: np.ndarray, ends: np.ndarray, length: int, pooled: bool) -> Windows:
    """The last `length` tokens of the histories that reach from the events `firsts` up to `ends`."""
    firsts, ends = _tokens(data, firsts, pooled), _tokens(data, ends, pooled)
    return _windows(data, np.maximum(firsts, ends - length), ends, np.ones_like(ends), pooled)


def prefixes(data: Dataset, targets: np.ndarray, length: int, pooled: bool = True) -> Windows:
    """One window for each basket among the ascending `targets`: the `length` tokens before it, or fewer."""
    index = run_starts(ends := data.history_end(targets))
    windows = windows_before(data, data.first_of(ends[index]), ends[index], length, pooled)
    return replace(windows, n_targets=np.diff(index, append=len(targets)))


def one_pass_windows(
    data: Dataset, length: int, generator: np.random.Generator | None = None, pooled: bool = True
) -> Windows:
    """Windows of at most `length` tokens that together predict every training target exactly once.

    A long history is cut from its end, so its latest targets get the most context. With a `generator`, it is cut at a
    random place instead.
    """
    events = data.targets(Split.TRAIN)
    targets, first = (_tokens(data, x, pooled) for x in (data.history_end(events), data.first_of(events)))
    latest = targets[np.searchsorted(first, first, side="right") - 1]
    shift = 0
    if generator:
        shift = generator.integers(length, size=len(data.sequence_users))[data.sequence_of(events)] * (
            latest - first > length
        )
    window_ends = latest + shift - (latest + shift - targets) // length * length
    index = np.flatnonzero(np.append(True, (np.diff(window_ends) != 0) | (np.diff(first) != 0)))[: len(targets)]
    starts, counts = np.maximum(first[index], window_ends[index] - length), np.diff(index, append=len(targets))
    return _windows(data, starts, targets[index + counts - 1], counts, pooled)


def _columns_at(data: Dataset, events: np.ndarray, layout: Layout) -> dict[str, Any]:
    def placed(values: np.ndarray) -> Tensor:
        return layout.tensor(values if values.dtype.kind == "f" else values.astype(np.int64))

    return {key: x if key == SECONDS else placed(x) for key, x in rows_of(data.model_columns, events).items()}


def _following(data: Dataset, ends: np.ndarray, training_only: bool) -> tuple[np.ndarray, np.ndarray]:
    """The targets in the baskets that start at any of the events `ends`, and each one's index into `ends`."""
    baskets = data.basket_of(ends)
    sizes = (data.basket_start(baskets + 1) - ends) * (data.basket_start(baskets) == ends)
    targets, rows = ranges(ends, sizes), np.repeat(np.arange(len(ends)), sizes)
    wanted = data.parts[targets] == Split.TRAIN if training_only else data.parts[targets] != Split.CONTEXT
    return targets[wanted], rows[wanted]


def make_batch(
    data: Dataset, windows: Windows, device: torch.device, *, one_pass: bool = False, targets: bool = True
) -> Batch:
    """A batch read at each window's end or, in one pass, wherever a training target follows.

    Unless baskets are pooled, each target has a place of its own, and outside of one pass a history of its own.
    """
    pooled, following, rows = windows.pooled, np.zeros(0, np.int64), None
    if targets and not one_pass:
        following, rows = _following(data, windows.end, training_only=False)
        windows = windows if pooled else windows[rows]
    layout = Layout(windows.lengths(data), device)
    tokens, at = ranges(_tokens(data, windows.start, pooled), layout.lengths), layout.offsets[1:] - 1
    events, ends = (data.basket_start(x) if pooled else x for x in (tokens, tokens + 1))
    if one_pass:
        following, at = _following(data, ends, training_only=True)
        rows, at = (run_numbers(at), np.unique(at)) if pooled else (None, at)

    def items_at(chosen: np.ndarray) -> Tensor:
        return layout.tensor(data.items[chosen].astype(np.int64))

    baskets, sequences = None, data.sequence_of(windows.start)
    if pooled:
        lines = ranges(events, ends - events)
        baskets = Lines(items_at(lines), _columns_at(data, lines, layout), Layout(ends - events, device))
    return Batch(
        layout,
        items=items_at(events),
        at=layout.tensor(at),
        targets=items_at(following) if targets else None,
        users=layout.tensor(data.sequence_users[sequences].astype(np.int64)),
        columns=_columns_at(data, events, layout),
        target_columns=_columns_at(data, following, layout) if targets else {},
        origin=_Origin(data, data.offsets[sequences], windows.start),
        baskets=baskets,
        target_rows=rows if pooled else None,
    )
