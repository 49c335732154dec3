"""The weight of AutoCDSR's penalty, from the two losses and the cosine of their gradients (arXiv 2505.21811)."""

import itertools
from functools import cache

import numpy as np
import torch
from torch import Tensor

from recbole_ext.ops.layout import to_device

_MAX_ITERATIONS = 250
_TOLERANCE = 1e-5


def _line_search(aa: float, ab: float, bb: float) -> float:
    """The t in [0, 1] that minimises the norm of a + t·(b - a), given a·a, a·b and b·b."""
    squared_distance = aa - 2 * ab + bb
    return float(np.clip((aa - ab) / squared_distance, 0, 1)) if squared_distance > 0 else 0.0


def min_norm_weights(gram: np.ndarray) -> np.ndarray:
    """The weights β on the simplex that minimise βᵀMβ, for a Gram matrix M of two or more vectors.

    Frank-Wolfe starts from the best pair. In a plane, that pair is optimal unless the vectors surround the origin.
    """
    vertices = np.eye(len(gram))
    pairs = [
        vertices[i] + _line_search(gram[i, i], gram[i, j], gram[j, j]) * (vertices[j] - vertices[i])
        for i, j in itertools.combinations(range(len(gram)), 2)
    ]
    weights = min(pairs, key=lambda pair: pair @ gram @ pair)
    for _ in range(_MAX_ITERATIONS):
        gradient = gram @ weights
        best = gradient.argmin()
        step = _line_search(weights @ gradient, gradient[best], gram[best, best]) * (vertices[best] - weights)
        weights = weights + step
        if np.abs(step).sum() < _TOLERANCE:
            break
    return weights


def _differences(count: int, chosen: int) -> np.ndarray:
    angles = np.arange(count + 1) * np.pi / (2 * count)
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return vectors - vectors[chosen]


def preference_constraints(losses: tuple[float, float], count: int, chosen: int) -> np.ndarray:
    """(active, 2) the rows p_k - p* that the losses violate, where p_k lies at the angle kπ/2K.

    A preference vector points at the loss that may stay large, so k = K favours recommendation.
    """
    rows = _differences(count, chosen)
    return rows[rows @ losses > 0]  # Strict, or p* itself would add a zero row and the minimum would be 0.


def penalty_weight(cosine: float, constraints: np.ndarray) -> float | None:
    """λ for unit gradients, not clipped. None if recommendation gets no positive weight.

    With no constraints this is MGDA (Sener and Koltun, NeurIPS 2018).
    """
    rows = np.vstack([np.eye(2), constraints.reshape(-1, 2)])
    of_recommendation, of_penalty = rows.T @ min_norm_weights(rows @ np.array([[1, cosine], [cosine, 1]]) @ rows.T)
    return float(of_penalty / of_recommendation) if of_recommendation > 0 else None


@cache
def _rows(count: int, chosen: int, device: torch.device) -> Tensor:
    """(2 + K + 1, 2) the two losses' own rows, then every p_k - p*."""
    return to_device(np.vstack([np.eye(2), _differences(count, chosen)]).astype(np.float32), device)


def penalty_weight_on_device(cosine: Tensor, losses: Tensor | None, count: int, chosen: int) -> Tensor:
    """`penalty_weight` in tensors, so that the host does not wait. NaN stands for None, and no `losses` (2) for MGDA.

    The rows that are active together never surround the origin, so the best pair of them is optimal.
    """
    rows = _rows(count, chosen, cosine.device).to(cosine.dtype)
    if losses is None:
        rows = rows[:2]
    else:  # The first row takes the place of those that are not active.
        rows = torch.cat([rows[:2], torch.where((rows[2:] @ losses > 0)[:, None], rows[2:], rows[0])])

    def product(a: Tensor, b: Tensor) -> Tensor:
        return (a * torch.addcmul(b, b.flip(-1), cosine)).sum(-1, keepdim=True)

    start, way = rows[:, None], rows - rows[:, None]
    step = (-product(start, way) / product(way, way)).nan_to_num(0, 0, 0).clamp(0, 1)
    points = torch.addcmul(start, step, way).flatten(0, 1)
    of_recommendation, of_penalty = points.index_select(0, product(points, points).argmin(0))[0]
    return torch.where(of_recommendation > 0, of_penalty / of_recommendation, torch.nan)
