"""The classifier: HART for windows (B, T, C), and a ViT for images (B, H, W, C)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.errors import InputError
from recbole_ext.ops.layers import FeedForward
from recbole_ext.sensing.alp import ALP
from recbole_ext.sensing.blocks import NORM_EPS, Block, initialise
from recbole_ext.sensing.settings import SensingSettings

MOST_TOKENS = 1024
_KERNEL_LENGTHS = 3, 7, 15, 31  # By block. Later blocks keep the last.


class Patches(nn.Module):
    """Cuts samples into Z patches of P values, and embeds those. Ragged edges are padded with zeros."""

    def __init__(self, shape: tuple[int, ...], settings: SensingSettings) -> None:
        super().__init__()
        self.is_image, width = len(shape) == 3, settings["hidden_size"]
        self.size = settings["patch_size"] or -(-max(shape[:-1]) // (settings["image_patches"] if self.is_image else 8))
        self.count, self.values = self.cut(torch.empty(0, *shape)).shape[1:]
        if not 1 < self.count <= MOST_TOKENS:
            raise InputError(
                f"patch_size {self.size} cuts a sample of shape {shape} into {self.count:,} patches. "
                f"Choose one that gives 2 to {MOST_TOKENS:,}."
            )
        sensors = 2 if not self.is_image and shape[-1] == 6 else 1  # Each sensor fills its own half of the width.
        self.maps = nn.ModuleList(nn.Linear(self.values // sensors, width // sensors) for _ in range(sensors))
        self.positions = nn.Parameter(torch.empty(self.count, width).uniform_(-0.05, 0.05))

    def cut(self, x: Tensor) -> Tensor:
        """Samples to (B, Z, P), with the channels outermost in a patch."""
        if not self.is_image:
            return F.pad(x, (0, 0, 0, -x.shape[1] % self.size)).unfold(1, self.size, self.size).flatten(2)
        x = F.pad(x, (0, 0, 0, -x.shape[2] % self.size, 0, -x.shape[1] % self.size))
        return x.unfold(1, self.size, self.size).unfold(2, self.size, self.size).flatten(3).flatten(1, 2)

    def embed(self, patches: Tensor) -> Tensor:
        """(..., P) to (..., D), without positions."""
        parts = patches.chunk(len(self.maps), dim=-1)
        return torch.cat([linear(part) for linear, part in zip(self.maps, parts, strict=True)], dim=-1)


class Network(nn.Module):
    """Patches, transformer blocks and a head. `alp` gives the alignment layer of each block, if it has one."""

    def __init__(
        self,
        settings: SensingSettings,
        shape: tuple[int, ...],
        n_classes: int,
        alp: Callable[[int], ALP | None] = lambda block: None,
    ) -> None:
        super().__init__()
        self.alignment_layer = alp
        width, depth = settings["hidden_size"], settings["n_layers"]
        self.patches = Patches(shape, settings)
        if width % (multiple := settings["n_heads"] if self.patches.is_image else 8):
            raise InputError(f"hidden_size {width} should be a multiple of {multiple} for this data.")
        self.blocks = nn.Sequential()
        for index in range(depth):
            kernel = None if self.patches.is_image else _KERNEL_LENGTHS[min(index, len(_KERNEL_LENGTHS) - 1)]
            self.blocks.append(Block(settings, kernel, settings["drop_path"] * index / max(1, depth - 1), alp(index)))
        self.norm = nn.LayerNorm(width, eps=NORM_EPS)
        self.head = FeedForward(width, settings["head_size"], "swish", settings["dropout_prob"], outputs=n_classes)
        initialise(self)

    @property
    def alps(self) -> list[ALP]:
        return [module for module in self.modules() if isinstance(module, ALP)]

    def match_by(self, matching: str) -> None:
        for alp in self.alps:
            alp.matching = matching

    def features(self, x: Tensor) -> Tensor:
        """Normalised samples to (B, D)."""
        return self.norm(self.blocks(self.patches.embed(self.patches.cut(x)) + self.patches.positions)).mean(1)

    def forward(self, x: Tensor) -> Tensor:
        """Normalised samples to logits (B, classes)."""
        return self.head(self.features(x))
