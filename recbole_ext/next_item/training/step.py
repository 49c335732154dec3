"""A batch's gradients, from one process or from several under DistributedDataParallel."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from recbole_ext import distributed
from recbole_ext.next_item.batches import Batch, Windows
from recbole_ext.next_item.models.batch_means import loss_scale
from recbole_ext.next_item.models.interface import Loss, Model
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.training.pareto import pareto_backward
from recbole_ext.ops.precision import bf16_training


def share_of(windows: Windows, least: int) -> tuple[Windows, int]:
    """This rank's windows of a batch, at least `least` if there are so many, and how many targets they count for.

    A rank that is left with none repeats rank 0's for nothing, since it has to take part in every exchange.
    """
    busy, rank = max(1, min(distributed.size(), len(windows) // least)), distributed.rank()
    if busy > 1:  # Partitioned by size, so that the shares take about as long.
        windows = windows[np.argsort(windows.start - windows.end, kind="stable")[rank if rank < busy else 0 :: busy]]
    return windows, int(windows.n_targets.sum()) if rank < busy else 0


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
    """The forward and backward pass of one batch."""

    def __init__(self, model: Model, settings: NextItemSettings) -> None:
        self.model, self.settings, self.ranks = model, settings, distributed.size()
        self._forward = _Forward(model, settings["precision"] == "bf16")
        self._wrapped: nn.Module = self._forward
        if self.ranks > 1 and any(weight.requires_grad for weight in model.parameters()):
            # Many of RecBole's models hold weights that they never use.
            wrapped = DistributedDataParallel(self._forward, find_unused_parameters=True)
            wrapped.broadcast_buffers = False  # They may be large tables of text: see `share_buffers`.
            self._wrapped = wrapped

    def backward(self, batch: Batch, fraction: float) -> Loss:
        """Set the gradients to the whole batch's, of whose targets `batch` counts for that fraction."""
        with loss_scale(fraction if self.ranks > 1 else None):
            total = self._wrapped(batch)
            if self._forward.loss.penalty is not None:
                return pareto_backward(self._forward.loss, self.model, self.settings)
            total.backward(
                torch.full_like(total, fraction * self.ranks)
            )  # DistributedDataParallel divides by the ranks.
            return self._forward.loss

    def share_buffers(self) -> None:
        """Give every rank the running statistics of rank 0, which are the ones that are saved."""
        saved = self.model.state_dict()
        for name, buffer in self.model.named_buffers() if self.ranks > 1 else ():
            if name in saved:
                dist.broadcast(buffer, 0)
