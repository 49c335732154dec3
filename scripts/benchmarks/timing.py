"""Clocks, fresh processes and samples of work."""

import math
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch

from recbole_ext.next_item.training.loop import Trainer


def seconds(work: Callable[[], object], repeats: int = 1, budget: float = math.inf) -> float:
    """The fastest of some calls, each with the work that it queued on a GPU. None starts after `budget` seconds."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < budget:
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def figure(value: float) -> str:
    """To at least three digits."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


class SampledEpochs:
    """Epochs on the first of a trainer's shuffled windows."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._epoch = trainer, 0
        self._windows = trainer.epochs.windows[np.random.default_rng(0).permutation(len(trainer.epochs.windows))]
        self._totals = self._windows.n_targets.cumsum()
        self.targets = int(self._totals[-1])

    def train(self, targets: int) -> int:
        """On about so many targets. Returns how many."""
        self._trainer.epochs.windows = self._windows[: max(1, int(self._totals.searchsorted(targets, "right")))]
        self._epoch += 1
        self._trainer.train_epoch(self._epoch)
        return int(self._trainer.epochs.windows.n_targets.sum())
