"""The control with no federation: one client trains on everyone's samples, and a round is one epoch."""

import numpy as np
import torch

from recbole_ext.federated.messages import Tensors
from recbole_ext.sensing.samples import Samples
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies.fedavg import FedAvg


class Centralised(FedAvg):
    """An upper bound for the federated strategies."""

    def __init__(self, settings: SensingSettings, data: Samples, device: torch.device) -> None:
        super().__init__(settings | {"local_epochs": 1}, data, device)
        self.trainable = self.trainable[:1]

    def training_rows(self, client: int) -> np.ndarray:
        return self.data.training_rows()

    def initial_private(self) -> Tensors:
        return {}
