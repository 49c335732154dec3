"""Multi-head self-attention and the post-norm transformer layer, as RecBole's SASRec has them."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.attention import Cosines, packed_attention, stacked_attention
from recbole_ext.ops.layers import DropNorm, FeedForward, pick
from recbole_ext.ops.layout import Layout, is_accelerator
from recbole_ext.ops.linear import Linear

ByBucket = list[Tensor] | None


class SelfAttention(nn.Module):
    """Multi-head softmax attention within each history."""

    def __init__(self, width: int, heads: int, dropout: float, causal: bool) -> None:
        super().__init__()
        self.heads, self.dropout, self.causal = heads, dropout, causal
        self.scale = 1 / math.sqrt(width // heads)
        self.query, self.key, self.value, self.output = (Linear(width, width) for _ in range(4))

    def split_heads(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(T, D) to queries, keys and values, each (T, H, d)."""
        query, key, value = (f(x).unflatten(1, (self.heads, -1)) for f in (self.query, self.key, self.value))
        return query, key, value

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Layout,
        bias: ByBucket = None,
        maps: ByBucket = None,
        cosines: Cosines | None = None,
    ) -> Tensor:
        """Scaled queries, keys and values (T, H, d) to (T, D)."""
        dropout = self.dropout if self.training else 0.0
        return packed_attention(
            query, key, value, layout, causal=self.causal, dropout=dropout, bias=bias, maps=maps, cosines=cosines
        ).flatten(1)

    def forward(self, x: Tensor, layout: Layout, bias: ByBucket = None, maps: ByBucket = None) -> Tensor:
        """(T, D) to (T, D)."""
        if is_accelerator(x.device) and type(self) is SelfAttention:  # One product in place of three.
            weight, offset = (
                torch.cat([getattr(f, name) for f in (self.query, self.key, self.value)]) for name in ("weight", "bias")
            )
            stacked, dropout = (
                F.linear(x, weight, offset).unflatten(1, (3, self.heads, -1)),
                self.dropout * self.training,
            )
            return self.output(
                stacked_attention(stacked, layout, self.scale, self.causal, dropout, bias, maps).flatten(1)
            )
        query, key, value = self.split_heads(x)
        return self.output(self.attend(query * self.scale, key, value, layout, bias, maps))


class TransformerLayer(nn.Module):
    """Attention, then a feed-forward layer. Each ends with dropout, a residual connection and a layer norm."""

    def __init__(self, config: NextItemSettings, attention: nn.Module) -> None:
        super().__init__()
        width = config["hidden_size"]
        ending = width, config["hidden_dropout_prob"], config["layer_norm_eps"]
        self.attention = attention
        self.attention_norm = DropNorm(*ending)
        self.feed_forward = FeedForward(width, config["inner_size"], config["hidden_act"])
        self.output_norm = DropNorm(*ending)

    def forward(
        self, x: Tensor, layout: Layout, at: Tensor | None, bias: ByBucket = None, maps: ByBucket = None
    ) -> Tensor:
        """(T, D) to (T, D), or to (M, D) at the given tokens."""
        return self.finish(pick(self.attention(x, layout, bias, maps), at), pick(x, at))

    def finish(self, attended: Tensor, x: Tensor) -> Tensor:
        """The position-wise rest of the layer, given the attention's output and its input."""
        x = self.attention_norm(attended, x)
        return self.output_norm(self.feed_forward(x), x)
