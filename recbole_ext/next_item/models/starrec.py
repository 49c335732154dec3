"""STAR-Rec (arXiv 2505.03484): attention beside Mamba, a learned mix of the two, then experts.

docs/models.md lists where this departs from the authors' code, and why.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from recbole_ext.config.kinds import Needs, NonNegative, Size, Unless, one_of
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.models.interface import Loss
from recbole_ext.next_item.models.layers.experts import Experts, diversity_loss
from recbole_ext.next_item.models.layers.mamba import Mamba
from recbole_ext.next_item.models.layers.preference import PreferenceAttention, PreferenceSettings
from recbole_ext.ops.layers import DropNorm, FeedForward, pick


class STARRecSettings(PreferenceSettings):
    """properties/model/STARRec.yaml describes each of these."""

    position_embedding: bool
    use_mamba: bool
    use_attention: bool
    feed_forward: Annotated[str, one_of("experts", "dense", "none")]
    n_experts: Annotated[Size, Unless("feed_forward", "none")]
    diversity_weight: Annotated[NonNegative, Needs("feed_forward", "experts")]


class STARLayer(nn.Module):
    """Mamba and attention in parallel, a learned mix of the two, and then the experts."""

    def __init__(self, config: STARRecSettings) -> None:
        super().__init__()
        width, count = config["hidden_size"], config["n_experts"]

        def ending(present: bool) -> DropNorm | None:
            return DropNorm(width, config["dropout_prob"], config["layer_norm_eps"]) if present else None

        self.mamba = Mamba(config) if config["use_mamba"] else None
        self.mamba_norm = ending(config["use_mamba"])
        self.mamba_residual = config["n_layers"] > 1
        self.attention = PreferenceAttention(config) if config["use_attention"] else None
        self.attention_norm = ending(config["use_attention"])
        self.fusion_logits = nn.Parameter(torch.zeros(2)) if self.mamba and self.attention else None
        self.experts = Experts(width, 4 * width, count) if config["feed_forward"] == "experts" else None
        self.dense = FeedForward(width, count * 4 * width) if config["feed_forward"] == "dense" else None
        self.output_norm = ending(config["feed_forward"] != "none")

    def forward(self, x: Tensor, batch: Batch, at: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """(T, D) to states and the experts' gates, for all tokens or for those `at`."""
        branches, residual = [], pick(x, at)
        if self.mamba and self.mamba_norm:
            branches.append(self.mamba_norm(pick(self.mamba(x, batch), at), residual if self.mamba_residual else None))
        if self.attention and self.attention_norm:
            branches.append(self.attention_norm(pick(self.attention(x, batch.layout), at), residual))
        y = branches[0]
        if self.fusion_logits is not None:
            y = torch.lerp(y.to(x.dtype), branches[1].to(x.dtype), self.fusion_logits.softmax(0)[1])
        if not self.output_norm:
            return y, None
        mixed, gates = self.experts(y) if self.experts else (self.dense(y), None)  # type: ignore[misc]
        return self.output_norm(mixed, y), gates


class STARRec(PackedRecommender):
    """Layers of attention and Mamba, with a diversity loss on the gates of their experts."""

    Settings = STARRecSettings

    @staticmethod
    def check_settings(settings: STARRecSettings) -> Iterator[str]:
        if not (settings["use_mamba"] or settings["use_attention"]):
            yield "use_mamba and use_attention cannot both be false"

    def __init__(self, config: STARRecSettings, dataset: Any) -> None:
        super().__init__(config, dataset)
        width = config["hidden_size"]
        self.causal = config["causal_attention"] or not config["use_attention"]
        self.diversity_weight = config["diversity_weight"]
        self.position_embedding = nn.Embedding(self.max_seq_length, width) if config["position_embedding"] else None
        self.input_norm = DropNorm(width, config["dropout_prob"], config["layer_norm_eps"])
        self.layers = nn.ModuleList(STARLayer(config) for _ in range(config["n_layers"]))
        self.initialise(config["initializer_range"], config["mamba_init"])

    def states_and_gates(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """States (M, D), and each layer's gates (M, X)."""
        x = self.embed_batch(batch)
        if self.position_embedding:
            x = x + self.position_embedding(batch.layout.positions)
        x, all_gates = self.input_norm(x), []
        for layer in self.layers:
            last = layer is self.layers[-1]
            x, gates = layer(x, batch, batch.at if last else None)
            if gates is not None:
                all_gates.append(pick(gates, None if last else batch.at))
        return x, all_gates

    def encode(self, batch: Batch) -> Tensor:
        return self.states_and_gates(batch)[0]

    def batch_loss(self, batch: Batch) -> Loss:
        states, layer_gates = self.states_and_gates(batch)
        loss = self._loss_at(states, batch)
        if not layer_gates:
            return Loss(loss)
        diversity = torch.stack([diversity_loss(gates) for gates in layer_gates]).mean()
        gates = torch.stack(layer_gates).detach()  # (layers, M, X)
        logs = {
            "diversity_loss": diversity,
            "expert_load": gates.mean(1),
            "gate_entropy": torch.special.entr(gates).sum(-1).mean(),
        }
        return Loss(loss + self.diversity_weight * diversity, logs)
