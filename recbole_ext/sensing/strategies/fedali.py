"""FedAli (arXiv 2411.10595): FedAvg, with ALP's local banks clustered into the global ones."""

import torch
from torch import Tensor

from recbole_ext.federated.messages import Tensors
from recbole_ext.sensing.kmeans import k_means
from recbole_ext.sensing.strategies.averaging import SAMPLES
from recbole_ext.sensing.strategies.fedavg import ClientContext, FedAvg


class FedAli(FedAvg):
    @property
    def _banks(self) -> dict[str, str]:
        """From each local bank's name to that of its global bank."""
        return {name: name.replace("local_bank", "global_bank") for name in self.weights if name.endswith("local_bank")}

    def is_shared(self, name: str) -> bool:
        return not name.endswith("_bank")

    def initial_server(self) -> Tensors:
        return super().initial_server() | {name: self._initial[name] for name in self._banks.values()}

    def initial_private(self) -> Tensors:
        return {name: value for name, value in super().initial_private().items() if not name.endswith("global_bank")}

    def global_weights(self, server: Tensors) -> Tensors:
        return server | {local: server[name] for local, name in self._banks.items()}

    def starting_weights(self, context: ClientContext) -> Tensors:
        keeps_bank = context.broadcast.round == 1 or self.settings["keep_local_bank"]
        return context.private | (
            context.broadcast.tensors if keeps_bank else self.global_weights(context.broadcast.tensors)
        )

    def fit(self, context: ClientContext) -> Tensor:
        """The first round only fills the banks: its prototypes are not yet mixed in."""
        for alp in self.network.alps:
            alp.beta = self.settings["alp_beta"] if context.broadcast.round > 1 else 0.0
        loss = super().fit(context)
        for alp in self.network.alps:
            alp.beta = self.settings["alp_beta"]
        return loss

    def metadata(self, context: ClientContext) -> Tensors:
        return {name: self.weights[name].clone() for name in self._banks}

    def combine(self, server: Tensors, metadata: Tensors) -> Tensors:
        shares, merged = metadata[SAMPLES] / metadata[SAMPLES].sum(), {}
        for local, name in self._banks.items():
            mean = torch.tensordot(shares, metadata[local], 1)
            merged[name] = (
                k_means(metadata[local].flatten(0, 1), mean) if self.settings["bank_merge"] == "kmeans" else mean
            )
        return merged
