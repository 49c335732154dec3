"""FedProto (Tan et al., AAAI 2022): weights stay private, and clients share each class's mean feature."""

import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.config.kinds import NonNegative
from recbole_ext.federated.messages import Tensors
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies.fedavg import ClientContext, FedAvg, Penalty

MEANS, COUNTS = "class means", "class counts"  # (classes, D) and (classes). A count of 0 means no prototype yet.


def class_means(features: Tensor, y: Tensor, classes: int) -> Tensors:
    counts = torch.bincount(y, minlength=classes)
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, y, features)
    return {MEANS: sums / counts.clamp(min=1)[:, None], COUNTS: counts}


class FedProtoSettings(SensingSettings):
    """properties/model/FedProto.yaml has the defaults."""

    prototype_weight: NonNegative


class FedProto(FedAvg):
    """A penalty keeps a client's features near the shared prototypes of their classes."""

    Settings = FedProtoSettings
    settings: FedProtoSettings
    has_global = False

    def is_shared(self, name: str) -> bool:
        return False

    def initial_server(self) -> Tensors:
        means = torch.zeros(len(self.data.classes), self.settings["hidden_size"], device=self.device)
        return super().initial_server() | {MEANS: means, COUNTS: torch.zeros_like(means[:, 0], dtype=torch.long)}

    def prototypes(self, context: ClientContext) -> Tensors:
        return context.broadcast.tensors

    def penalty(self, context: ClientContext) -> Penalty:
        prototypes, weight = self.prototypes(context), self.settings["prototype_weight"]
        targets, unknown = prototypes[MEANS][context.y], prototypes[COUNTS][context.y, None] == 0
        return lambda features, rows: (
            weight * F.mse_loss(features, features.detach().where(unknown[rows], targets[rows]))
        )

    def metadata(self, context: ClientContext) -> Tensors:
        return class_means(self.features(context.x), context.y, len(self.data.classes))

    def combine(self, server: Tensors, metadata: Tensors) -> Tensors:
        counts = metadata[COUNTS].sum(0)
        means = (metadata[MEANS] * metadata[COUNTS][..., None]).sum(0) / counts[:, None]
        return {
            MEANS: means.where(counts[:, None] > 0, server[MEANS]),
            COUNTS: counts.where(counts > 0, server[COUNTS]),
        }
