"""Mamba4Rec's layer: a sequence mixer, then a feed-forward layer."""

from torch import Tensor, nn

from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layers import DropNorm, FeedForward, pick


class MambaLayer(nn.Module):
    def __init__(self, config: NextItemSettings, mixer: nn.Module) -> None:
        super().__init__()
        width, dropout = config["hidden_size"], config["dropout_prob"]
        self.mamba = mixer
        self.residual = config["num_layers"] > 1  # As in the authors' code.
        self.mamba_norm = DropNorm(width, dropout, config["layer_norm_eps"])
        self.feed_forward = FeedForward(width, 4 * width, inner_dropout=dropout)
        self.output_norm = DropNorm(width, dropout, config["layer_norm_eps"])

    def forward(self, x: Tensor, batch: Batch, at: Tensor | None) -> Tensor:
        """(T, D) to (T, D), or to (M, D) at the given tokens."""
        x = self.mamba_norm(pick(self.mamba(x, batch), at), pick(x, at) if self.residual else None)
        return self.output_norm(self.feed_forward(x), x)
