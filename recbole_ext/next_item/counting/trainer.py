"""Fits a counting model in one step, behind the interface of the training loop."""

import time
from pathlib import Path
from typing import Any

import torch

from recbole_ext import distributed
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.errors import InputError
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.models.interface import build_model
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import State, snapshot, write_state
from recbole_ext.runs.schedule import Schedule


class CountingTrainer:
    """A resumed run counts again, so its checkpoint holds only the history."""

    mode = "counting"

    def __init__(self, settings: NextItemSettings, data: Dataset, device: torch.device, progress: Progress) -> None:
        if not (data.parts == Part.TRAIN).any():
            raise InputError(f"{settings['dataset']} has no training events to count.")
        self.settings, self.data, self.device, self.progress = settings, data, device, progress
        self.model: Any = build_model(settings, data, device)
        self.schedule = Schedule(settings, len(data.targets(Part.VALID)) > 0)

    def _validate(self) -> dict[str, float]:
        protocols = [Protocol.of(self.settings, "valid")]
        return evaluate(self.model, self.data, Part.VALID, protocols, self.settings, self.device)[0].metrics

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
