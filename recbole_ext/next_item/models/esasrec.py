"""eSASRec (Tikhonovich et al., arXiv 2508.06450): SASRec with LiGR's gated blocks, against uniform negatives."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.attention import SelfAttention
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layers import Dropout, pick
from recbole_ext.ops.layout import Layout


class GatedBlock(nn.Module):
    """Pre-norm attention and SwiGLU. Each is multiplied by a gate that reads the stream before the norm."""

    def __init__(self, config: NextItemSettings) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["inner_size"]
        self.norms = nn.ModuleList(nn.LayerNorm(width, eps=config["layer_norm_eps"]) for _ in range(2))
        self.gates = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.attention = SelfAttention(width, config["n_heads"], config["dropout_prob"], causal=True)
        self.up, self.up_gate = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down, self.dropout = nn.Linear(inner, width, bias=False), Dropout(config["dropout_prob"])

    def forward(self, x: Tensor, layout: Layout, at: Tensor | None) -> Tensor:
        """(T, D) to (T, D), or to (M, D) at the given tokens."""
        attended, x = pick(self.attention(self.norms[0](x), layout), at), pick(x, at)
        x = x + self.gates[0](x).sigmoid() * self.dropout(attended)
        y = self.norms[1](x)
        hidden = self.dropout(F.silu(self.up_gate(y)) * self.up(y))
        return x + self.gates[1](x).sigmoid() * self.dropout(self.down(hidden))


class eSASRec(PackedRecommender):
    """Positions count backwards from the window's end, so one pass differs a little from training on prefixes."""

    skips_drawn_targets = False

    def __init__(self, config: NextItemSettings, dataset: Any) -> None:
        super().__init__(config, dataset)
        self.position_embedding = nn.Embedding(self.max_seq_length, config["hidden_size"])
        self.dropout = Dropout(config["dropout_prob"])
        self.layers = nn.ModuleList(GatedBlock(config) for _ in range(config["n_layers"]))
        self.initialise(None)

    def encode(self, batch: Batch) -> Tensor:
        layout = batch.layout
        backwards = layout.positions[layout.last][layout.rows] - layout.positions
        x = self.dropout(self.embed_batch(batch) + self.position_embedding(backwards))
        for layer in self.layers:
            x = layer(x, layout, batch.at if layer is self.layers[-1] else None)
        return x
