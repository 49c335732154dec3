"""FedAli's baselines and controls, each of which changes a few steps of FedAvg.

The clients of FedProto and FedPAC share a prototype for each class: the mean of its features.
"""

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from recbole_ext.config.kinds import NonNegative, Positive
from recbole_ext.federated.strategy import BY_CLIENT, Broadcast, Tensors
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies.fedavg import CLIENTS, SAMPLES, ClientContext, FedAvg, Penalty

MEANS, COUNTS = "class means", "class counts"  # (classes, D) and (classes). A count of 0 means no prototype yet.
_VARIANCE = "feature variance"
_HEAD_RATE, _LEAST_SHARE = 10, 1e-3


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


def class_means(features: Tensor, y: Tensor, classes: int) -> Tensors:
    counts = torch.bincount(y, minlength=classes)
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, y, features)
    return {MEANS: sums / counts.clamp(min=1)[:, None], COUNTS: counts}


class FedProtoSettings(SensingSettings):
    """properties/model/FedProto.yaml has the defaults."""

    prototype_weight: NonNegative


class FedProto(FedAvg):
    """FedProto (Tan et al., AAAI 2022) keeps weights private, and pulls features towards their class's prototype."""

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
        return lambda batch, rows: weight * F.mse_loss(batch, batch.detach().where(unknown[rows], targets[rows]))

    def metadata(self, context: ClientContext) -> Tensors:
        return class_means(self.features(context.x), context.y, len(self.data.classes))

    def combine(self, server: Tensors, metadata: Tensors) -> Tensors:
        counts = metadata[COUNTS].sum(0)
        means = (metadata[MEANS] * metadata[COUNTS][..., None]).sum(0) / counts[:, None]
        seen = counts > 0
        return {MEANS: means.where(seen[:, None], server[MEANS]), COUNTS: counts.where(seen, server[COUNTS])}


def head_shares(summaries: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """(C, W) and (C) to (C, C). Row i minimises a·(diag(v) + D)·a on the simplex; D_jk = (h_i - h_j)·(h_i - h_k)."""
    gram, rows = summaries @ summaries.T, []
    for i in range(len(gram)):
        cost = gram[i, i] - gram[i] - gram[i, :, None] + gram + np.diag(variances)
        values, vectors = np.linalg.eigh(cost / max(cost.max(), 1e-30))
        # Least squares of [root; ones]·a against [zeros; 1], with a >= 0, has that minimum up to scale.
        system = np.vstack([np.sqrt(values.clip(min=0))[:, None] * vectors.T, np.ones(len(gram))])
        shares = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(gram))[0]
        shares[shares < min(_LEAST_SHARE * shares.sum(), shares.max())] = 0
        rows.append(shares / shares.sum())
    return np.stack(rows)


class FedPAC(FedProto):
    """FedPAC (Xu, Tong and Huang, ICLR 2023) also shares the encoder, and gives each client a mixture of all heads."""

    @property
    def _head(self) -> list[str]:
        return [name for name in self.weights if not self.is_shared(name)]

    def is_shared(self, name: str) -> bool:
        return not name.startswith("head.")

    def initial_server(self) -> Tensors:
        heads = {BY_CLIENT + name: torch.stack([self._initial[name]] * self.n_clients) for name in self._head}
        return super().initial_server() | heads

    def starting_weights(self, context: ClientContext) -> Tensors:
        head = {name: context.broadcast.tensors[BY_CLIENT + name][context.client] for name in self._head}
        return super().starting_weights(context) | head

    def fit_new_client(self, broadcast: Broadcast, x: Tensor, y: Tensor, epochs: int, rate: float) -> Tensors:
        """The server has no mixture for a new client, who therefore starts from the mean of the others' heads."""
        server, rows = broadcast.tensors, self.trainable.tolist() or slice(None)  # A coordinator knows no clients.
        heads = {BY_CLIENT + name: server[BY_CLIENT + name][rows].mean(0, keepdim=True) for name in self._head}
        return super().fit_new_client(Broadcast(broadcast.round, server | heads), x, y, epochs, rate)

    def prototypes(self, context: ClientContext) -> Tensors:
        """The client's own class means, until the server has some."""
        return context.broadcast.tensors if context.broadcast.tensors[COUNTS].any() else super().metadata(context)

    def fit(self, context: ClientContext) -> Tensor:
        network, rate, penalty = self.model, self.settings["learning_rate"], self.penalty(context)
        self.train_locally(context, network.head, 1, _HEAD_RATE * rate, None)
        encoder = nn.ModuleList(part for part in network.children() if part is not network.head)
        return self.train_locally(context, encoder, self.settings["local_epochs"], rate, penalty)

    def metadata(self, context: ClientContext) -> Tensors:
        features = self.features(context.x)
        classes = class_means(features, context.y, len(self.data.classes))
        summary = classes[MEANS] * classes[COUNTS][:, None] / len(features)
        variance = (features.square().sum(1).mean() - summary.square().sum()) / len(features)
        return classes | {_VARIANCE: variance} | {name: self.weights[name].clone() for name in self._head}

    def combine(self, server: Tensors, metadata: Tensors) -> Tensors:
        summaries = (metadata[MEANS] * (metadata[COUNTS] / metadata[SAMPLES][:, None])[..., None]).flatten(1)
        shares = torch.from_numpy(head_shares(*(x.cpu().double().numpy() for x in (summaries, metadata[_VARIANCE]))))
        combined = super().combine(server, metadata)
        for name in self._head:
            mixed = torch.tensordot(shares.to(metadata[name]), metadata[name], 1)
            combined[BY_CLIENT + name] = server[BY_CLIENT + name].index_copy(0, metadata[CLIENTS], mixed)
        return combined
