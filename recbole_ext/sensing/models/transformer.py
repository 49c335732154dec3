"""The paper's network: HART for windows (B, T, C), and a ViT for images (B, H, W, C). Tokens are (B, Z, D)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.errors import BadSetting, OverLimit
from recbole_ext.ops.layers import FeedForward
from recbole_ext.ops.short_sequences import attention, convolution
from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.models.alp import ALP
from recbole_ext.sensing.models.network import AlpOfBlock, Network, head_of, no_alp
from recbole_ext.sensing.settings import SensingSettings

NORM_EPS = 1e-6
_KERNELS, _TOKENS_AT_ONCE = 4, 4096
MOST_TOKENS = 1024
_KERNEL_LENGTHS = 3, 7, 15, 31  # By block. Later blocks keep the last.


class DropPath(nn.Dropout):
    """Stochastic depth: drops a residual branch for whole samples."""

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x.new_ones(len(x), 1, 1)) if self.training and self.p else x


class Attention(nn.Module):
    """Multi-head self-attention among the tokens of each sample."""

    def __init__(self, width: int, heads: int, head_width: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.inputs, self.output = nn.Linear(width, 3 * heads * head_width), nn.Linear(heads * head_width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(attention(self.inputs(x).unflatten(2, (3, self.heads, -1)), self.dropout * self.training))


class LightConvolution(nn.Module):
    """Same-padded and depthwise, along the tokens of each sample. Four softmax kernels share the channels."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.kernels = nn.Parameter(nn.init.xavier_uniform_(torch.empty(_KERNELS, length)))

    def forward(self, x: Tensor) -> Tensor:
        return convolution(x, self.kernels.softmax(1))


class SensorMixer(nn.Module):
    """HART's token mixer: attention on the first and last quarters of the channels, and a convolution on the rest."""

    def __init__(self, width: int, heads: int, kernel: int, dropout: float) -> None:
        super().__init__()
        self.quarter = width // 4
        self.first, self.last = (Attention(self.quarter, heads, self.quarter, dropout) for _ in range(2))
        self.convolution = LightConvolution(kernel)

    def forward(self, x: Tensor, drop: nn.Module) -> Tensor:
        first, middle, last = x.split([self.quarter, 2 * self.quarter, self.quarter], dim=-1)
        return torch.cat([drop(self.first(first)), drop(self.convolution(middle)), drop(self.last(last))], dim=-1)


class Block(nn.Module):
    """A pre-norm transformer block: HART's, or a ViT's if it has no convolution `kernel`."""

    def __init__(self, settings: SensingSettings, kernel: int | None, drop_path: float, alp: ALP | None = None) -> None:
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


class Patches(nn.Module):
    """Cuts samples into Z patches of P values, and embeds those. Ragged edges are padded with zeros."""

    def __init__(self, shape: tuple[int, ...], settings: SensingSettings) -> None:
        super().__init__()
        self.is_image, width = len(shape) == 3, settings["hidden_size"]
        self.size = settings["patch_size"] or -(-max(shape[:-1]) // (settings["image_patches"] if self.is_image else 8))
        self.count, self.values = self.cut(torch.empty(0, *shape)).shape[1:]
        if not 1 < self.count <= MOST_TOKENS:
            raise OverLimit(
                f"patch_size {self.size} cuts a sample of shape {shape} into {self.count:,} patches. "
                f"Choose one that gives 2 to {MOST_TOKENS:,}."
            )
        sensors = 2 if not self.is_image and shape[-1] == 6 else 1  # Each sensor fills its own half of the width.
        self.maps = nn.ModuleList(nn.Linear(self.values // sensors, width // sensors) for _ in range(sensors))
        self.positions = nn.Parameter(torch.empty(self.count, width).uniform_(-0.05, 0.05))

    def cut(self, x: Tensor) -> Tensor:
        """Samples to (B, Z, P), with the channels outermost in a patch."""
        size, (*sides, channels) = self.size, map(int, x.shape[1:])
        counts = [-(-side // size) for side in sides]
        x = F.pad(x, (0, 0, *(end for side in reversed(sides) for end in (0, -side % size))))
        x = x.reshape(-1, *(length for count in counts for length in (count, size)), channels)
        x = x.permute(0, 1, 3, 5, 2, 4) if self.is_image else x.permute(0, 1, 3, 2)
        return x.reshape(-1, math.prod(counts), channels * size ** len(sides))

    def embed(self, patches: Tensor) -> Tensor:
        """(..., P) to (..., D), without positions."""
        parts = patches.chunk(len(self.maps), dim=-1)
        return torch.cat([linear(part) for linear, part in zip(self.maps, parts, strict=True)], dim=-1)


class Transformer(Network):
    """Patches and transformer blocks. `alp` gives the alignment layer of each block, if it has one."""

    def __init__(self, settings: SensingSettings, data: Samples, alp: AlpOfBlock = no_alp) -> None:
        super().__init__(data, settings["derived_channels"])
        self.alignment_layer = alp
        width, depth = settings["hidden_size"], settings["n_layers"]
        self.patches = Patches(self.inputs.shape, settings)
        self.width, self.samples_at_once = width, max(1, _TOKENS_AT_ONCE // self.patches.count)
        if width % (multiple := settings["n_heads"] if self.patches.is_image else 8):
            raise BadSetting(f"hidden_size {width} should be a multiple of {multiple} for this data.")
        self.blocks = nn.Sequential()
        for index in range(depth):
            kernel = None if self.patches.is_image else _KERNEL_LENGTHS[min(index, len(_KERNEL_LENGTHS) - 1)]
            drop_path = settings["drop_path"] * index / max(1, depth - 1)
            self.blocks.append(Block(settings, kernel, drop_path, alp(index, width)))
        self.norm = nn.LayerNorm(width, eps=NORM_EPS)
        self.head = head_of(settings, width, data)
        initialise(self)

    def encode(self, x: Tensor) -> Tensor:
        return self.norm(self.blocks(self.patches.embed(self.patches.cut(x)) + self.patches.positions)).mean(1)
