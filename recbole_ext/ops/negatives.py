"""Softmax cross-entropy in which each of M targets has candidates of its own. Candidate 0 is the target."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops.kernel import Floats, Longs, dot, fits_kernels, kernel, part, workers
from recbole_ext.ops.precision import widened


def reference_candidate_loss(hidden: Tensor, table: Tensor, candidates: Tensor, skip_hits: bool) -> Tensor:
    logits = widened(torch.einsum("md,mnd->mn", hidden, table[candidates]))
    hits = F.pad(candidates[:, 1:] == candidates[:, :1], (1, 0)) & skip_hits
    return -logits.masked_fill(hits, -torch.inf).log_softmax(1)[:, 0].mean()


def candidate_loss(hidden: Tensor, table: Tensor, candidates: Tensor, skip_hits: bool) -> Tensor:
    """hidden (M, D), table (V, D), candidates (M, 1 + N). `skip_hits` leaves out a negative that is the target."""
    form = _FusedLoss.apply if fits_kernels(hidden) else reference_candidate_loss
    return form(hidden, table, candidates, skip_hits)


@part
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
