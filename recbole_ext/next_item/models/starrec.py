"""STAR-Rec (arXiv 2505.03484): attention beside Mamba, a learned mix of the two, then experts.

properties/model/STARRec.yaml says where this departs from the authors' code, and why.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.config.kinds import Needs, NonNegative, Number, Size, Unless, one_of
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.attention import ByBucket, SelfAttention
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.models.interface import Loss, batch_mean
from recbole_ext.next_item.models.mamba import Mamba
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.attention import Cosines, thresholded_cosines
from recbole_ext.ops.feed_forward import feed_forward
from recbole_ext.ops.layers import DropNorm, FeedForward, pick, unit_vectors
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.linear import Linear
from recbole_ext.ops.precision import in_float32


class PreferenceSettings(NextItemSettings):
    """The settings of preference-aware attention."""

    causal_attention: Annotated[bool, Needs("use_attention")]
    output_gate: Annotated[bool, Needs("use_attention")]
    similarity: Annotated[str, one_of("paper", "code", "none"), Needs("use_attention")]
    similarity_threshold: Annotated[Number, Field(ge=-1, le=1), Needs("use_attention"), Unless("similarity", "none")]
    similarity_scale: Annotated[bool, Needs("use_attention"), Unless("similarity", "none")]


class Similarity(nn.Module):
    """cos(x_i, m_j) with m = x · sigmoid(W x + b), and a constant where that is below the threshold.

    The paper has a gate per head. The authors' code has one gate, a learned scale per feature, and m on
    both sides. It also normalises along the sequence, which reads the future; we take a true cosine.
    """

    def __init__(self, width: int, heads: int, form: str, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold
        self.gate = Linear(width, width * (heads if form == "paper" else 1))
        self.feature_scale = nn.Parameter(torch.ones(width)) if form == "code" else None

    @in_float32  # Rounding would move cosines across the threshold.
    def sides(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(T, D) to the unit vectors that are compared, (T, H or 1, D) each."""
        left = x[:, None]
        right = left * self.gate(x).sigmoid().unflatten(1, (-1, x.shape[1]))
        if self.feature_scale is not None:
            left = right = right * self.feature_scale
        return unit_vectors(left, 1e-8), unit_vectors(right, 1e-8)

    def forward(self, x: Tensor, layout: Layout) -> list[Tensor]:
        """(T, D) to one (b, H or 1, l, l) per bucket."""
        return thresholded_cosines(*self.sides(x), self.threshold, layout)


class PreferenceAttention(SelfAttention):
    """Self-attention whose logits mix the dot product with the item similarity."""

    def __init__(self, config: PreferenceSettings) -> None:
        width, heads = config["hidden_size"], config["n_heads"]
        super().__init__(width, heads, config["attn_dropout_prob"], config["causal_attention"])
        self.output_gate = Linear(width, width) if config["output_gate"] else None
        self.similarity = None
        if config["similarity"] != "none":
            self.similarity = Similarity(width, heads, config["similarity"], config["similarity_threshold"])
            self.mix_logits = nn.Parameter(torch.zeros(2, heads if config["similarity"] == "paper" else 1))
            self.log_scale = nn.Parameter(torch.zeros(heads)) if config["similarity_scale"] else None

    def forward(self, x: Tensor, layout: Layout, bias: ByBucket = None, maps: ByBucket = None) -> Tensor:
        """(T, D) to (T, D). The similarity takes the place of `bias`."""
        query, key, value = self.split_heads(x)
        if self.similarity is None:
            out = self.attend(query * self.scale, key, value, layout, bias, maps)
        else:
            of_product, of_similarity = self.mix_logits.softmax(0) * self.scale  # (H or 1) each.
            if self.log_scale is not None:
                of_similarity = of_similarity * self.log_scale.exp()
            cosines = Cosines(*self.similarity.sides(x), self.similarity.threshold, of_similarity.expand(self.heads))
            out = self.attend(query * of_product[:, None], key, value, layout, None, maps, cosines)
        if self.output_gate is not None:
            out = out * F.silu(self.output_gate(out))
        return self.output(out)


class Experts(nn.Module):
    """The X experts lie side by side in `up` and `down`, so they cost two matrix products in all."""

    def __init__(self, width: int, inner: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.up = nn.Linear(width, count * inner)
        self.down = nn.Linear(count * inner, width, bias=False)
        self.down_bias = nn.Parameter(torch.zeros(count, width))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(M, D) to the mixture (M, D) and the gates (M, X)."""
        gates = self.router(x).softmax(-1)
        mixed = feed_forward(x, self.up.weight, self.up.bias, self.down.weight, gates)
        return mixed + gates @ self.down_bias, gates


def diversity_loss(gates: Tensor) -> Tensor:
    """‖GᵀG/M - I/X‖² for gates G (M, X). Zero only when routing is both balanced and hard."""
    rows, count = gates.shape
    with torch.autocast(gates.device.type, enabled=False):  # The difference below is too small for bf16.
        gates = gates.to(torch.promote_types(gates.dtype, torch.float32))
        overlap = batch_mean(gates.T @ gates / rows, rows)
    return (overlap - torch.eye(count, device=gates.device) / count).square().sum()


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
        loss = self.prediction_loss(states, batch.targets, batch)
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
