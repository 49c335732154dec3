"""What FedAvg and FedRidge share: one network that takes each model's weights in turn, and the scores."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext import registry
from recbole_ext.data.dataset import Split
from recbole_ext.display import csv_text
from recbole_ext.federated.messages import Report, Tensors
from recbole_ext.federated.strategy import Strategy
from recbole_ext.files import write_atomically
from recbole_ext.runs.folder import Run
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.models.network import Network
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies import scoring
from recbole_ext.sensing.task import CONFUSION


class ClassifierStrategy(Strategy):
    """A client reports a confusion matrix for each score."""

    recx_task = registry.SENSING
    has_global = True  # Does the server hold a whole model?
    model: Network
    data: Samples

    def __init__(self, settings: SensingSettings, data: Samples, device: torch.device) -> None:
        self.data, self.settings, self.device = data, settings, device
        self.model = self.build_network().to(device)
        self.weights = self.model.state_dict()  # Views of the network's own tensors.
        self.n_clients, self.n_targets = len(data.client_names), len(data.training_rows())
        self.trainable = np.unique(data.clients[data.training_rows()])

    @abstractmethod
    def build_network(self) -> Network: ...

    def load(self, weights: Tensors) -> None:
        """Puts weights into the network. Names that it does not have are skipped."""
        for name in self.weights.keys() & weights.keys():
            self.weights[name].copy_(weights[name])

    def global_weights(self, server: Tensors) -> Tensors:
        return server

    @abstractmethod
    def weights_of(self, client: int, server: Tensors, private: Tensors) -> Tensors:
        """The model of one of the run's clients."""

    @abstractmethod
    def fit_new_client(
        self, server: Tensors, round_: int, x: Tensor, y: Tensor, epochs: int | None, rate: float | None
    ) -> tuple[Tensors, dict[str, Any]]:
        """The model of a client that joins after the last round with standardised samples `x`, and how it was made."""

    @torch.no_grad()
    def features(self, x: Tensor) -> Tensor:
        """(N, D) without dropout."""
        return torch.cat([self.model.eval().features(part) for part in x.split(self.model.samples_at_once)])

    def tally(self, reports: list[Report]) -> Tensors:
        return scoring.tally(reports)

    def score_tally(self, tally: Tensors) -> dict[str, float]:
        return scoring.scores(tally, self.settings)

    def describe_tally(self, tally: Tensors, part: Split) -> dict[str, Any]:
        return scoring.describe_tally(tally, self.data, self.settings, part)

    def describe(self, reports: list[Report], part: Split) -> dict[str, Any]:
        return scoring.describe(reports, self.data, self.settings, part)

    def details(self, history: list[dict[str, Any]]) -> dict[str, Any]:
        return {"parameters": sum(weight.numel() for weight in self.model.parameters())}

    def save_cases(self, reports: list[Report], run: Run) -> None:
        rows = scoring.confusion_rows(reports, self.data.client_names, self.data.classes)
        write_atomically(run.folder / CONFUSION, csv_text(rows))
