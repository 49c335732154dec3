"""The backward pass of a loss with a penalty, whose weight is chosen at each step from the two gradients."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.next_item.models.autocdsr import AutoCDSRSettings
from recbole_ext.next_item.models.batch_means import weighted_sums
from recbole_ext.next_item.models.interface import Loss
from recbole_ext.ops.pareto import penalty_weight, preference_constraints

Gradients = dict[str, Tensor]


def gradients(loss: Tensor, model: nn.Module, keep_graph: bool) -> Gradients:
    """By name, for the parameters that the loss reaches."""
    named = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    found = torch.autograd.grad(loss, list(named.values()), retain_graph=keep_graph, allow_unused=True)
    return {name: gradient for name, gradient in zip(named, found, strict=True) if gradient is not None}


def _aligned(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two gradients of one weight, flat. Of a deferred table, only the rows that either has."""
    if a.is_sparse:
        a, b = (a + 0 * b).coalesce().values(), (b + 0 * a).coalesce().values()
    return a.flatten(), b.flatten()


def choose_weight(loss: Loss, main: Gradients, penalty: Gradients, settings: AutoCDSRSettings) -> dict[str, float]:
    """`penalty_weight`, with what to log beside it."""
    assert loss.penalty is not None
    skipped = () if settings["pareto_item_table"] else ("item_embedding.weight",)
    shared = [name for name in penalty if name in main and name not in skipped]
    a, b = (torch.cat(side) for side in zip(*(_aligned(main[name], penalty[name]) for name in shared), strict=True))
    numbers = torch.stack([a.norm(), b.norm(), a @ b, loss.total, loss.penalty])
    main_size, penalty_size, product, *losses = numbers.tolist()
    weight, cosine = None, 0.0
    if 0 < main_size * penalty_size < math.inf:
        cosine = min(1.0, max(-1.0, product / (main_size * penalty_size)))
        constraints = np.empty((0, 2))
        if settings["penalty_weight"] == "pareto":
            count, chosen = settings["preference_count"], settings["preference_index"]
            constraints = preference_constraints((losses[0], losses[1]), count, count if chosen is None else chosen)
        weight = penalty_weight(cosine, constraints)
    # A negative weight would reward cross-domain attention.
    clipped = min(1.0, max(0.0, weight or 0.0))
    return {
        "penalty_weight": clipped * main_size / penalty_size if clipped and settings["pareto_rescale"] else clipped,
        "gradient_cosine": cosine,
        "pareto_unsolved": float(weight is None),
        "pareto_clipped": float(weight is not None and abs(weight - clipped) > 1e-9),
    }


def pareto_backward(loss: Loss, model: nn.Module, settings: Any) -> Loss:
    """Set every gradient to that of total + λ·penalty, with λ held constant, and return that loss.

    The penalty's own pass never reaches the softmax, so that is computed once. Under torchrun both gradients are
    summed over the ranks first, so that all choose the λ that one process would.
    """
    assert loss.penalty is not None
    penalty = gradients(loss.penalty, model, keep_graph=True)
    main = gradients(loss.total, model, keep_graph=False)
    total, penalty_loss, *summed = weighted_sums([loss.total, loss.penalty, *main.values(), *penalty.values()])
    main = dict(zip(main, summed[: len(main)], strict=True))
    penalty = dict(zip(penalty, summed[len(main) :], strict=True))
    logs = choose_weight(Loss(total, penalty=penalty_loss), main, penalty, settings)
    weight = logs["penalty_weight"]
    for name, parameter in model.named_parameters():
        gradient = main.get(name)
        if weight and name in penalty:
            gradient = weight * penalty[name] if gradient is None else gradient.add(penalty[name], alpha=weight)
        parameter.grad = gradient if gradient is None or gradient.is_sparse else gradient.contiguous()
    return Loss(total + weight * penalty_loss, loss.logs | {name: torch.tensor(value) for name, value in logs.items()})
