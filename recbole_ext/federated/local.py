"""The engine that simulates every client in this process."""

from collections.abc import Iterator

import numpy as np

from recbole_ext.data.dataset import Part
from recbole_ext.federated.messages import Broadcast, Report, Tensors, Upload, finite_rows
from recbole_ext.federated.settings import FederatedSettings
from recbole_ext.federated.strategy import Strategy

_DROPOUT_STREAM = 1


class LocalEngine:
    """Runs clients in batches. Apart from their private state, its memory depends only on `clients_at_once`."""

    def __init__(self, strategy: Strategy, settings: FederatedSettings, hosted: range | None = None) -> None:
        """The engine runs the `hosted` clients, or by default all the strategy's clients."""
        self._strategy, self._settings = strategy, settings
        self._hosted = range(strategy.n_clients) if hosted is None else hosted
        count, initial = len(self._hosted), strategy.initial_private()
        self._private = {name: value.repeat(count, *[1] * value.ndim) for name, value in initial.items()}

    def _batches(self, clients: np.ndarray) -> Iterator[tuple[np.ndarray, Tensors]]:
        for start in range(0, len(clients), size := self._settings["clients_at_once"]):
            some = clients[start : start + size]
            yield some, self.private_of(some)

    def private_of(self, clients: np.ndarray) -> Tensors:
        return {name: value[clients - self._hosted.start] for name, value in self._private.items()}

    def train(self, broadcast: Broadcast, clients: np.ndarray) -> Iterator[Upload]:
        generator = np.random.default_rng([self._settings["seed"], broadcast.round, _DROPOUT_STREAM])
        draws = generator.random(self._strategy.n_clients)
        for some, private in self._batches(clients[draws[clients] >= self._settings["client_dropout"]]):
            upload, trained = self._strategy.train(broadcast, some, private)
            finite = finite_rows(trained, like=upload.loss)  # A client whose step failed keeps its old state.
            for name, value in trained.items():
                self._private[name][upload.clients[finite] - self._hosted.start] = value[finite]
            yield upload

    def report(self, broadcast: Broadcast, part: Part) -> list[Report]:
        trainable = self._strategy.trainable[np.isin(self._strategy.trainable, self._hosted)]
        everyone = np.concatenate([trainable, np.setdiff1d(np.array(self._hosted, np.int64), trainable)])
        return [self._strategy.report(broadcast, some, private, part) for some, private in self._batches(everyone)]

    def keep(self, round_: int) -> None:
        """There is nothing to keep, because a snapshot holds all private state."""

    def snapshot(self) -> Tensors:
        return {name: value.to("cpu", copy=True) for name, value in self._private.items()}

    def restore(self, snapshot: Tensors) -> None:
        for name, value in self._private.items():
            value.copy_(snapshot[name])
