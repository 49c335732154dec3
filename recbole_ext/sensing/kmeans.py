"""The server's clustering of prototypes."""

import torch
from torch import Tensor

_MOST_STEPS, _TOLERANCE = 300, 1e-4
_DISTANCES_AT_ONCE = 2**22


def k_means(points: Tensor, start: Tensor) -> Tensor:
    """Lloyd's steps on points (N, D) from centres (K, D), with scikit-learn's stopping rule.

    An empty cluster keeps its centre. scikit-learn's KMeans would move it to the farthest point.
    """
    centres, limit = start, _TOLERANCE * points.var(0, correction=0).mean()
    for _ in range(_MOST_STEPS):
        offsets = centres.square().sum(1) / -2
        parts = points.split(max(1, _DISTANCES_AT_ONCE // len(centres)))
        nearest = torch.cat([torch.addmm(offsets, part, centres.T).max(1).indices for part in parts])
        counts = torch.bincount(nearest, minlength=len(centres))[:, None]
        sums = torch.zeros_like(centres).index_add_(0, nearest, points)
        centres, previous = torch.where(counts > 0, sums / counts, centres), centres
        if (centres - previous).square().sum() <= limit:
            break
    return centres
