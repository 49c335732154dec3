"""A sparse matrix that is stored with a model's weights, and weighted sums of its rows."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from numpy import ndarray
from torch import Tensor, nn

from recbole_ext.arrays import run_starts, stable_order
from recbole_ext.machine import uses_kernels
from recbole_ext.ops.cpu.kernel import Floats, Ints, Longs, kernel, workers

MOST_ENTRIES = 2**25  # Of a matrix, in 8 bytes each. Past that, each row keeps its largest entries.
_NEGLIGIBLE = 1e-7


class Rows(NamedTuple):
    """A matrix in CSR form. A row that it lacks counts as empty."""

    starts: ndarray
    columns: ndarray
    values: ndarray

    @classmethod
    def of(cls, matrix: Any) -> "Rows":
        return cls(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data.astype(np.float32))

    def matrix(self, width: int) -> Any:
        return scipy.sparse.csr_array((self.values, self.columns, self.starts), (len(self.starts) - 1, width))


class Mixes(NamedTuple):
    """M mixes of a matrix's rows, each under W weightings. Mix m has the terms from offsets[m] to offsets[m + 1]."""

    offsets: ndarray
    rows: ndarray  # (terms)
    weights: ndarray  # (terms, W)

    @classmethod
    def of(cls, mixes: ndarray, rows: ndarray, weights: ndarray, count: int) -> "Mixes":
        """`mixes` ascends with each term's mix. `weights` is (terms) or (terms, W)."""
        weights = weights[:, None] if weights.ndim == 1 else weights
        kept = (weights > _NEGLIGIBLE).any(1)
        offsets = np.searchsorted(mixes[kept], np.arange(count + 1))
        return cls(offsets, rows[kept].astype(np.int64), np.ascontiguousarray(weights[kept], np.float32))

    def merged(self) -> "Mixes":
        """The same sums, with each row once in a mix."""
        mixes, count = np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets)), len(self.offsets) - 1
        order = stable_order([keys := mixes << 32 | self.rows])
        starts = run_starts(keys[order])
        weights = np.add.reduceat(self.weights[order], starts) if len(starts) else self.weights
        return Mixes.of(mixes[order[starts]], self.rows[order[starts]], weights, count)


@kernel
def _add(
    worker: int,
    workers: int,
    starts: Longs,
    columns: Ints,
    values: Floats,
    known: int,
    offsets: Longs,
    rows: Longs,
    weights: Floats,
    out: Floats,
    count: int,
    width: int,
) -> None:
    for mix in range(worker, count, workers):
        sums = out + mix * width
        for term in range(offsets[mix], offsets[mix + 1]):
            row, weight = rows[term], weights[term]
            if row < known:
                for entry in range(starts[row], starts[row + 1]):
                    sums[columns[entry]] += weight * values[entry]


@kernel
def _read(
    worker: int,
    workers: int,
    starts: Longs,
    columns: Ints,
    values: Floats,
    known: int,
    offsets: Longs,
    rows: Longs,
    weights: Floats,
    weightings: int,
    bounds: Longs,
    wanted: Longs,
    count: int,
    all_cells: Ints,
    width: int,
    all_hits: Longs,
    out: Floats,
) -> None:
    """`all_cells` (workers, width) starts at 0. It holds each wanted column's cell, from 1, for one mix at a time.

    A row's wanted entries are first listed in `all_hits` (workers, width + 1), which needs no branch.
    """
    cell_of, hits = all_cells + worker * width, all_hits + worker * (width + 1)
    for mix in range(worker, count, workers):
        for cell in range(bounds[mix], bounds[mix + 1]):
            cell_of[wanted[cell]] = cell + 1
        for term in range(offsets[mix], offsets[mix + 1]):
            if rows[term] < known:
                found = 0
                for entry in range(starts[rows[term]], starts[rows[term] + 1]):
                    cell = cell_of[np.uint32(columns[entry])]
                    hits[found] = entry << 24 | cell - bounds[mix]
                    found += cell > 0
                for w in range(weightings):
                    sums, weight = out + (bounds[mix] - 1) * weightings + w, weights[term * weightings + w]
                    for hit in range(found if weight else 0):
                        sums[(hits[hit] & 2**24 - 1) * weightings] += weight * values[hits[hit] >> 24]
        for cell in range(bounds[mix], bounds[mix + 1]):
            cell_of[wanted[cell]] = 0


def reference_sums(matrix: Rows, mixes: Mixes, width: int) -> ndarray:
    """(W, M, width)."""
    known = len(matrix.starts) - 1
    shape = len(mixes.offsets) - 1, max(known, mixes.rows.max(initial=0)) + 1
    weighted = (scipy.sparse.csr_array((own, mixes.rows, mixes.offsets), shape) for own in mixes.weights.T)
    return np.stack([(one[:, :known] @ matrix.matrix(width)).toarray() for one in weighted])


def add_sums(out: ndarray, matrix: Rows, mixes: Mixes) -> ndarray:
    """Adds each mix, which has one weighting, to its row of `out` (M, width)."""
    if uses_kernels():
        _add(workers(), *matrix, len(matrix.starts) - 1, *mixes, out, *out.shape)
    else:
        out += reference_sums(matrix, mixes, out.shape[1])[0]
    return out


def sums_at(matrix: Rows, mixes: Mixes, of_mixes: ndarray, columns: ndarray, width: int) -> ndarray:
    """(N, W) the sums in N distinct cells, whose mixes `of_mixes` ascend."""
    if not uses_kernels():
        return reference_sums(matrix, mixes, width)[:, of_mixes, columns].T
    count, out = len(mixes.offsets) - 1, np.zeros((len(columns), mixes.weights.shape[1]), np.float32)
    cells = np.searchsorted(of_mixes, np.arange(count + 1)), np.ascontiguousarray(columns, np.int64), count
    scratch, hits = np.zeros((workers(), width), np.int32), np.empty((workers(), width + 1), np.int64)
    _read(len(scratch), *matrix, len(matrix.starts) - 1, *mixes, out.shape[1], *cells, scratch, width, hits, out)
    return out


def _pruned(block: Any, keep: int) -> Any:
    block = scipy.sparse.csr_array(block, dtype=np.float32)
    for row in np.flatnonzero(np.diff(block.indptr) > keep):
        values = block.data[block.indptr[row] : block.indptr[row + 1]]
        values[np.argpartition(np.abs(values), -keep)[:-keep]] = 0
    block.eliminate_zeros()
    return block.copy()


class StoredRows(nn.Module):
    """Its size is known only once it is filled, or loaded."""

    starts: Tensor
    columns: Tensor
    values: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, kind in {"starts": torch.int64, "columns": torch.int32, "values": torch.float32}.items():
            self.register_buffer(name, torch.zeros(int(name == "starts"), dtype=kind))
        self.register_load_state_dict_pre_hook(StoredRows._resize_for)

    def _resize_for(self, state: Any, prefix: str, *_: Any) -> None:
        for name in Rows._fields:
            setattr(self, name, getattr(self, name).new_empty(state[prefix + name].shape))

    def fill(
        self, blocks: Iterable[Any], width: int, keep: int, on_bound: Callable[[int], None] = lambda _: None
    ) -> None:
        """From consecutive blocks of rows. Each row keeps its `keep` largest entries, or as many as memory allows."""
        kept: list[Any] = [scipy.sparse.csr_array((0, width), dtype=np.float32)]
        for block in blocks:
            kept.append(_pruned(block, keep))
            if sum(part.nnz for part in kept) > MOST_ENTRIES and keep > (bound := max(1, MOST_ENTRIES // width)):
                on_bound(bound)
                kept, keep = [_pruned(part, bound) for part in kept], bound
        for name, array in Rows.of(scipy.sparse.vstack(kept, format="csr"))._asdict().items():
            setattr(self, name, torch.as_tensor(array).to(getattr(self, name)))

    def rows(self) -> Rows:
        return Rows(*(getattr(self, name).cpu().numpy() for name in Rows._fields))
