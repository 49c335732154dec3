"""BSARec (Shin et al., arXiv 2312.10325): attention beside a filter that rescales high frequencies.

Histories are padded on the left to exactly L slots, and the padding takes part in the filter, as in the paper.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from recbole_ext.config.kinds import Count, Share
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layers import DropNorm, Dropout, FeedForward

_HIDDEN = -10_000.0  # Not -inf, so a padded query has every key lowered alike, and attends to the whole row.


class BSARecSettings(NextItemSettings):
    """properties/model/BSARec.yaml describes each of these."""

    filter_weight: Share
    low_frequencies: Count


def low_pass(length: int, low_frequencies: int) -> Tensor:
    """(L, L) the matrix that keeps the real DFT's bins 0 to c/2."""
    spectrum = torch.fft.rfft(torch.eye(length, dtype=torch.float64), dim=0)
    return torch.fft.irfft(spectrum[: low_frequencies // 2 + 1], length, dim=0).float()


class BSARecBlock(nn.Module):
    """A fixed mix of the filter and attention, then a feed-forward layer."""

    def __init__(self, config: BSARecSettings) -> None:
        super().__init__()
        width, self.heads, self.filter_weight = config["hidden_size"], config["n_heads"], config["filter_weight"]
        ending = width, config["hidden_dropout_prob"], config["layer_norm_eps"]
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.attention_dropout = Dropout(config["attn_dropout_prob"])
        self.attention_norm, self.filter_norm, self.output_norm = (DropNorm(*ending) for _ in range(3))
        self.high_scale = nn.Parameter(torch.randn(width))
        self.feed_forward = FeedForward(width, 4 * width)

    def forward(self, x: Tensor, mask: Tensor, low_pass: Tensor) -> Tensor:
        """(B, L, D) to the last Q slots (B, Q, D), for the mask (B, 1, Q, L) and those rows of the filter (Q, L)."""
        own = x[:, -len(low_pass) :]
        projected = self.query(own), self.key(x), self.value(x)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in projected)
        weights = (query @ key.mT / math.sqrt(query.shape[3]) + mask).softmax(-1)
        attended = self.output((self.attention_dropout(weights) @ value).transpose(1, 2).flatten(2))
        low = low_pass @ x
        filtered = self.filter_norm(low + self.high_scale.square() * (own - low), own)
        mixed = torch.lerp(self.attention_norm(attended, own), filtered, self.filter_weight).flatten(0, 1)
        return self.output_norm(self.feed_forward(mixed), mixed).view_as(own)


class BSARec(PackedRecommender):
    """The filter reads later slots, so it trains on prefixes."""

    Settings = BSARecSettings
    causal = False
    padding_is_class = True
    low_pass: Tensor

    def __init__(self, config: BSARecSettings, dataset: Any) -> None:
        super().__init__(config, dataset)
        width = config["hidden_size"]
        self.position_embedding = nn.Embedding(self.max_seq_length, width)
        self.input_norm = nn.LayerNorm(width, eps=config["layer_norm_eps"])
        self.dropout = Dropout(config["hidden_dropout_prob"])
        self.layers = nn.ModuleList(BSARecBlock(config) for _ in range(config["n_layers"]))
        self.register_buffer("low_pass", low_pass(self.max_seq_length, config["low_frequencies"]), persistent=False)
        self.initialise(config["initializer_range"])
        nn.init.normal_(self.item_embedding.weight.data[0], std=config["initializer_range"])

    def encode(self, batch: Batch) -> Tensor:
        """Each place's prefix gets a row of its own."""
        layout, length = batch.layout, self.max_seq_length
        back = torch.arange(length - 1, -1, -1, device=batch.at.device)
        real = back <= layout.positions[batch.at, None]  # (M, L)
        vectors = torch.cat([self.item_embedding(batch.items.new_zeros(1)), self.embed_batch(batch)])
        x = nn.functional.embedding((batch.at[:, None] - back + 1) * real, vectors)
        x = self.dropout(self.input_norm(x + self.position_embedding.weight))
        mask = torch.where(real[:, None, None, :] & (back[:, None] <= back), 0.0, _HIDDEN)
        for layer in self.layers:
            first = length - 1 if layer is self.layers[-1] else 0
            x = layer(x, mask[:, :, first:], self.low_pass[first:])
        return x[:, 0]
