"""What the counting models share: score(a) = bias[a] + Σ_j weight_j x matrix[item_j, a], over a history's items.

The items of a basket share its weight, divided by the root of their number.
"""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from recbole_ext import distributed
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.errors import NoData
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.evaluation.evaluate import asking_for, evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.evaluation.ranking import Asking
from recbole_ext.next_item.models.interface import Model, Scorer, build_model
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.sparse_rows import Mixes, StoredRows, add_sums
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import State, snapshot, write_state
from recbole_ext.runs.schedule import Schedule

_TIE_BREAK = 1e-5  # Among items with no other evidence, the more frequent one comes first.


class CountingModel(StoredRows, Model):
    """A subclass implements `count`, and may change `history_weights`. A run stores the matrix as its weights."""

    pools_baskets = True
    bias: Tensor

    def __init__(self, config: NextItemSettings, dataset: Any) -> None:
        super().__init__()
        self.settings, self.n_items = config, dataset.item_num
        self.register_buffer("bias", torch.zeros(self.n_items))

    def count(self, data: Dataset, progress: Progress) -> tuple[ndarray, Iterable[Any]]:
        """The bias (items), and the matrix as consecutive blocks of rows."""
        return np.zeros(self.n_items), ()

    def choose(self, asking: Asking) -> dict[str, Any]:
        """Replaces its settings that are `auto` by those that are best on validation cases, and returns them."""
        return {}

    def history_weights(self, length: int) -> ndarray:
        """(length) from the latest basket back."""
        return np.zeros(length)

    def entries_per_row(self) -> int:
        return self.n_items

    def fit(self, data: Dataset, progress: Progress) -> None:
        def warn(bound: int) -> None:
            progress.warn(f"To bound its memory, {type(self).__name__} keeps {bound:,} entries for each item.")

        bias, blocks = self.count(data, progress)
        self.fill(blocks, self.n_items, self.entries_per_row(), warn)
        self.bias = torch.as_tensor(bias + _TIE_BREAK * np.log1p(data.train_counts)).to(self.bias)

    def scorer(self) -> Scorer:
        bias, matrix, weights = self.bias.cpu().numpy(), self.rows(), np.zeros((1, 1), np.float32)

        def scores(batch: Batch) -> Tensor:
            nonlocal weights
            if (most := batch.depths.max()) >= len(weights):
                by_length = [np.pad(self.history_weights(n), (0, most - n)) for n in range(1, most + 1)]
                weights = np.array([np.zeros(most), *by_length], np.float32)
            rows, items, back, _, sizes = batch.recent
            mixes = Mixes.of(rows, items, weights[batch.depths[rows], back] / np.sqrt(sizes), len(batch.at))
            return batch.layout.tensor(add_sums(np.tile(bias, (len(batch.at), 1)), matrix, mixes))

        return scores


class CountingTrainer:
    """A resumed run counts again, so its checkpoint holds only the history."""

    mode = "counting"

    def __init__(self, settings: NextItemSettings, data: Dataset, device: torch.device, progress: Progress) -> None:
        if not data.train_counts.any():
            raise NoData(f"{settings['dataset']} has no training events to count.")
        self.settings, self.data, self.device, self.progress = settings, data, device, progress
        self.model: Any = build_model(settings, data, device)
        self.schedule = Schedule(settings, len(data.targets(Split.VALID)) > 0)
        self.chosen: dict[str, Any] = {}  # The settings that validation has chosen.

    def _validate(self) -> dict[str, float]:
        protocols = [Protocol.of(self.settings, "valid")]
        return evaluate(self.model, self.data, Split.VALID, protocols, self.settings, self.device)[0].metrics

    def fit(self, last_file: Path, best_file: Path | None = None) -> State:
        started = time.perf_counter()
        self.model.fit(self.data, self.progress)
        self.chosen = self.model.choose(asking_for(self.model, self.data, Split.VALID, self.settings, self.device))
        entry: dict[str, Any] = {"step": 1, "loss": None, "train_seconds": round(time.perf_counter() - started, 4)}
        entry["valid"] = self.schedule.validation(1, self._validate)
        self.progress.note(f"Counted in {entry['train_seconds']:.1f} s.")
        if best_file:  # A refit is no part of the history.
            distributed.on_rank_zero(lambda: write_state(last_file, {}, State([entry], 1)))
            self.progress.step(entry)
        return State([entry], 1, snapshot(self.model))
