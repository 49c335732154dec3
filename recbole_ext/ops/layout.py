"""Packed sequences, which are concatenated without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from recbole_ext.arrays import ranges

_BUCKET_GROWTH = 1.5  # A bucket's longest sequence is under this many times its shortest,
_SHORTEST_BUCKET = 4  # except that all sequences up to this length share one.
_ROW_SLOTS, _ROW_COUNT = 64, 8  # The shape of shared rows is a multiple of these, so that nearly all batches have one.
HOST_DEVICES = ("cpu",)  # Tests empty this, to run an accelerator's paths on the CPU.
_SOURCES = WeakTensorKeyDictionary()


def is_accelerator(device: torch.device) -> bool:
    """An accelerator is slowed by many small operations and by waits for it, and the CPU by work on padding."""
    return device.type not in HOST_DEVICES


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A copy to CUDA from pinned memory is asynchronous, so the host does not wait."""
    source = torch.as_tensor(array)
    if device.type == "cpu":
        return source
    copy = source.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else source.to(device)
    _SOURCES[copy] = source
    return copy


def on_host(x: Tensor) -> np.ndarray:
    """The values of a tensor that nothing changes in place. If it came from `to_device`, the host does not wait."""
    return (_SOURCES[x] if x in _SOURCES else x.cpu()).numpy()


@dataclass(frozen=True)
class Bucket:
    """Rows of slots, padded on the right. A row holds one sequence, or in `SharedRows` several."""

    tokens: Tensor  # (b, l) index of each slot's token; padding repeats the sequence's last.
    real: Tensor  # (b, l) False at padding.
    together: Tensor | None = (
        None  # (b, 1, l, l) in shared rows: whether two slots are of one sequence, or both padding.
    )


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Layout:
    """Where each of B non-empty sequences lies among T packed tokens."""

    def __init__(self, lengths: Sequence[int] | np.ndarray, device: torch.device | str = "cpu") -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.offsets = np.concatenate([[0], np.cumsum(self.lengths)])
        self.device = torch.device(device)
        self.one_bucket = is_accelerator(self.device)
        self._masks: dict[tuple[int, bool], Tensor] = {}

    def tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)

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
        if self.one_bucket:
            return [np.arange(len(self.lengths))]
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
        return joined([bucket.tokens.flatten() for bucket in self.buckets])

    @cached_property
    def _token_slots(self) -> Tensor:
        tokens, real = (np.concatenate(parts, axis=None) for parts in zip(*self.host_buckets, strict=True))
        slots = np.empty(self.offsets[-1], np.int64)
        slots[tokens[real]] = np.flatnonzero(real)
        return self.tensor(slots)

    def spread(self, x: Tensor) -> list[Tensor]:
        """(T, ...) to one (b, l, ...) per bucket."""
        slots = x.index_select(0, self._slot_tokens)
        parts = [slots] if self.one_bucket else slots.split([bucket.tokens.numel() for bucket in self.buckets])
        return [part.unflatten(0, bucket.tokens.shape) for part, bucket in zip(parts, self.buckets, strict=True)]

    def collect(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `spread`."""
        return joined([part.flatten(0, 1) for part in parts]).index_select(0, self._token_slots)

    @property
    def for_attention(self) -> "Layout":
        """The layout to spread by, in code that applies `hidden_keys` or each bucket's `together`."""
        return self._shared_rows if self.one_bucket else self

    @cached_property
    def _shared_rows(self) -> "SharedRows":
        return SharedRows(self.lengths, self.device)

    def hidden_keys(self, index: int, causal: bool) -> Tensor:
        """For one bucket: -inf where a query may not look, else 0. Broadcasts to (b, H, l, l)."""
        if (index, causal) not in self._masks:
            bucket = self.buckets[index]
            visible = bucket.real[:, None, None, :] if bucket.together is None else bucket.together
            if causal:  # Padding is on the right, so this hides it from every real query too.
                square = visible.new_ones(bucket.real.shape[1:] * 2) if bucket.together is None else visible
                visible = square.tril()
            self._masks[index, causal] = torch.where(visible, 0.0, -torch.inf)
        return self._masks[index, causal]

    def pad(self, x: Tensor, length: int) -> Tensor:
        """(T, ...) to (B, length, ...), with zeros on the right."""
        flat = x.new_zeros(len(self.lengths) * length, *x.shape[1:])
        return flat.index_copy(0, self.rows * length + self.positions, x).unflatten(0, (-1, length))

    def unpad(self, x: Tensor) -> Tensor:
        """The inverse of `pad`."""
        return x.flatten(0, 1).index_select(0, self.rows * x.shape[1] + self.positions)


class SharedRows(Layout):
    """One bucket, whose rows each hold as many consecutive sequences as fit. Attention there is block-diagonal."""

    @property
    def for_attention(self) -> Layout:
        return self

    @cached_property
    def host_buckets(self) -> list[tuple[np.ndarray, np.ndarray]]:
        width, bounds = -(-int(self.lengths.max()) // _ROW_SLOTS) * _ROW_SLOTS, [0]
        while bounds[-1] < self.offsets[-1]:
            bounds.append(self.offsets[np.searchsorted(self.offsets, bounds[-1] + width, side="right") - 1])
        edges = np.pad(bounds, (0, -(len(bounds) - 1) % _ROW_COUNT), mode="edge")[:, None]
        tokens = edges[:-1] + np.arange(width)
        return [(np.minimum(tokens, edges[1:] - 1), tokens < edges[1:])]

    @cached_property
    def buckets(self) -> list[Bucket]:
        [(tokens, real)] = self.host_buckets
        owners = self.tensor(np.where(real, np.repeat(np.arange(len(self.lengths)), self.lengths)[tokens], -1))
        return [Bucket(self.tensor(tokens), self.tensor(real), (owners[:, :, None] == owners[:, None, :])[:, None])]
