"""The local engine on several processes, for strategies that compute their clients one by one.

One client's operations are too small for several threads, but clients are independent. A worker builds the strategy
once, and then gets a few clients at a time with their private state. The results are added in the clients' order.
"""

import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from typing import Any

import numpy as np
import psutil
import torch

from recbole_ext import machine
from recbole_ext.data.dataset import Split
from recbole_ext.errors import ProcessFailed
from recbole_ext.federated.messages import Broadcast, Report, Tensors, Totals
from recbole_ext.federated.rounds import LocalEngine
from recbole_ext.federated.settings import FederatedSettings
from recbole_ext.federated.strategy import Strategy
from recbole_ext.tasks import users_classes
from recbole_ext.user_models import importing

_LEAST_TARGETS = 2000  # With fewer training examples, starting the workers takes longer than they save.
_CLIENTS_IN_A_TASK = 4
_strategy: Strategy  # In a worker.


def worker_count(strategy: Strategy, settings: FederatedSettings, device: torch.device) -> int:
    """One for each thread, as far as the clients and the free memory allow. 1 means that there are none."""
    in_script = any(name.startswith("__main__") for name in users_classes(settings).values())
    if not strategy.one_by_one or device.type != "cpu" or strategy.n_targets < _LEAST_TARGETS or in_script:
        return 1
    size = psutil.Process().memory_info().rss
    free = min(psutil.virtual_memory().available, machine.memory_limit() - size)
    return max(1, min(torch.get_num_threads(), len(strategy.trainable) // _CLIENTS_IN_A_TASK, free // (2 * size)))


def _arrays(tensors: Tensors) -> dict[str, np.ndarray]:
    """Pickling a tensor takes ten times as long."""
    return {name: value.numpy() for name, value in tensors.items()}


def _tensors(arrays: dict[str, np.ndarray]) -> Tensors:
    return {name: torch.from_numpy(value) for name, value in arrays.items()}


def _start(parent: int, folders: list[str], build: Callable[[], Strategy]) -> None:
    global _strategy
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    machine.end_with(parent)
    machine.prepare_for_training()
    sys.path += folders
    _strategy = build()


def _work(settings: Any, broadcast: Broadcast, clients: np.ndarray, private: Any, part: Split | None) -> Any:
    """Without a `part` to report on, the clients train."""
    broadcast = Broadcast(broadcast.round, _tensors(broadcast.tensors), broadcast.options)  # type: ignore[arg-type]
    with machine.kernels_of(settings):
        if part is not None:
            return _arrays(_strategy.report(broadcast, clients, _tensors(private), part).values)
        trained = _strategy.train(broadcast, clients, _tensors(private), totals := Totals())
    return _arrays(trained), _arrays(totals.sums), list(map(_arrays, totals.rows))


class WorkerEngine(LocalEngine):
    """`close` it when the work is done."""

    def __init__(
        self, strategy: Strategy, settings: FederatedSettings, count: int, build: Callable[[], Strategy]
    ) -> None:
        """`build` makes the same strategy in another process."""
        import loky  # Its workers do not run the user's script again, as those of `multiprocessing` would.

        super().__init__(strategy, settings | {"clients_at_once": _CLIENTS_IN_A_TASK})
        folders = [str(importing.folder_of(name)) for name in users_classes(settings).values()]
        threads, self._count = str(max(1, torch.get_num_threads() // count)), count
        variables = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), threads)
        self._pool = loky.ProcessPoolExecutor(
            count, initializer=_start, initargs=(os.getpid(), folders, build), env=variables
        )

    def _results(
        self, broadcast: Broadcast, clients: np.ndarray, part: Split | None
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Only a few tasks wait at a time, since each holds a copy of its clients' state."""
        sent = Broadcast(broadcast.round, _arrays(broadcast.tensors), broadcast.options)  # type: ignore[arg-type]
        waiting, kernels = deque[Any](), {"kernels": self._settings["kernels"]}
        try:
            for batch, private in self._batches(clients):
                waiting.append((batch, self._pool.submit(_work, kernels, sent, batch, _arrays(private), part)))
                if len(waiting) > 2 * self._count:
                    yield waiting[0][0], waiting.popleft()[1].result()
            yield from ((batch, task.result()) for batch, task in waiting)
        except BrokenExecutor as error:
            advice = "Go on with `recx train --resume`. With OMP_NUM_THREADS=1, a new run starts no workers."
            raise ProcessFailed("A worker process ended, perhaps for lack of memory.", advice) from error

    def _train(self, broadcast: Broadcast, clients: np.ndarray, totals: Totals) -> Iterator[tuple[np.ndarray, Tensors]]:
        for batch, (trained, sums, rows) in self._results(broadcast, clients, None):
            totals.add(_tensors(sums))
            totals.rows += map(_tensors, rows)
            yield batch, _tensors(trained)

    def _report(self, broadcast: Broadcast, clients: np.ndarray, part: Split) -> list[Report]:
        return [Report(_tensors(values)) for _, values in self._results(broadcast, clients, part)]

    def peak_memory_mb(self) -> float:
        """Of this process and its workers, which are alike."""
        return round(machine.peak_memory_mb() + self._count * self._pool.submit(machine.peak_memory_mb).result(), 1)

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)
