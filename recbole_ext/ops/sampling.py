"""The classes of a sampled softmax."""

import torch
from torch import Tensor


def inclusion_probabilities(counts: Tensor, expected: int) -> Tensor:
    """(V) each item's chance of being drawn, by its training count. They sum to at most `expected`."""
    weights = (counts.double() + 1) ** 0.75
    return (expected * weights / weights.sum()).clamp(max=1).float()


def sample_classes(chances: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The classes (C), each target's place among them (M), and the bias (C) to add to their logits.

    Every item is drawn on its own, and the batch's targets are always in. With the bias -log(chance), the sum of
    exponentials over the classes is an unbiased estimate of that over all items. No item appears twice, so a target
    is never its own negative. C depends on the targets, so on a GPU the host waits here to learn it.
    """
    chances = chances.index_fill(0, targets, 1.0)
    classes = (torch.rand_like(chances) < chances).nonzero().squeeze(1)
    return classes, torch.searchsorted(classes, targets), -chances[classes].log()
