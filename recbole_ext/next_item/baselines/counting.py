"""What the counting models share: score(a) = bias[a] + Σ_j weight_j x matrix[item_j, a], over a history's items."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy import ndarray
from torch import Tensor

from recbole_ext import distributed
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.errors import NoData
from recbole_ext.machine import uses_kernels
from recbole_ext.next_item.batches import Batch, groups
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.models.interface import Model, Scorer, build_model
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.cpu.kernel import Floats, Ints, Longs, kernel, workers
from recbole_ext.ops.layout import on_host, ranges
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import State, snapshot, write_state
from recbole_ext.runs.schedule import Schedule

MOST_ENTRIES = 2**25  # Of the matrix, in 8 bytes each. Past that, each row keeps its largest entries.
_ENTRIES_AT_ONCE = 2**22
_TIE_BREAK = 1e-5  # Among items with no other evidence, the more frequent one comes first.


def training_events(data: Dataset) -> ndarray:
    """A mask. It has the events of every type, also where only some types are targets."""
    return data.in_training() & (data.items > 0)


def row_blocks(costs: ndarray) -> Iterator[slice]:
    """Runs of rows that make a bounded number of entries, of which each row makes at most its cost."""
    return groups(np.maximum(costs, 1), _ENTRIES_AT_ONCE)


def _pruned(block: Any, keep: int) -> Any:
    block = scipy.sparse.csr_array(block, dtype=np.float32)
    for row in np.flatnonzero(np.diff(block.indptr) > keep):
        values = block.data[block.indptr[row] : block.indptr[row + 1]]
        values[np.argpartition(np.abs(values), -keep)[:-keep]] = 0
    block.eliminate_zeros()
    return block.copy()


@kernel
def _add_rows(
    worker: int,
    workers: int,
    starts: Longs,
    columns: Ints,
    values: Floats,
    known: int,
    items: Longs,
    at: Longs,
    lengths: Longs,
    weights: Floats,
    most: int,
    out: Floats,
    rows: int,
    n_items: int,
) -> None:
    """`weights` (most + 1, most) has, for each length of history, the weights of its items from the latest back."""
    for row in range(worker, rows, workers):
        scores = out + row * n_items
        for back in range(lengths[row]):
            item, weight = items[at[row] - back], weights[lengths[row] * most + back]
            if weight > 1e-7 and item < known:  # A new item has no row.
                for entry in range(starts[item], starts[item + 1]):
                    scores[columns[entry]] += weight * values[entry]


def _reference_add_rows(starts: ndarray, columns: ndarray, values: ndarray, *histories: Any) -> None:
    known, items, at, lengths, weights, _, out, rows, n_items = histories
    row, back = np.repeat(np.arange(rows), lengths), ranges(np.zeros_like(lengths), lengths)
    weighted = scipy.sparse.csr_array((weights[lengths[row], back], (row, items[at[row] - back])), (rows, n_items))
    out += (weighted[:, :known] @ scipy.sparse.csr_array((values, columns, starts), (known, n_items))).toarray()


class CountingModel(Model):
    """A subclass implements `count`, and may change `history_weights`. A run stores the matrix as its weights."""

    bias: Tensor
    starts: Tensor
    columns: Tensor
    values: Tensor

    def __init__(self, config: NextItemSettings, dataset: Any) -> None:
        super().__init__()
        self.settings, self.n_items = config, dataset.item_num
        self.register_buffer("bias", torch.zeros(self.n_items))
        for name, kind in {"starts": torch.int64, "columns": torch.int32, "values": torch.float32}.items():
            self.register_buffer(name, torch.zeros(0, dtype=kind))
        self.register_load_state_dict_pre_hook(CountingModel._resize_for)

    def count(self, data: Dataset, progress: Progress) -> tuple[ndarray, Iterable[Any]]:
        """The bias (items), and the matrix as consecutive blocks of rows."""
        raise NotImplementedError

    def history_weights(self, length: int) -> ndarray:
        """(length) from the latest item back."""
        return np.zeros(length)

    def entries_per_row(self) -> int:
        return self.n_items

    def fit(self, data: Dataset, progress: Progress) -> None:
        bias, blocks = self.count(data, progress)
        kept: list[Any] = [scipy.sparse.csr_array((0, self.n_items), dtype=np.float32)]
        keep = self.entries_per_row()
        for block in blocks:
            kept.append(_pruned(block, keep))
            if sum(part.nnz for part in kept) > MOST_ENTRIES and keep > (bound := max(1, MOST_ENTRIES // self.n_items)):
                progress.warn(f"To bound its memory, {type(self).__name__} keeps {bound:,} entries for each item.")
                kept, keep = [_pruned(part, bound) for part in kept], bound
        matrix, counts = scipy.sparse.vstack(kept, format="csr"), np.log1p(data.train_counts)
        arrays = {"starts": matrix.indptr, "columns": matrix.indices, "values": matrix.data}
        for name, array in (arrays | {"bias": bias + _TIE_BREAK * counts}).items():
            setattr(self, name, torch.as_tensor(array).to(getattr(self, name)))

    def _resize_for(self, state: Any, prefix: str, *_: Any) -> None:
        """The matrix's size is known only once it is fitted. An item that was added since scores as padding does."""
        for name in ("starts", "columns", "values"):
            setattr(self, name, getattr(self, name).new_empty(state[prefix + name].shape))
        bias = state[prefix + "bias"]
        state[prefix + "bias"] = torch.cat([bias, bias[:1].expand(self.n_items - len(bias))])

    def scorer(self) -> Scorer:
        bias, *matrix = (x.cpu().numpy() for x in (self.bias, self.starts, self.columns, self.values))
        weights = np.zeros((1, 1), np.float32)

        def scores(batch: Batch) -> Tensor:
            nonlocal weights
            layout, at = batch.layout, on_host(batch.at)
            lengths = at - layout.offsets[np.searchsorted(layout.offsets, at, side="right") - 1] + 1
            if (most := lengths.max()) >= len(weights):
                rows = [np.pad(self.history_weights(n), (0, most - n)) for n in range(1, most + 1)]
                weights = np.array([np.zeros(most), *rows], np.float32)
            out, histories = np.tile(bias, (len(at), 1)), (np.ascontiguousarray(on_host(batch.items)), at, lengths)
            add_rows = partial(_add_rows, workers()) if uses_kernels() else _reference_add_rows
            add_rows(*matrix, len(matrix[0]) - 1, *histories, weights, weights.shape[1], out, *out.shape)
            return layout.tensor(out)

        return scores


class CountingTrainer:
    """A resumed run counts again, so its checkpoint holds only the history."""

    mode = "counting"

    def __init__(self, settings: NextItemSettings, data: Dataset, device: torch.device, progress: Progress) -> None:
        if not (data.parts == Split.TRAIN).any():
            raise NoData(f"{settings['dataset']} has no training events to count.")
        self.settings, self.data, self.device, self.progress = settings, data, device, progress
        self.model: Any = build_model(settings, data, device)
        self.schedule = Schedule(settings, len(data.targets(Split.VALID)) > 0)

    def _validate(self) -> dict[str, float]:
        protocols = [Protocol.of(self.settings, "valid")]
        return evaluate(self.model, self.data, Split.VALID, protocols, self.settings, self.device)[0].metrics

    def fit(self, last_file: Path, best_file: Path | None = None) -> State:
        started = time.perf_counter()
        self.model.fit(self.data, self.progress)
        entry: dict[str, Any] = {"step": 1, "loss": None, "train_seconds": round(time.perf_counter() - started, 4)}
        entry["valid"] = self.schedule.validation(1, self._validate)
        self.progress.note(f"Counted in {entry['train_seconds']:.1f} s.")
        if best_file:  # A refit is no part of the history.
            distributed.on_rank_zero(lambda: write_state(last_file, {}, State([entry], 1)))
            self.progress.step(entry)
        return State([entry], 1, snapshot(self.model))
