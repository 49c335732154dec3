"""FedAli's baselines and controls, each of which changes a few steps of FedAvg.

The clients of FedProto and FedPAC share a prototype for each class: the mean of its features.
"""

from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

from recbole_ext.config.kinds import NonNegative, Positive
from recbole_ext.federated.messages import BY_CLIENT, Tensors, Upload, join, select
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies.fedavg import SAMPLES, ClientContext, FedAvg, Penalty

MEANS, COUNTS = "class means", "class counts"  # (classes, D) and (classes). A count of 0 means no prototype yet.
_SUMS, _VARIANCE, _CLIENTS, _CONTROL = "class sums", "feature variance", "clients", "control of "
_HEAD_RATE, _LEAST_SHARE = 10, 1e-3


def proximal_term(model: nn.Module, mu: float) -> Penalty:
    """μ / 2 times the squared distance from the weights that the model has now."""
    weights = list(model.parameters())
    anchor = parameters_to_vector(weights).detach()
    return lambda features, rows: mu / 2 * (parameters_to_vector(weights) - anchor).square().sum()


class FedProxSettings(SensingSettings):
    """properties/model/FedProx.yaml and Ditto.yaml have the defaults."""

    proximal_weight: NonNegative


class FedProx(FedAvg):
    """FedProx (Li et al., MLSys 2020) adds a proximal term: the squared distance from the server's weights."""

    Settings = FedProxSettings
    settings: FedProxSettings

    def penalty(self, context: ClientContext) -> Penalty:
        return proximal_term(self.model, self.settings["proximal_weight"])


class Ditto(FedAvg):
    """Ditto (Li et al., ICML 2021) is FedAvg, and each client also trains a personal model near the server's."""

    Settings = FedProxSettings
    settings: FedProxSettings

    def remember(self, context: ClientContext) -> Tensors:
        self.load(context.server)
        penalty = proximal_term(self.model, self.settings["proximal_weight"])
        self.load(self.client_weights(context.server, context.private))
        self.train_locally(context, penalty)
        return self.weights


class SCAFFOLD(FedAvg):
    """SCAFFOLD (Karimireddy et al., ICML 2020) corrects each gradient by the server's control minus the client's.

    A client's control is the mean of its last round's uncorrected gradients. Under SGD this is the paper's option II,
    and it holds under Adam too. The server's is the mean of all clients' controls, by their numbers of samples.
    """

    def _zeros(self) -> Tensors:
        return {_CONTROL + name: torch.zeros_like(value) for name, value in self.parameters.items()}

    def initial_server(self) -> Tensors:
        return super().initial_server() | self._zeros()

    def initial_private(self) -> Tensors:
        return super().initial_private() | self._zeros()

    def fit_new_client(self, server: Tensors, *arguments: Any) -> tuple[Tensors, dict[str, Any]]:
        """It trains alone, so there is no drift from the others to correct."""
        return super().fit_new_client(server | self._zeros(), *arguments)

    def fit(self, context: ClientContext) -> Tensor:
        self._control, self._steps = self._zeros(), 0
        return super().fit(context)

    def before_step(self, context: ClientContext) -> None:
        self._steps += 1
        for name, value in self.parameters.items():
            if value.grad is not None:
                self._control[key := _CONTROL + name].lerp_(value.grad, 1 / self._steps)
                value.grad += context.server[key] - context.private[key]

    def summands(self, context: ClientContext) -> Tensors:
        return {key: len(context.y) * (value - context.private[key]) for key, value in self._control.items()}

    def remember(self, context: ClientContext) -> Tensors:
        return self.weights | self._control

    def combine(self, server: Tensors, sums: Tensors) -> Tensors:
        return {key: server[key] + sums[key] / self.n_targets for key in self._zeros()}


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
        self.load(self.client_weights(context.server, context.private))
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


def class_sums(features: Tensor, y: Tensor, classes: int) -> Tensors:
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, y, features)
    return {_SUMS: sums, COUNTS: torch.bincount(y, minlength=classes)}


def _means(sums: Tensors) -> Tensors:
    return {MEANS: sums[_SUMS] / sums[COUNTS].clamp(min=1)[:, None], COUNTS: sums[COUNTS]}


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
        means = torch.zeros(len(self.data.classes), self.model.width, device=self.device)
        return super().initial_server() | {MEANS: means, COUNTS: torch.zeros_like(means[:, 0], dtype=torch.long)}

    def prototypes(self, context: ClientContext) -> Tensors:
        return context.server

    def penalty(self, context: ClientContext) -> Penalty:
        prototypes, weight = self.prototypes(context), self.settings["prototype_weight"]
        targets, unknown = prototypes[MEANS][context.y], prototypes[COUNTS][context.y, None] == 0
        return lambda batch, rows: weight * F.mse_loss(batch, batch.detach().where(unknown[rows], targets[rows]))

    def summands(self, context: ClientContext) -> Tensors:
        return class_sums(self.features(context.x), context.y, len(self.data.classes))

    def combine(self, server: Tensors, sums: Tensors) -> Tensors:
        new, seen = _means(sums), sums[COUNTS] > 0
        return {MEANS: new[MEANS].where(seen[:, None], server[MEANS]), COUNTS: new[COUNTS].where(seen, server[COUNTS])}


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

    not_at_sites = "its server needs each client's own head and class means. Try FedPer or FedProto"

    @property
    def _head(self) -> list[str]:
        return [name for name in self.weights if not self.is_shared(name)]

    def is_shared(self, name: str) -> bool:
        return not name.startswith("head.")

    def initial_server(self) -> Tensors:
        heads = {BY_CLIENT + name: torch.stack([self.initial_weights[name]] * self.n_clients) for name in self._head}
        return super().initial_server() | heads

    def starting_weights(self, context: ClientContext) -> Tensors:
        head = {name: context.server[BY_CLIENT + name][context.client] for name in self._head}
        return super().starting_weights(context) | head

    def fit_new_client(self, server: Tensors, *arguments: Any) -> tuple[Tensors, dict[str, Any]]:
        """The server has no mixture for a new client, who therefore starts from the mean of the others' heads."""
        rows = self.trainable.tolist() or slice(None)  # A coordinator knows no clients.
        heads = {BY_CLIENT + name: server[BY_CLIENT + name][rows].mean(0, keepdim=True) for name in self._head}
        return super().fit_new_client(server | heads, *arguments)

    def prototypes(self, context: ClientContext) -> Tensors:
        """The client's own class means, until the server has some."""
        return context.server if context.server[COUNTS].any() else _means(super().summands(context))

    def fit(self, context: ClientContext) -> Tensor:
        """The head learns faster than the encoder. Beside the encoder's SGD, its Adam is fast enough already."""
        network, penalty = self.model, self.penalty(context)
        self.train_locally(
            context, part=network.head, epochs=1, speed=1 if self.settings["server_adam"] else _HEAD_RATE
        )
        encoder = nn.ModuleList(part for part in network.children() if part is not network.head)
        return self.train_locally(context, penalty, part=encoder)

    def summands(self, context: ClientContext) -> Tensors:
        features = self.features(context.x)
        classes = class_sums(features, context.y, len(self.data.classes))
        variance = (features.square().sum(1).mean() - (classes[_SUMS] / len(features)).square().sum()) / len(features)
        return classes | {_VARIANCE: variance} | {name: self.weights[name] for name in self._head}

    def rows(self, upload: Upload) -> Tensors:
        return upload.metadata | {_CLIENTS: upload.clients}

    def combine_rows(self, server: Tensors, rows: list[Tensors]) -> Tensors:
        each = select(everyone := join(rows), everyone[_CLIENTS].argsort())  # Not in the order of their arrival.
        summaries = (each[_SUMS] / each[SAMPLES][:, None, None]).flatten(1)
        shares = torch.from_numpy(head_shares(*(x.cpu().double().numpy() for x in (summaries, each[_VARIANCE]))))
        mixed = {name: torch.tensordot(shares.to(each[name]), each[name], 1) for name in self._head}
        return {
            BY_CLIENT + name: server[BY_CLIENT + name].index_copy(0, each[_CLIENTS], x) for name, x in mixed.items()
        }
