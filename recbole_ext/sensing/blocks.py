"""The pre-norm block of HART and ViT. Tokens are (B, Z, D)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.ops.layers import Dropout, FeedForward
from recbole_ext.sensing.alp import ALP
from recbole_ext.sensing.settings import SensingSettings

NORM_EPS = 1e-6
_KERNELS = 4


class DropPath(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        """Drops whole samples."""
        return x * super().forward(x.new_ones(len(x), 1, 1)) if self.training and self.p else x


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, head_width: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.scale = heads, head_width**-0.5
        self.inputs, self.output = nn.Linear(width, 3 * heads * head_width), nn.Linear(heads * head_width, width)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.inputs(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
        weights = self.dropout((query @ key.mT * self.scale).softmax(-1))
        return self.output((weights @ value).transpose(1, 2).flatten(2))


class LightConvolution(nn.Module):
    """Same-padded and depthwise, along the tokens of each sample. Four softmax kernels share the channels."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.kernels = nn.Parameter(nn.init.xavier_uniform_(torch.empty(_KERNELS, length)))

    def forward(self, x: Tensor) -> Tensor:
        count, length = x.shape[1], self.kernels.shape[1]
        places = torch.arange(count, device=x.device)
        taps = places - places[:, None] + length // 2 + count  # With so few tokens, a banded matrix is fastest.
        bands = F.pad(self.kernels.softmax(1), (count, count))[:, taps]
        return torch.einsum("kts,bskc->btkc", bands, x.unflatten(2, (_KERNELS, -1))).flatten(2)


class SensorMixer(nn.Module):
    """HART's: attention on the first and last quarters of the channels, and a convolution on the rest."""

    def __init__(self, width: int, heads: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.quarter = width // 4
        self.first, self.last = (Attention(self.quarter, heads, self.quarter, dropout) for _ in range(2))
        self.convolution = LightConvolution(kernel)

    def forward(self, x: Tensor, drop: nn.Module) -> Tensor:
        first, middle, last = x.split([self.quarter, 2 * self.quarter, self.quarter], dim=-1)
        return torch.cat([drop(self.first(first)), drop(self.convolution(middle)), drop(self.last(last))], dim=-1)


class Block(nn.Module):
    def __init__(self, settings: SensingSettings, kernel: int | None, drop_path: float, alp: ALP | None = None) -> None:
        """With no `kernel`, the block is a ViT's."""
        super().__init__()
        width, heads, dropout = settings["hidden_size"], settings["n_heads"], settings["dropout_prob"]
        self.mixer_norm, self.feed_forward_norm = (nn.LayerNorm(width, eps=NORM_EPS) for _ in range(2))
        self.alp = alp
        self.mixer = (
            SensorMixer(width, heads, kernel, dropout) if kernel else Attention(width, heads, width // heads, dropout)
        )
        self.feed_forward = FeedForward(width, settings["inner_size"], "swish", dropout)
        self.drop = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        y = self.alp(self.mixer_norm(x)) if self.alp else self.mixer_norm(x)
        x = x + (self.mixer(y, self.drop) if isinstance(self.mixer, SensorMixer) else self.drop(self.mixer(y)))
        return x + self.drop(self.feed_forward(self.feed_forward_norm(x)))


def initialise(model: nn.Module) -> None:
    """Glorot weights and zero biases, as in Keras."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            nn.init.zeros_(module.bias)
