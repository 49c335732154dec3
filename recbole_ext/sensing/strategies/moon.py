"""MOON (Li, He and Song, CVPR 2021): features are drawn to the server model's, and from the client's last ones."""

import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.config.kinds import NonNegative, Positive
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies.fedavg import ClientContext, FedAvg, Penalty


def contrast(features: Tensor, of_server: Tensor, previous: Tensor, temperature: float) -> Tensor:
    """(B, D) three times to the mean loss of telling the server's features from the previous ones."""
    margin = torch.cosine_similarity(features, of_server) - torch.cosine_similarity(features, previous)
    return -F.logsigmoid(margin / temperature).mean()


class MOONSettings(SensingSettings):
    """properties/model/MOON.yaml has the defaults."""

    contrast_weight: NonNegative
    temperature: Positive


class MOON(FedAvg):
    """FedAvg with a model-contrastive loss."""

    Settings = MOONSettings
    settings: MOONSettings

    def penalty(self, context: ClientContext) -> Penalty:
        self.load(self.client_weights(context.broadcast.tensors, context.private))
        previous = self.features(context.x)
        self.load(self.starting_weights(context))
        of_server, mu, tau = self.features(context.x), self.settings["contrast_weight"], self.settings["temperature"]
        return lambda features, rows: mu * contrast(features, of_server[rows], previous[rows], tau)
