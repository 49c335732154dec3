"""Mean softmax cross-entropy of `hidden @ table.T + bias`, without holding targets x items.

Every form takes hidden (M, D), table (V, D), targets (M) and a constant bias (V), in which -inf takes
an item out of the softmax. The fast forms compute both gradients along with the loss. Under autocast only the
matrix products are in 16 bits: the bias, the log-sum-exp and the sums over tiles stay in float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops.cpu import softmax
from recbole_ext.ops.cpu.kernel import Floats, Longs, dot, fits_kernels, kernel, kernel_helper, workers
from recbole_ext.ops.cpu.matmul import WORDS, fits_products
from recbole_ext.ops.cpu.simd import padded
from recbole_ext.ops.layout import joined
from recbole_ext.ops.precision import in_float32, product_mode, widened
from recbole_ext.ops.seen import NO_PAIRS, Pairs

_FUSED_FROM = 2**20  # Logits. Fewer stay in the cache, where the plain weighted loss is as quick.
_TILE_ELEMENTS = 2**26  # Logits held at once on an accelerator: 256 MB.


class Offsets(NamedTuple):
    """A sparse term of the logits: each of the `pairs` gets the amount of its kind."""

    pairs: Pairs
    amounts: Tensor  # (K)
    column_of: Tensor | None = None  # On an accelerator, the pairs name items, and this gives their columns.

    def cells(self, device: torch.device, part: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
        """Rows, columns and kinds."""
        rows, columns, kinds = Pairs(*(x[part] for x in self.pairs)).tensors(device)
        return rows, columns if self.column_of is None else self.column_of[columns], kinds

    def added_to(self, logits: Tensor) -> Tensor:
        rows, columns, kinds = self.cells(logits.device)
        return logits.index_put_((rows, columns), self.amounts[kinds].to(logits), accumulate=True)

    def at(self, columns: Tensor, of_rows: Tensor | None = None) -> Tensor:
        """(N) the offsets in these columns: of each row in turn, or `of_rows`."""
        rows, own, kinds = self.cells(columns.device)
        if of_rows is None:
            return self.amounts.new_zeros(len(columns)).index_add(0, rows, self.amounts[kinds] * (own == columns[rows]))
        keys, order = F.pad(rows << 32 | own, (0, 1), value=2**62).sort()
        places = torch.searchsorted(keys, wanted := of_rows << 32 | columns)
        return F.pad(self.amounts[kinds], (0, 1))[order[places]] * (keys[places] == wanted)


class GroupBias(NamedTuple):
    """A term of the logits that all rows of one group share."""

    terms: Tensor  # (G, V)
    groups: Tensor  # (M)


def reference_softmax_loss(
    hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor, offsets: Offsets | None = None
) -> Tensor:
    logits = hidden @ table.T + bias
    return F.cross_entropy(offsets.added_to(logits) if offsets else logits, targets)


def softmax_loss(
    hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor, offsets: Offsets | None = None
) -> Tensor:
    device, hidden, table = hidden.device.type, widened(hidden), widened(table)
    tiles: Any = fused_tiles if fits_products(hidden) and fits_products(table) else torch_tiles
    if torch.is_autocast_enabled(device):
        tiles = partial(torch_tiles, products=torch.get_autocast_dtype(device))
    offsets = offsets or Offsets(NO_PAIRS, torch.empty(0))
    tiles = partial(tiles, hidden, table, targets, bias, offsets)
    return _TiledLoss.apply(tiles, len(targets), hidden, table, offsets.amounts)


def fused_tiles(
    hidden: Tensor,
    table: Tensor,
    targets: Tensor,
    bias: Tensor,
    offsets: Offsets,
    weights: Tensor | None = None,
    by_group: GroupBias | None = None,
) -> tuple[Tensor, ...]:
    """The summed loss and its gradients for hidden, table, the offsets' amounts and any terms, by the CPU kernel."""
    if targets.min() < 0 or targets.max() >= len(table):  # The kernel checks no bounds.
        raise IndexError("a target lies outside the item table")
    if hidden.shape != (len(targets), table.shape[1]):
        raise ValueError(f"the states have shape {tuple(hidden.shape)}, not {(len(targets), table.shape[1])}")
    if bias.shape != (len(table),):
        raise ValueError(f"the bias has shape {tuple(bias.shape)}, not {(len(table),)}")
    rows, items = padded(hidden, softmax.TILE), padded(table, softmax.BLOCK)
    count, (cells, amounts, column_of) = min(workers(), len(rows) // softmax.TILE), offsets
    assert column_of is None
    bias = F.pad(bias.float(), (0, len(items) - len(bias)), value=-torch.inf).contiguous()
    losses, dhidden, dtable = torch.empty(len(targets)), torch.empty(rows.shape), torch.zeros(count, *items.shape)
    damounts = torch.zeros(count, len(amounts), dtype=torch.float64)
    starts = np.searchsorted(cells.rows, np.arange(0, len(rows) + 1, softmax.TILE, dtype=np.int32))
    weights = torch.ones(len(targets)) if weights is None else weights.contiguous()
    terms, groups = by_group or (torch.empty(0, len(table)), targets)
    terms = F.pad(terms.T, (0, 0, 0, len(items) - len(table))).contiguous()
    dterms = torch.zeros(count, *terms.shape)
    mode, words = WORDS if product_mode() else 0, items
    if mode:
        softmax.pack(workers(), items, *items.shape, words := torch.empty(items.shape))
    softmax.cross_entropy(
        count,
        *(rows, items, bias, targets.contiguous(), len(targets), *items.shape),
        *(starts, *cells, amounts.contiguous(), len(amounts)),
        *(weights, terms, groups.int(), terms.shape[1]),
        *(np.empty_like(cells.rows), np.empty((count, len(items) // softmax.BLOCK + 2), np.int64)),
        torch.empty(count, softmax.scratch_floats(*items.shape)),
        *(losses, dhidden, dtable, damounts, dterms, words, mode),
    )
    for worker in range(1, count):
        dtable[0] += dtable[worker]
    gradients = dhidden[: len(hidden), : table.shape[1]], dtable[0, : len(table), : table.shape[1]]
    of_terms = [dterms.sum(0)[: len(table)].T] if by_group else []
    return (losses * weights).sum(), *gradients, damounts.sum(0).float(), *of_terms


@in_float32
def torch_tiles(
    hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor, offsets: Offsets, products: torch.dtype | None = None
) -> tuple[Tensor, ...]:
    """The same as `fused_tiles`, in PyTorch calls, for any device. Matrices are multiplied as `products`."""
    size, damounts = max(1, _TILE_ELEMENTS // len(table)), torch.zeros_like(offsets.amounts)
    hidden, table = hidden.to(products or hidden.dtype), table.to(products or table.dtype)
    losses, dhidden, dtable = [], [], None
    for start in range(0, len(hidden), size):
        rows, wanted = hidden[start : start + size], targets[start : start + size, None]
        logits = widened(rows @ table.T).add_(bias) if products else torch.addmm(bias.to(rows), rows, table.T)
        own = slice(*np.searchsorted(offsets.pairs.rows, [start, start + size]))
        if own.stop > own.start:
            cell_rows, columns, kinds = offsets.cells(rows.device, own)
            logits[cell_rows - start, columns] += offsets.amounts[kinds]
        log_p = logits.log_softmax(1)
        losses.append(log_p.gather(1, wanted))
        dlogits = log_p.exp_().scatter_(1, wanted, losses[-1].expm1())
        if own.stop > own.start:
            damounts.index_add_(0, kinds, dlogits[cell_rows - start, columns])
        dlogits = dlogits.to(table.dtype)
        dhidden.append(widened(dlogits @ table))
        dtable = widened(dlogits.T @ rows) if dtable is None else dtable.add_(dlogits.T @ rows)
    assert dtable is not None
    return -joined(losses).sum(), joined(dhidden), dtable, damounts


class _TiledLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: Callable[[], tuple[Tensor, ...]], total: Any, *inputs: Tensor) -> Tensor:
        """`tiles` gives a sum of losses and its gradient for each input. The result is that sum over the `total`."""
        (loss, *gradients), ctx.total = tiles(), total
        ctx.save_for_backward(*gradients)
        return loss / total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scale, needed = upstream / ctx.total, zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(gradient * scale if wanted else None for gradient, wanted in needed)


def inclusion_probabilities(counts: Tensor, expected: int) -> Tensor:
    """(V) each item's probability of being sampled, from its training count. They sum to at most `expected`."""
    weights = (counts.double() + 1) ** 0.75
    return (expected * weights / weights.sum()).clamp(max=1).float()


def sample_fixed_classes(probabilities: Tensor, targets: Tensor, expected: int) -> tuple[Tensor, Tensor, Tensor]:
    """`sample_classes` with a C that the host knows in advance, so that it need not wait for an accelerator.

    There is room for the targets, and for 8 standard deviations more than the `expected` number of draws. Classes that
    only fill up that room have the bias -inf, and so does the last, which stands for every item that is not a class.
    """
    probabilities = probabilities.index_fill(0, targets, 1.0)
    keys = (torch.rand_like(probabilities) / probabilities).index_fill_(0, targets, -1.0)
    room = min(len(keys), len(targets) + expected + int(8 * expected**0.5))
    classes = keys.topk(room, largest=False, sorted=False).indices.sort().values
    bias = torch.where(keys < 1, -probabilities.log(), -torch.inf)[classes]
    return F.pad(classes, (0, 1)), torch.searchsorted(classes, targets), F.pad(bias, (0, 1), value=-torch.inf)


def sample_classes(probabilities: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The classes (C), each target's index among them (M), and the bias (C) to add to their logits.

    Items are sampled independently, and the batch's targets are always included. With the bias -log(probability), the
    sum of exponentials over the classes is an unbiased estimate of the sum over all items. No item appears twice, so a
    target is never its own negative.
    """
    probabilities = probabilities.index_fill(0, targets, 1.0)
    classes = (torch.rand_like(probabilities) < probabilities).nonzero().squeeze(1)
    return classes, torch.searchsorted(classes, targets), -probabilities[classes].log()


def reference_candidate_loss(hidden: Tensor, table: Tensor, candidates: Tensor, skip_hits: bool) -> Tensor:
    logits = widened(torch.einsum("md,mnd->mn", hidden, table[candidates]))
    hits = F.pad(candidates[:, 1:] == candidates[:, :1], (1, 0)) & skip_hits
    return -logits.masked_fill(hits, -torch.inf).log_softmax(1)[:, 0].mean()


def candidate_loss(hidden: Tensor, table: Tensor, candidates: Tensor, skip_hits: bool) -> Tensor:
    """hidden (M, D), table (V, D), candidates (M, 1 + N). `skip_hits` leaves out a negative that is the target."""
    form = _FusedLoss.apply if fits_kernels(hidden) else reference_candidate_loss
    return form(hidden, table, candidates, skip_hits)


@kernel_helper
def _add_scaled(x: Floats, weight: float, width: int, out: Floats) -> None:
    for d in range(width):
        out[d] += weight * x[d]


@kernel
def _losses(
    worker: int,
    workers: int,
    hidden: Floats,
    table: Floats,
    candidates: Longs,
    rows: int,
    count: int,
    items: int,
    width: int,
    skip_hits: int,
    scratch: Floats,
    losses: Floats,
    dhidden: Floats,
    dtables: Floats,
) -> None:
    """scratch (W, count) and dtables (W, items, width) have a slice for each worker."""
    logits, dtable = scratch + worker * count, dtables + worker * items * width
    for row in range(worker, rows, workers):
        state, chosen, peak = hidden + row * width, candidates + row * count, np.float32(-np.inf)
        for n in range(count):
            skipped = skip_hits and n and chosen[n] == chosen[0]
            logits[n] = np.float32(-np.inf) if skipped else dot(state, table + chosen[n] * width, width)
            peak = max(peak, logits[n])
        own, total = logits[0], np.float32(0)
        for n in range(count):
            logits[n] = np.exp(logits[n] - peak)
            total += logits[n]
        losses[row], logits[0] = peak + np.log(total) - own, logits[0] - total
        for n in range(count):
            _add_scaled(table + chosen[n] * width, logits[n] / total, width, dhidden + row * width)
            _add_scaled(state, logits[n] / total, width, dtable + chosen[n] * width)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, table: Tensor, candidates: Tensor, skip_hits: bool) -> Tensor:
        out = torch.empty(len(hidden)), torch.zeros(hidden.shape), torch.zeros(workers(), *table.shape)
        inputs, scratch = (
            (x.contiguous() for x in (hidden, table, candidates)),
            torch.empty(workers(), candidates.shape[1]),
        )
        _losses(len(scratch), *inputs, *candidates.shape, *table.shape, skip_hits, scratch, *out)
        ctx.save_for_backward(out[1], out[2].sum(0))
        return out[0].mean()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scale = upstream / len(ctx.saved_tensors[0])
        return *(gradient * scale for gradient in ctx.saved_tensors), None, None


def reference_weighted_loss(
    hidden: Tensor,
    table: Tensor,
    rows: Tensor,
    targets: Tensor,
    weights: Tensor,
    bias: Tensor,
    offsets: Offsets | None,
    by_group: GroupBias | None,
) -> Tensor:
    logits = widened(hidden @ table.T).add_(
        by_group.terms.index_select(0, by_group.groups) + bias if by_group else bias
    )
    log_p = (offsets.added_to(logits) if offsets else logits).log_softmax(1)
    return -(log_p[rows, targets] * weights).sum() / weights.sum()


def weighted_softmax_loss(
    hidden: Tensor,
    table: Tensor,
    rows: Tensor,
    targets: Tensor,
    weights: Tensor,
    bias: Tensor,
    offsets: Offsets | None,
    by_group: GroupBias | None,
) -> Tensor:
    """The weighted mean cross-entropy of N `targets` in the given `rows`, which ascend and leave none out.

    The kernel takes each row's first target. Any other one's loss differs from that only by their two logits.
    """
    if len(hidden) * len(table) < _FUSED_FROM or not (fits_products(hidden) and fits_products(table)):
        return reference_weighted_loss(hidden, table, rows, targets, weights, bias, offsets, by_group)
    is_first, own = rows.diff(prepend=rows[:1] - 1) > 0, offsets or Offsets(NO_PAIRS, torch.empty(0))
    firsts, sums = targets[is_first], torch.zeros(len(hidden)).index_add_(0, rows, weights)
    tiles, terms = (
        partial(fused_tiles, hidden, table, firsts, bias, own, sums, by_group),
        by_group[:1] if by_group else (),
    )
    loss = _TiledLoss.apply(tiles, weights.sum(), hidden, table, own.amounts, *terms)
    if is_first.all():
        return loss
    rows, others = rows[~is_first], weights[~is_first]
    rows, columns = rows.repeat(2), torch.cat([firsts[rows], targets[~is_first]])
    logits = (hidden.index_select(0, rows) * table.index_select(0, columns)).sum(1) + bias[columns]
    logits = logits + (offsets.at(columns, rows) if offsets else 0)
    logits = logits + (by_group.terms[by_group.groups[rows], columns] if by_group else 0)
    return loss + (logits * torch.cat([others, -others])).sum() / weights.sum()
