"""Mean softmax cross-entropy of `hidden @ table.T + bias`, without holding targets x items.

Every form takes hidden (M, D), table (V, D), targets (M) and a constant bias (V), in which -inf takes
an item out of the softmax. The fast forms compute both gradients along with the loss. Under autocast only the
matrix products are in 16 bits: the bias, the log-sum-exp and the sums over tiles stay in float32.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops import softmax_cpu
from recbole_ext.ops.precision import in_float32, widened
from recbole_ext.ops.simd import padded, workers

_TILE_ELEMENTS = 2**26  # Logits held at once on an accelerator: 256 MB.


def reference_softmax_loss(hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor) -> Tensor:
    return F.cross_entropy(hidden @ table.T + bias, targets)


def softmax_loss(hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor) -> Tensor:
    device, hidden, table = hidden.device.type, widened(hidden), widened(table)
    if torch.is_autocast_enabled(device):
        tiles = partial(torch_tiles, products=torch.get_autocast_dtype(device))
        return _TiledLoss.apply(hidden, table, targets, bias, tiles)
    fused = device == "cpu" and hidden.dtype == table.dtype == torch.float32
    return _TiledLoss.apply(hidden, table, targets, bias, fused_tiles if fused else torch_tiles)


def fused_tiles(hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss and its gradients for hidden and table, by the CPU kernel."""
    if targets.min() < 0 or targets.max() >= len(table):  # The kernel checks no bounds.
        raise IndexError("a target lies outside the item table")
    rows, items = padded(hidden, softmax_cpu.TILE), padded(table, softmax_cpu.BLOCK)
    count = min(workers(), len(rows) // softmax_cpu.TILE)
    bias = F.pad(bias.float(), (0, len(items) - len(bias)), value=-torch.inf)
    logits = torch.empty(count, len(items), softmax_cpu.TILE)
    losses, dhidden, dtable = torch.empty(len(targets)), torch.zeros(rows.shape), torch.zeros(count, *items.shape)
    arrays = (x.contiguous().numpy() for x in (bias, targets, logits))
    softmax_cpu.cross_entropy(rows, items, *arrays, (losses.numpy(), dhidden.numpy(), dtable.numpy()))
    width = table.shape[1]
    return losses.sum(), dhidden[: len(hidden), :width], dtable.sum(0)[: len(table), :width]


@in_float32
def torch_tiles(
    hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor, products: torch.dtype | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The same as `fused_tiles`, in PyTorch calls, for any device. Matrices are multiplied as `products`."""
    loss, dhidden, dtable = hidden.new_zeros(()), torch.empty_like(hidden), torch.zeros_like(table)
    size = max(1, _TILE_ELEMENTS // len(table))
    hidden, table = hidden.to(products or hidden.dtype), table.to(products or table.dtype)
    for rows, wanted, drows in zip(hidden.split(size), targets.split(size), dhidden.split(size), strict=True):
        log_p = widened(rows @ table.T).add_(bias).log_softmax(1)
        at_target = log_p.gather(1, wanted[:, None])
        loss -= at_target.sum()
        dlogits = log_p.exp_().scatter_(1, wanted[:, None], at_target.expm1()).to(table.dtype)
        drows.copy_(dlogits @ table)
        dtable += dlogits.T @ rows
    return loss, dhidden, dtable


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor, tiles: Any) -> Tensor:
        loss, dhidden, dtable = tiles(hidden, table, targets, bias)
        ctx.save_for_backward(dhidden, dtable)
        return loss / len(targets)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dtable = ctx.saved_tensors
        scale = upstream / len(dhidden)
        return dhidden * scale, dtable * scale, None, None, None


def inclusion_probabilities(counts: Tensor, expected: int) -> Tensor:
    """(V) each item's probability of being sampled, from its training count. They sum to at most `expected`."""
    weights = (counts.double() + 1) ** 0.75
    return (expected * weights / weights.sum()).clamp(max=1).float()


def sample_classes(probabilities: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The classes (C), each target's index among them (M), and the bias (C) to add to their logits.

    Items are sampled independently, and the batch's targets are always included. With the bias -log(probability), the
    sum of exponentials over the classes is an unbiased estimate of the sum over all items. No item appears twice, so a
    target is never its own negative. C depends on the targets, so on a GPU the host synchronises here.
    """
    probabilities = probabilities.index_fill(0, targets, 1.0)
    classes = (torch.rand_like(probabilities) < probabilities).nonzero().squeeze(1)
    return classes, torch.searchsorted(classes, targets), -probabilities[classes].log()
