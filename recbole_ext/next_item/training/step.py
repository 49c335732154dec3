"""A batch's gradients, from one process or from several under DistributedDataParallel.

If the loss has a penalty, its weight is chosen at each step from the two gradients.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from recbole_ext import distributed
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.autocdsr import AutoCDSRSettings
from recbole_ext.next_item.models.interface import Loss, Model, loss_scale, weighted_sums
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.pareto import penalty_weight_on_device
from recbole_ext.ops.precision import bf16_training

Gradients = dict[str, Tensor]
_ROUNDING = 1e-5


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


def choose_weight(loss: Loss, main: Gradients, penalty: Gradients, settings: AutoCDSRSettings) -> dict[str, Tensor]:
    """`penalty_weight`, with what to log beside it."""
    assert loss.penalty is not None
    skipped = () if settings["pareto_item_table"] else ("item_embedding.weight",)
    shared = [name for name in penalty if name in main and name not in skipped]
    a, b = (torch.cat(side) for side in zip(*(_aligned(main[name], penalty[name]) for name in shared), strict=True))
    main_size, penalty_size = a.norm(), b.norm()
    usable = (main_size * penalty_size > 0) & (main_size * penalty_size).isfinite()
    cosine = torch.where(usable, a @ b / (main_size * penalty_size), 0).clamp(-1, 1)
    count, chosen = settings["preference_count"], settings["preference_index"]
    losses = torch.stack([loss.total, loss.penalty]).detach() if settings["penalty_weight"] == "pareto" else None
    weight = penalty_weight_on_device(cosine, losses, count, count if chosen is None else chosen)
    weight = torch.where(usable, weight, torch.nan)
    clipped = weight.nan_to_num(0).clamp(0, 1)  # A negative weight would reward cross-domain attention.
    rescaled = torch.where(usable, clipped * main_size / penalty_size, 0) if settings["pareto_rescale"] else clipped
    return {
        "penalty_weight": rescaled,
        "gradient_cosine": cosine,
        "pareto_unsolved": weight.isnan(),
        "pareto_clipped": (weight - clipped).abs() > _ROUNDING,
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
        if name in penalty:
            gradient = weight * penalty[name] if gradient is None else gradient + weight * penalty[name]
        parameter.grad = gradient if gradient is None or gradient.is_sparse else gradient.contiguous()
    return Loss(total + weight * penalty_loss, loss.logs | logs)


class _Forward(nn.Module):
    """`batch_loss` as `forward`, which is all that DistributedDataParallel watches.

    The whole loss leaves as an attribute. As outputs, total and penalty would be tied into one graph, and the
    penalty's backward pass would run through the softmax.
    """

    loss: Loss

    def __init__(self, model: Model, bf16: bool) -> None:
        super().__init__()
        self.model, self.bf16 = model, bf16

    def forward(self, batch: Batch) -> Tensor:
        with bf16_training(batch.layout.device, self.bf16):
            self.loss = self.model.batch_loss(batch)
        return self.loss.total


class Step:
    """The forward and backward pass of one batch. Of a sparse `table`, only the touched rows are sent."""

    def __init__(self, model: Model, settings: NextItemSettings, table: nn.Embedding | None = None) -> None:
        self.model, self.settings, self.ranks, self._table = model, settings, distributed.size(), table
        self._forward = _Forward(model, settings["precision"] == "bf16" and model.takes_bf16)
        self._wrapped: nn.Module = self._forward
        if self.ranks > 1:
            own = [table.weight.requires_grad_(False)] if table else []  # DistributedDataParallel then leaves it out.
            if any(weight.requires_grad for weight in model.parameters()):
                # Many of RecBole's models hold weights that they never use.
                wrapped = DistributedDataParallel(self._forward, find_unused_parameters=True)
                wrapped.broadcast_buffers = False  # They may be large tables of text: see `share_buffers`.
                self._wrapped = wrapped
            for weight in own:
                weight.requires_grad_(True)

    def backward(self, batch: Batch, fraction: float) -> Loss:
        """Set the gradients to the whole batch's, of whose targets `batch` counts for that fraction."""
        with loss_scale(fraction if self.ranks > 1 else None):
            total = self._wrapped(batch)
            if self._forward.loss.penalty is not None:
                return pareto_backward(self._forward.loss, self.model, self.settings)
            total.backward(torch.full_like(total, fraction * self.ranks))  # DistributedDataParallel divides by that.
        if self._table and self.ranks > 1:
            assert self._table.weight.grad is not None
            with loss_scale(1 / self.ranks):
                [self._table.weight.grad] = weighted_sums([self._table.weight.grad])
        return self._forward.loss

    def share_buffers(self) -> None:
        """Give every rank the running statistics of rank 0, which are the ones that are saved."""
        saved = self.model.state_dict()
        for name, buffer in self.model.named_buffers() if self.ranks > 1 else ():
            if name in saved:
                dist.broadcast(buffer, 0)
