"""The models that a sensing run holds: the global one, and each client's."""

from typing import Any

import numpy as np
import safetensors.torch
import torch

from recbole_ext.federated.messages import select
from recbole_ext.runs.checkpoint import Weights, section
from recbole_ext.runs.folder import Run, reading
from recbole_ext.runs.integrity import explaining
from recbole_ext.sensing import scoring, task
from recbole_ext.sensing.added_clients import AddedClient
from recbole_ext.sensing.network import Network
from recbole_ext.sensing.overlaps import repeats
from recbole_ext.sensing.samples import Samples


class RunModels:
    """A run's best weights, and one network that takes each model's weights in turn."""

    def __init__(
        self, run: Run, settings: Any, data: Samples, added: dict[str, AddedClient], device: torch.device
    ) -> None:
        self.run, self.settings, self.data, self.added, self.device = run, settings, data, added, device
        with torch.random.fork_rng(devices=[]):
            self._strategy = task.strategy(settings, data, device)
        with reading(run.best_file):
            stored = safetensors.torch.load_file(run.best_file)
        self.server, self._private = section(stored, "server/"), section(stored, "clients/")
        self.has_global: bool = self._strategy.has_global
        self.trained_clients = [name for name, held in zip(data.client_names, data.unseen, strict=True) if not held]

    def network_with(self, weights: Weights) -> Network:
        self._strategy.load(weights)
        return self._strategy.model.eval()

    def network(self, client: str | None) -> Network:
        """The client's model, or the global one. It is valid until the next call."""
        strategy = self._strategy
        if client in self.added:
            return self.network_with(self.added[client].weights)
        with explaining(self.run.best_file):
            if client is None:
                return self.network_with(strategy.global_weights(self.server))
            own = select(self._private, self.data.client_names.index(client))
            return self.network_with(strategy.client_weights(self.server, own))

    def confusion(self, network: Network, data: Samples, rows: np.ndarray) -> np.ndarray:
        return scoring.confusion_of(network, data, rows, self.settings["eval_seed"])

    def trained_on(self, x: np.ndarray, *, added: bool) -> np.ndarray:
        """(N) which samples repeat training samples of the federation or, with `added`, of an added client too."""
        sets = [self.data, *(client.data for client in self.added.values() if added)]
        return np.any([repeats(x, data.x, data.training_rows()) for data in sets], axis=0)
