"""Mean softmax cross-entropy of `hidden @ table.T + bias`, without holding targets x items.

Every form takes hidden (M, D), table (V, D), targets (M) and a constant bias (V), in which -inf takes
an item out of the softmax. The fast forms compute both gradients along with the loss. Under autocast only the
matrix products are in 16 bits: the bias, the log-sum-exp and the sums over tiles stay in float32.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops import softmax_cpu
from recbole_ext.ops.precision import in_float32, widened
from recbole_ext.ops.seen import NO_PAIRS, Pairs
from recbole_ext.ops.simd import padded, workers

_TILE_ELEMENTS = 2**26  # Logits held at once on an accelerator: 256 MB.


class Offsets(NamedTuple):
    """A sparse term of the logits: each of the `pairs` gets the amount of its kind."""

    pairs: Pairs
    amounts: Tensor  # (K)

    def added_to(self, logits: Tensor) -> Tensor:
        rows, columns, kinds = self.pairs.tensors(logits.device)
        return logits.index_put_((rows, columns), self.amounts[kinds].to(logits), accumulate=True)

    def at(self, columns: Tensor) -> Tensor:
        """(M) each row's offset in the given column."""
        rows, own, kinds = self.pairs.tensors(columns.device)
        return self.amounts.new_zeros(len(columns)).index_add(0, rows, self.amounts[kinds] * (own == columns[rows]))


def reference_softmax_loss(
    hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor, offsets: Offsets | None = None
) -> Tensor:
    logits = hidden @ table.T + bias
    return F.cross_entropy(offsets.added_to(logits) if offsets else logits, targets)


def softmax_loss(
    hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor, offsets: Offsets | None = None
) -> Tensor:
    device, hidden, table = hidden.device.type, widened(hidden), widened(table)
    tiles: Any = fused_tiles if device == "cpu" and hidden.dtype == table.dtype == torch.float32 else torch_tiles
    if torch.is_autocast_enabled(device):
        tiles = partial(torch_tiles, products=torch.get_autocast_dtype(device))
    pairs, amounts = offsets or (NO_PAIRS, hidden.new_empty(0))
    return _TiledLoss.apply(hidden, table, amounts, targets, bias, pairs, tiles)


def fused_tiles(hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor, offsets: Offsets) -> tuple[Tensor, ...]:
    """The summed loss and its gradients for hidden, table and the offsets' amounts, by the CPU kernel."""
    if targets.min() < 0 or targets.max() >= len(table):  # The kernel checks no bounds.
        raise IndexError("a target lies outside the item table")
    rows, items = padded(hidden, softmax_cpu.TILE), padded(table, softmax_cpu.BLOCK)
    count = min(workers(), len(rows) // softmax_cpu.TILE)
    bias = F.pad(bias.float(), (0, len(items) - len(bias)), value=-torch.inf)
    logits = torch.empty(count, len(items), softmax_cpu.TILE)
    losses, dhidden, dtable = torch.empty(len(targets)), torch.zeros(rows.shape), torch.zeros(count, *items.shape)
    damounts = torch.zeros(count, len(offsets.amounts), dtype=torch.float64)
    starts = np.searchsorted(offsets.pairs.rows, np.arange(0, len(rows) + 1, softmax_cpu.TILE, dtype=np.int32))
    softmax_cpu.cross_entropy(
        (rows, items, bias.contiguous().numpy(), targets.contiguous().numpy()),
        (starts, *offsets.pairs, offsets.amounts.detach().contiguous().numpy()),
        logits.numpy(),
        tuple(x.numpy() for x in (losses, dhidden, dtable, damounts)),
    )
    width = table.shape[1]
    return losses.sum(), dhidden[: len(hidden), :width], dtable.sum(0)[: len(table), :width], damounts.sum(0).float()


@in_float32
def torch_tiles(
    hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor, offsets: Offsets, products: torch.dtype | None = None
) -> tuple[Tensor, ...]:
    """The same as `fused_tiles`, in PyTorch calls, for any device. Matrices are multiplied as `products`."""
    loss, dhidden, dtable = hidden.new_zeros(()), torch.empty_like(hidden), torch.zeros_like(table)
    size, damounts = max(1, _TILE_ELEMENTS // len(table)), torch.zeros_like(offsets.amounts)
    hidden, table = hidden.to(products or hidden.dtype), table.to(products or table.dtype)
    for start in range(0, len(hidden), size):
        rows, wanted = hidden[start : start + size], targets[start : start + size, None]
        logits = widened(rows @ table.T).add_(bias)
        own = slice(*np.searchsorted(offsets.pairs.rows, [start, start + size]))
        if own.stop > own.start:
            cell_rows, columns, kinds = Pairs(*(x[own] for x in offsets.pairs)).tensors(rows.device)
            logits[cell_rows - start, columns] += offsets.amounts[kinds]
        log_p = logits.log_softmax(1)
        at_target = log_p.gather(1, wanted)
        loss -= at_target.sum()
        dlogits = log_p.exp_().scatter_(1, wanted, at_target.expm1())
        if own.stop > own.start:
            damounts.index_add_(0, kinds, dlogits[cell_rows - start, columns])
        dlogits = dlogits.to(table.dtype)
        dhidden[start : start + size] = dlogits @ table
        dtable += dlogits.T @ rows
    return loss, dhidden, dtable, damounts


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, table: Tensor, amounts: Tensor, *constants: Any) -> Tensor:
        targets, bias, pairs, tiles = constants
        loss, *gradients = tiles(hidden, table, targets, bias, Offsets(pairs, amounts))
        ctx.save_for_backward(*gradients)
        return loss / len(targets)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scale = upstream / len(ctx.saved_tensors[0])
        return *(gradient * scale for gradient in ctx.saved_tensors), None, None, None, None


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
