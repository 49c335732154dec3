"""The default encoder, and FedRidge's fixed one. Both take a window (T, C) for an image of one line."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.sensing.data.samples import Samples
from recbole_ext.sensing.models.network import Network
from recbole_ext.sensing.settings import SensingSettings

_DILATIONS_OF_WINDOWS, _DILATIONS_OF_IMAGES = (1, 2, 4, 8), (1, 2)
_OUTPUTS_AT_ONCE = 2**18  # Of one convolution, so that they stay in the processor's cache.


def _as_planes(x: Tensor) -> Tensor:
    """(B, T, C) or (B, H, W, C) to (B, C, H, W). The channels stay innermost in memory, which is faster."""
    return (x[:, None] if x.ndim == 3 else x).permute(0, 3, 1, 2)


def _regions(x: Tensor, is_image: bool) -> list[Tensor]:
    """An image's four quarters, which overlap if a side is odd; or the whole of a window."""
    halves = ([slice(-(-size // 2)), slice(size // 2, None)] for size in map(int, x.shape[2:]))
    return [x[:, :, rows, columns] for rows, columns in itertools.product(*halves)] if is_image else [x]


class Convolutions(nn.Module):
    """Convolutions with a stride of 2. The features are the means of every layer's outputs."""

    def __init__(self, config: SensingSettings, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.is_image, width = len(shape) == 3, config["hidden_size"]
        sizes = [shape[-1], -(-width // 2), *[width] * (config["n_layers"] - 1)]
        kernel, padding = ((3, 3), (1, 1)) if self.is_image else ((1, 5), (0, 2))
        self.layers = nn.ModuleList(nn.Conv2d(*pair, kernel, 2, padding) for pair in itertools.pairwise(sizes))
        self.norm = nn.LayerNorm(sum(sizes[1:]) * (4 if self.is_image else 1))

    def forward(self, x: Tensor) -> Tensor:
        x, means = _as_planes(x), []
        for layer in self.layers:
            x = layer(x).relu_()
            means += [region.mean((2, 3)) for region in _regions(x, self.is_image)]
        return self.norm(torch.cat(means, 1))


class RandomKernels(Network):
    """Fixed random convolutions, as in ROCKET (Dempster et al., 2020), and a linear head.

    In each region, a kernel gives three features: the share of positive outputs, the root of the mean positive part,
    and the logarithm of the mean absolute difference between neighbouring outputs.
    """

    head: nn.Linear
    kernels: Tensor
    biases: Tensor
    dilations: tuple[int, ...]

    def __init__(self, count: int, data: Samples) -> None:
        """`count` is the number of kernels times that of regions."""
        super().__init__(data, lengths=True, movements=False)
        self.is_image, channels = len(data.shape) == 3, self.inputs.shape[-1]
        self.dilations, regions = (_DILATIONS_OF_IMAGES, 4) if self.is_image else (_DILATIONS_OF_WINDOWS, 1)
        size = len(self.dilations), -(-count // (regions * len(self.dilations)))
        kernels = torch.randn(*size, channels, *((3, 3) if self.is_image else (1, 9)))
        kernels -= kernels.mean((3, 4), keepdim=True) * (torch.rand(*size, 1, 1, 1) < 0.75)
        draws = torch.rand(*size, channels, 1, 1)  # A kernel reads about a quarter of the channels, and at least one.
        kernels *= draws <= draws.amin(2, keepdim=True).clamp(min=0.25)
        self.register_buffer("kernels", F.normalize(kernels.flatten(2), dim=2).view_as(kernels))
        self.register_buffer("biases", torch.randn(size) * 0.01 ** torch.rand(size))
        self.width, self.stride = 3 * regions * math.prod(size), 1 if max(data.shape[:-1]) < 16 else 2
        outputs = size[1] * math.prod(-(-side // self.stride) for side in data.shape[:-1])
        self.samples_at_once = max(1, _OUTPUTS_AT_ONCE // outputs)
        self.head = nn.Linear(self.width, len(data.classes)).requires_grad_(False)

    def encode(self, x: Tensor) -> Tensor:
        x, features = _as_planes(x), []
        for kernels, biases, dilation in zip(self.kernels, self.biases, self.dilations, strict=True):
            padding = (dilation, dilation) if self.is_image else (0, 4 * dilation)
            for y in _regions(F.conv2d(x, kernels, biases, self.stride, padding, dilation), self.is_image):
                positive, steps = y.relu(), (y[..., 1:] - y[..., :-1]).abs()
                change = steps.sum((2, 3)) / max(1, int(steps.shape[2] * steps.shape[3]))
                features += [positive.sign().mean((2, 3)), positive.mean((2, 3)).sqrt(), (change + 1e-3).log()]
        return torch.cat(features, 1)
