"""Batches for click models: one row for each client, padded on the right."""

from dataclasses import dataclass

import numpy as np
import scipy.signal
import torch
from torch import Tensor

from recbole_ext.data.dataset import Dataset
from recbole_ext.ops.layout import to_device

PRIOR_EVENTS = 5  # A click rate is smoothed as if by this many events.
_DECAYS = (0.9, 0.6)
SUMMARIES = 1 + len(_DECAYS)


@dataclass(frozen=True)
class ClickBatch:
    """Position t has seen `items` up to t, and is asked about `candidates` at t."""

    users: Tensor  # (C)
    items: Tensor  # (C, L)
    real: Tensor  # (C, L) False at padding.
    candidates: Tensor  # (C, L)
    summaries: Tensor  # (C, L, SUMMARIES)
    labels: Tensor  # (C, L)

    def last(self, x: Tensor) -> Tensor:
        """(C, L, ...) to (C, 1, ...) at each row's last real position."""
        return x[torch.arange(len(x), device=x.device), self.real.sum(1) - 1][:, None]


class ClickSummaries:
    """The log-odds of a smoothed click rate, and two exponential moving averages of clicks, over any span of events."""

    def __init__(self, clicks: np.ndarray) -> None:
        centred = np.concatenate([[0], clicks - 0.5])
        self._sums = np.cumsum(centred)
        self._averages = [scipy.signal.lfilter([1 - decay], [1, -decay], centred) for decay in _DECAYS]

    def over(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """(..., SUMMARIES) for the events from `start` up to but not including `end`."""
        rate = 0.5 + (self._sums[end] - self._sums[start]) / (end - start + PRIOR_EVENTS)
        averages = (
            2 * (run[end] - decay ** (end - start) * run[start])
            for run, decay in zip(self._averages, _DECAYS, strict=True)
        )
        return np.stack([np.log(rate / (1 - rate)), *averages], axis=-1).astype(np.float32)


class ClickBatches:
    """Cuts a data set's events into `ClickBatch`es."""

    def __init__(self, data: Dataset, length: int, device: torch.device) -> None:
        assert data.clicks is not None
        self._data, self._clicks, self._length, self._device = data, data.clicks, length, device
        self._summaries = ClickSummaries(data.clicks)
        # Items shown at one moment are answered later, so an event knows only strictly earlier labels.
        events = np.arange(len(data.items))
        self._known = events if data.tied is None else np.maximum.accumulate(np.where(data.tied, 0, events))

    def lengths(self, ends: np.ndarray) -> np.ndarray:
        return np.minimum(ends - self._data.first_of(ends - 1), self._length)

    def before(self, ends: np.ndarray, *, open_ended: bool = False) -> ClickBatch:
        """A row for each of the events `ends`: the window before it, with each next event as the candidate.

        With `open_ended`, `ends` lie just past their sequences, and only the last summaries have a meaning.
        """
        data, lengths = self._data, self.lengths(ends)[:, None]
        slots = np.arange(lengths.max())
        events = ends[:, None] - lengths + np.minimum(slots, lengths - 1)
        asked = events if open_ended else events + 1
        known = events + 1 if open_ended else self._known[asked]
        summaries = self._summaries.over(data.first_of(ends - 1)[:, None], known)
        users, real = data.owners[data.sequence_of(ends - 1)], slots < lengths
        arrays = users, data.items[events], real, data.items[asked], summaries, self._clicks[asked]
        who, items, mask, candidates, past, labels = (to_device(x, self._device) for x in arrays)
        return ClickBatch(who.long(), items.long(), mask, candidates.long(), past, labels.float())
