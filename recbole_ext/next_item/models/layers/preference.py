"""STAR-Rec's preference-aware attention: dot products mixed with a thresholded item similarity."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.config.kinds import Needs, Number, Unless, one_of
from recbole_ext.next_item.models.layers.attention import ByBucket, SelfAttention
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.attention import Cosines, thresholded_cosines
from recbole_ext.ops.layers import unit_vectors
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
