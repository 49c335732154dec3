"""Softmax cross-entropy in which each of M targets has candidates of its own. Candidate 0 is the target."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from numpy import ndarray
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops.precision import widened
from recbole_ext.ops.simd import fits_kernels, workers


def reference_candidate_loss(hidden: Tensor, table: Tensor, candidates: Tensor, skip_hits: bool) -> Tensor:
    logits = widened(torch.einsum("md,mnd->mn", hidden, table[candidates]))
    hits = F.pad(candidates[:, 1:] == candidates[:, :1], (1, 0)) & skip_hits
    return -logits.masked_fill(hits, -torch.inf).log_softmax(1)[:, 0].mean()


def candidate_loss(hidden: Tensor, table: Tensor, candidates: Tensor, skip_hits: bool) -> Tensor:
    """hidden (M, D), table (V, D), candidates (M, 1 + N). `skip_hits` leaves out a negative that is the target."""
    form = _Fused.apply if fits_kernels(hidden) else reference_candidate_loss
    return form(hidden, table, candidates, skip_hits)


@njit(parallel=True, cache=True, fastmath={"reassoc", "contract"})
def _kernel(hidden: ndarray, table: ndarray, candidates: ndarray, skip_hits: bool, out: tuple[ndarray, ...]) -> None:
    losses, dhidden, dtable = out
    for worker in prange(len(dtable)):
        logits = np.empty(candidates.shape[1], np.float32)
        for row in range(np.intp(worker), len(hidden), len(dtable)):
            state, chosen, dstate = hidden[row], candidates[row], dhidden[row]
            for n in range(len(chosen)):
                vector, product = table[chosen[n]], np.float32(0)
                for d in range(len(state)):
                    product += state[d] * vector[d]
                logits[n] = -np.inf if skip_hits and n and chosen[n] == chosen[0] else product
            peak, own, total = logits.max(), logits[0], np.float32(0)
            for n in range(len(chosen)):
                logits[n] = np.exp(logits[n] - peak)
                total += logits[n]
            losses[row], logits[0] = peak + np.log(total) - own, logits[0] - total
            for n in range(len(chosen)):
                vector, dvector, weight = table[chosen[n]], dtable[worker, chosen[n]], logits[n] / total
                for d in range(len(state)):
                    dstate[d] += weight * vector[d]
                for d in range(len(state)):
                    dvector[d] += weight * state[d]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, table: Tensor, candidates: Tensor, skip_hits: bool) -> Tensor:
        out = torch.empty(len(hidden)), torch.zeros(hidden.shape), torch.zeros(workers(), *table.shape)
        arrays = (x.detach().contiguous().numpy() for x in (hidden, table, candidates))
        _kernel(*arrays, skip_hits, tuple(x.numpy() for x in out))
        ctx.save_for_backward(out[1], out[2].sum(0))
        return out[0].mean()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        scale = upstream / len(ctx.saved_tensors[0])
        return *(gradient * scale for gradient in ctx.saved_tensors), None, None
