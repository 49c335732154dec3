"""The control with no federation: one client trains on everyone's samples, and a round is one epoch."""

import numpy as np

from recbole_ext.config.settings import Settings
from recbole_ext.federated.messages import Tensors
from recbole_ext.sensing.network import Network
from recbole_ext.sensing.samples import Samples
from recbole_ext.sensing.strategies.fedavg import FedAvg


class Centralised(FedAvg):
    def __init__(self, network: Network, data: Samples, settings: Settings) -> None:
        super().__init__(network, data, settings | {"local_epochs": 1})
        self.trainable = self.trainable[:1]

    def training_rows(self, client: int) -> np.ndarray:
        return self.data.training_rows()

    def initial_private(self) -> Tensors:
        return {}
