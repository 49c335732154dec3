"""The baselines and controls that change one step of FedAvg."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from recbole_ext.config.kinds import NonNegative, Positive
from recbole_ext.federated.messages import Tensors
from recbole_ext.sensing.samples import Samples
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies.fedavg import ClientContext, FedAvg, Penalty


class FedProxSettings(SensingSettings):
    """properties/model/FedProx.yaml has the defaults."""

    proximal_weight: NonNegative


class FedProx(FedAvg):
    """FedProx (Li et al., MLSys 2020) adds a proximal term: the squared distance from the server's weights."""

    Settings = FedProxSettings
    settings: FedProxSettings

    def penalty(self, context: ClientContext) -> Penalty:
        weights, mu = list(self.model.parameters()), self.settings["proximal_weight"]
        server = parameters_to_vector(weights).detach()
        return lambda features, rows: mu / 2 * (parameters_to_vector(weights) - server).square().sum()


def contrast(features: Tensor, of_server: Tensor, previous: Tensor, temperature: float) -> Tensor:
    """The model-contrastive loss of features (B, D). The server's are the positives, the previous the negatives."""
    margin = torch.cosine_similarity(features, of_server) - torch.cosine_similarity(features, previous)
    return -F.logsigmoid(margin / temperature).mean()


class MOONSettings(SensingSettings):
    """properties/model/MOON.yaml has the defaults."""

    contrast_weight: NonNegative
    temperature: Positive


class MOON(FedAvg):
    """MOON (Li, He and Song, CVPR 2021) pulls features towards the server model's, and away from the client's last."""

    Settings = MOONSettings
    settings: MOONSettings

    def penalty(self, context: ClientContext) -> Penalty:
        self.load(self.client_weights(context.broadcast.tensors, context.private))
        previous = self.features(context.x)
        self.load(self.starting_weights(context))
        of_server, mu, tau = self.features(context.x), self.settings["contrast_weight"], self.settings["temperature"]
        return lambda features, rows: mu * contrast(features, of_server[rows], previous[rows], tau)


class FedPer(FedAvg):
    """FedPer (Arivazhagan et al., arXiv 1912.00818) averages the encoder, and the head stays private."""

    has_global = False

    def is_shared(self, name: str) -> bool:
        return not name.startswith("head.")


class LocalOnly(FedAvg):
    """The control with no communication, which is a lower bound: clients share only their initial weights."""

    has_global = False

    def is_shared(self, name: str) -> bool:
        return False


class Centralised(FedAvg):
    """The control with no federation, which is an upper bound: one client trains on all samples, one epoch a round."""

    def __init__(self, settings: SensingSettings, data: Samples, device: torch.device) -> None:
        super().__init__(settings | {"local_epochs": 1}, data, device)
        self.trainable = self.trainable[:1]

    def training_rows(self, client: int) -> np.ndarray:
        return self.data.training_rows()

    def initial_private(self) -> Tensors:
        return {}
