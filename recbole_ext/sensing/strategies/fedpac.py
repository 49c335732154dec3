"""FedPAC (Xu, Tong and Huang, ICLR 2023): FedProto's penalty on a shared encoder, with a personal head."""

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor, nn

from recbole_ext.federated.messages import BY_CLIENT, Tensors
from recbole_ext.sensing.strategies.averaging import CLIENTS, SAMPLES
from recbole_ext.sensing.strategies.fedavg import ClientContext
from recbole_ext.sensing.strategies.fedproto import COUNTS, MEANS, FedProto, class_means

_VARIANCE = "feature variance"
_HEAD_RATE, _LEAST_SHARE = 10, 1e-3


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
    """The server gives each client a convex combination of all the clients' heads."""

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
        return super().combine(server, metadata) | {
            BY_CLIENT + name: server[BY_CLIENT + name].index_copy(
                0, metadata[CLIENTS], torch.tensordot(shares.to(metadata[name]), metadata[name], 1)
            )
            for name in self._head
        }
