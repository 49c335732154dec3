"""Means over a whole batch, of which each rank holds a share.

A step minimises Σ wᵣ·Lᵣ, where wᵣ is rank r's fraction of the targets and Lᵣ is its `batch_loss`. That is one
process's loss if Lᵣ is a mean over targets. Any other term gets there through `batch_mean`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.distributed as dist
from torch import Tensor

_fraction: ContextVar[float | None] = ContextVar("fraction", default=None)


@contextmanager
def loss_scale(fraction: float | None) -> Iterator[None]:
    """A training step in which this rank has that fraction of the targets. None is for a process on its own."""
    token = _fraction.set(fraction)
    try:
        yield
    finally:
        _fraction.reset(token)


def batch_mean(mean: Tensor, count: Tensor | int) -> Tensor:
    """This rank's mean over `count` things, to the mean over all ranks' things. Every rank must call it.

    The gradient reaches this rank's part only, and is divided by wᵣ, which the step multiplies by. So a loss that
    adds any function of the result gets its exact gradient, and the backward pass sends nothing.
    """
    if (fraction := _fraction.get()) is None:
        return mean
    mean, count = mean.float(), count if fraction else 0
    sums = torch.cat([mean.detach().flatten(), mean.new_ones(1)]) * count
    dist.all_reduce(sums)
    return (sums[:-1] / sums[-1]).view_as(mean) + (mean - mean.detach()) * (count / sums[-1] / (fraction or 1))


def weighted_sums(values: list[Tensor]) -> list[Tensor]:
    """Σ wᵣ·value over the ranks, for each value, in one message."""
    if (fraction := _fraction.get()) is None:
        return values
    flat = torch.cat([value.detach().flatten() for value in values]) * fraction
    dist.all_reduce(flat)
    parts = flat.split([value.numel() for value in values])
    return [part.view(value.shape) for part, value in zip(parts, values, strict=True)]
