"""The classes of a sampled softmax."""

import torch
from torch import Tensor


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
