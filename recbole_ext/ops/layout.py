"""Packed sequences, which are concatenated without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

_BUCKET_GROWTH = 1.5  # A bucket's longest sequence is under this many times its shortest,
_SHORTEST_BUCKET = 4  # except that all sequences up to this length share one.


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """All of range(start, start + length), concatenated."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


@dataclass(frozen=True)
class Bucket:
    """Sequences of similar length, padded on the right."""

    tokens: Tensor  # (b, l) index of each slot's token; padding repeats the sequence's last.
    real: Tensor  # (b, l) False at padding.


class Layout:
    """Where each of B non-empty sequences lies among T packed tokens."""

    def __init__(self, lengths: Sequence[int] | np.ndarray, device: torch.device | str = "cpu") -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.offsets = np.concatenate([[0], np.cumsum(self.lengths)])
        self.device = torch.device(device)

    def tensor(self, array: np.ndarray) -> Tensor:
        """Copy to the device. A copy to CUDA from pinned memory is asynchronous, so the host does not wait."""
        if self.device.type == "cuda":
            return torch.as_tensor(array).pin_memory().to(self.device, non_blocking=True)
        return torch.as_tensor(array, device=self.device)

    @cached_property
    def bounds(self) -> Tensor:
        """(B+1) `offsets` on the device."""
        return self.tensor(self.offsets)

    @cached_property
    def positions(self) -> Tensor:
        """(T) each token's position in its sequence, from 0."""
        return self.tensor(ranges(np.zeros_like(self.lengths), self.lengths))

    @cached_property
    def rows(self) -> Tensor:
        """(T) each token's sequence."""
        return self.tensor(np.repeat(np.arange(len(self.lengths)), self.lengths))

    @cached_property
    def last(self) -> Tensor:
        """(B) each sequence's last token."""
        return self.tensor(self.offsets[1:] - 1)

    @cached_property
    def bucket_members(self) -> list[np.ndarray]:
        """The sequences in each bucket."""
        size = np.ceil(np.log(np.maximum(self.lengths / _SHORTEST_BUCKET, 1)) / np.log(_BUCKET_GROWTH))
        return [np.flatnonzero(size == group) for group in np.unique(size)]

    @cached_property
    def host_buckets(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The two fields of each `Bucket`, as arrays."""
        buckets = []
        for members in self.bucket_members:
            lengths, starts = self.lengths[members, None], self.offsets[members, None]
            slots = np.arange(lengths.max())
            tokens = starts + np.minimum(slots, lengths - 1)
            buckets.append((tokens, slots < lengths))
        return buckets

    @cached_property
    def buckets(self) -> list[Bucket]:
        return [Bucket(self.tensor(tokens), self.tensor(real)) for tokens, real in self.host_buckets]

    @cached_property
    def _slot_tokens(self) -> Tensor:
        return torch.cat([bucket.tokens.flatten() for bucket in self.buckets])

    @cached_property
    def _token_slots(self) -> Tensor:
        tokens, real = (np.concatenate(parts, axis=None) for parts in zip(*self.host_buckets, strict=True))
        slots = np.empty(self.offsets[-1], np.int64)
        slots[tokens[real]] = np.flatnonzero(real)
        return self.tensor(slots)

    def spread(self, x: Tensor) -> list[Tensor]:
        """(T, ...) to one (b, l, ...) per bucket."""
        parts = x.index_select(0, self._slot_tokens).split([bucket.tokens.numel() for bucket in self.buckets])
        return [part.unflatten(0, bucket.tokens.shape) for part, bucket in zip(parts, self.buckets, strict=True)]

    def collect(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `spread`."""
        return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, self._token_slots)

    def pad(self, x: Tensor, length: int) -> Tensor:
        """(T, ...) to (B, length, ...), with zeros on the right."""
        flat = x.new_zeros(len(self.lengths) * length, *x.shape[1:])
        return flat.index_copy(0, self.rows * length + self.positions, x).unflatten(0, (-1, length))

    def unpad(self, x: Tensor) -> Tensor:
        """The inverse of `pad`."""
        return x.flatten(0, 1).index_select(0, self.rows * x.shape[1] + self.positions)
