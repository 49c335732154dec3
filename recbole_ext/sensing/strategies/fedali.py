"""FedAli (arXiv 2411.10595): FedAvg, with ALP's local banks clustered into the global ones."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from recbole_ext.config.kinds import Count, Mark, Needs, Number, Share, Size, one_of
from recbole_ext.data.dataset import Split
from recbole_ext.federated.messages import Broadcast, Report, Tensors, Upload, join
from recbole_ext.federated.settings import protections
from recbole_ext.federated.strategy import Reports
from recbole_ext.sensing.models.alp import ALP
from recbole_ext.sensing.settings import SensingSettings
from recbole_ext.sensing.strategies.fedavg import ClientContext, FedAvg
from recbole_ext.sensing.strategies.scoring import scored_matching

_MOST_STEPS, _TOLERANCE = 300, 1e-4
_DISTANCES_AT_ONCE = 2**22
_ALP_OPTIONS = {
    "beta": "alp_beta",
    "decay": "prototype_decay",
    "epsilon": "sinkhorn_epsilon",
    "iterations": "sinkhorn_iterations",
    "fused": "fused_sinkhorn",
    "matching": "matching",
    "update": "bank_update",
    "glu": "use_glu",
    "rescale": "alp_rescale",
    "inference_bank": "inference_bank",
}


def k_means(points: Tensor, start: Tensor) -> Tensor:
    """Lloyd's algorithm on points (N, D) from centres (K, D), with scikit-learn's stopping rule.

    An empty cluster keeps its centre. scikit-learn's KMeans would move it to the farthest point.
    """
    centres, limit = start, _TOLERANCE * points.var(0, correction=0).mean()
    for _ in range(_MOST_STEPS):
        offsets = centres.square().sum(1) / -2
        parts = points.split(max(1, _DISTANCES_AT_ONCE // len(centres)))
        nearest = torch.cat([torch.addmm(offsets, part, centres.T).max(1).indices for part in parts])
        counts = torch.bincount(nearest, minlength=len(centres))[:, None]
        sums = torch.zeros_like(centres).index_add_(0, nearest, points)
        centres, previous = torch.where(counts > 0, sums / counts, centres), centres
        if (centres - previous).square().sum() <= limit:
            break
    return centres


class FedAliSettings(SensingSettings):
    """properties/model/FedAli.yaml describes each of these."""

    prototypes: Annotated[Size, Field(le=65_536)]
    alp_beta: Share
    alp_rescale: bool
    prototype_decay: Share
    matching: Annotated[str, one_of("sinkhorn", "cosine"), Mark.EVALUATION]
    score_matching: Annotated[
        str, one_of("cosine", "sinkhorn"), Mark.EVALUATION, Mark.PROTOCOL, Needs("matching", "sinkhorn")
    ]
    sinkhorn_epsilon: Annotated[Number, Field(ge=0.03)]  # Below that, exp(-cost / epsilon) leaves float32's range.
    sinkhorn_iterations: Annotated[Count, Field(le=1000), Needs("matching", "sinkhorn")]
    fused_sinkhorn: Annotated[bool, Needs("matching", "sinkhorn")]
    bank_update: Annotated[str, one_of("soft", "hard")]
    use_glu: bool
    inference_bank: Annotated[str, one_of("local", "global"), Mark.EVALUATION]
    keep_local_bank: bool
    bank_merge: Annotated[str, one_of("kmeans", "average")]


class FedAli(FedAvg):
    """Clients send their local banks of prototypes beside their weights."""

    Settings = FedAliSettings
    settings: FedAliSettings

    def alignment_layer(self, block: int, width: int) -> ALP:
        options: dict[str, Any] = {option: self.settings.get(key) for option, key in _ALP_OPTIONS.items()}
        options["matching"] = scored_matching(self.settings)
        return ALP(width, max(1, self.settings["prototypes"] >> block), **options)

    @property
    def _banks(self) -> dict[str, str]:
        """Maps each local bank's name to that of its global bank."""
        return {name: name.replace("local_bank", "global_bank") for name in self.weights if name.endswith("local_bank")}

    def is_shared(self, name: str) -> bool:
        return not name.endswith(("local_bank", "global_bank"))

    def initial_server(self) -> Tensors:
        """A clipped change is measured from the global bank, which must then start where the local banks do."""
        clips = protections(self.settings)
        banks = {name: self.initial_weights[local if clips else name].clone() for local, name in self._banks.items()}
        return super().initial_server() | banks

    def initial_private(self) -> Tensors:
        return {name: value for name, value in super().initial_private().items() if not name.endswith("global_bank")}

    def global_weights(self, server: Tensors) -> Tensors:
        return server | {local: server[name] for local, name in self._banks.items()}

    def starting_weights(self, context: ClientContext) -> Tensors:
        keeps_bank = context.round == 1 or self.settings["keep_local_bank"]
        server = context.server
        return context.private | (server if keeps_bank else self.global_weights(server))

    def fit(self, context: ClientContext) -> Tensor:
        """The first round only fills the banks: its prototypes are not yet mixed in."""
        for alp in self.model.alps:
            alp.beta, alp.matching = self.settings["alp_beta"] if context.round > 1 else 0.0, self.settings["matching"]
        loss = super().fit(context)
        for alp in self.model.alps:
            alp.beta, alp.matching = self.settings["alp_beta"], scored_matching(self.settings)
        return loss

    def uploads(self, context: ClientContext) -> Tensors:
        return super().uploads(context) | {name: self.weights[local] for local, name in self._banks.items()}

    def unit_of_change(self, name: str) -> float:
        """A prototype's norm is about the root of its width. Unscaled, the banks would use up nearly the whole clip."""
        return self.weights[name].shape[1] ** 0.5 if name.endswith("global_bank") else 1.0

    def rows(self, upload: Upload) -> Tensors:
        """(C·K, D) for each bank. k-means needs every prototype, and not whose it is."""
        clustered = self._banks.values() if self.settings["bank_merge"] == "kmeans" else ()
        return {name: upload.updates[name].flatten(0, 1) for name in clustered}

    def combine_rows(self, server: Tensors, rows: list[Tensors]) -> Tensors:
        """From the averaged banks. The prototypes are sorted, so that their order of arrival changes no rounding."""
        return {name: k_means(points[points[:, 0].argsort()], server[name]) for name, points in join(rows).items()}

    def report(self, broadcast: Broadcast, clients: np.ndarray, private: Tensors, part: Split) -> Report:
        self.model.match_by(broadcast.options.get("matching") or scored_matching(self.settings))
        return super().report(broadcast, clients, private, part)

    def further_scores(self, test: list[Report], reports: Reports) -> dict[str, Any]:
        """The test scores under each matching."""
        if self.settings["matching"] != "sinkhorn":
            return {}
        scored = self.settings["score_matching"]
        other = "cosine" if scored == "sinkhorn" else "sinkhorn"
        return {f"test_{scored}": self.score(test), f"test_{other}": self.score(reports(Split.TEST, matching=other))}
