"""What training, evaluation and serving ask of a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from recbole_ext import distributed, registry
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.view import model_arguments
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.scores import ItemTable
from recbole_ext.ops.softmax import Offsets
from recbole_ext.user_models.importing import own_attributes

Scorer = Callable[[Batch], Tensor]
_READ_BATCHES = {"encode", "states", "states_and_gates", "run_layers", "embed_batch", "batch_loss", "scorer"}
_READ_BATCHES |= {"recommendation_loss", "prediction_loss", "mixer"}
_fraction: ContextVar[float | None] = ContextVar("fraction", default=None)


@dataclass(frozen=True)
class ProductScorer:
    """A `Scorer` whose scores are states times an item table, plus offsets. Ranking can then do without the matrix."""

    factors: Callable[[Batch], tuple[Tensor, Offsets | None]]
    table: ItemTable

    @property
    def has_kernels(self) -> bool:
        return self.table.has_kernels and bool(self.table.vectors.sum().isfinite())

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        states, offsets = self.factors(batch)
        return offsets.added_to(self.table(states)) if offsets else self.table(states)


@dataclass
class Loss:
    """A batch's loss, with the values to log beside it."""

    total: Tensor
    logs: dict[str, Any] = field(default_factory=dict)  # Averaged over the epoch into the run's history.
    penalty: Tensor | None = None  # To be added with a weight that the Pareto step chooses.


class Model(nn.Module):
    """The base of every model that the next-item trainer runs."""

    causal = False  # Does the output at t depend only on items up to t? Then it can train in one pass.
    masks_items = False  # Does it hide targets itself? Then it can train on whole windows though not causal.
    pools_baskets = False  # Can it read a basket as one token? Otherwise it gets a token for each event.
    reads_trend = False  # Does it need a batch's `replay` and `moments`?
    reads_rules = False  # Does it need a batch's `left_out`?
    takes_bf16 = True  # Can it run under autocast?
    log_scores = True  # Is a score the logarithm of the item's odds, up to a constant? Otherwise it is like the odds.
    settings_read: dict[str, None]  # The keys that it has read so far.
    softmax_samples: int | None = None  # None where the loss is not a sampled softmax.

    def start_epoch(self, epoch: int) -> None:
        """Training is about to run this epoch, counted from 1."""

    def batch_loss(self, batch: Batch) -> Loss:
        """The mean loss over the batch's targets. Under torchrun, other kinds of term need `batch_mean`."""
        raise NotImplementedError

    def scorer(self) -> Scorer:
        """A function from a batch to a new tensor of scores (M, items), without gradients.

        It is valid until the weights change.
        """
        raise NotImplementedError

    def cross_domain_attention(self, batch: Batch) -> Tensor | None:
        """The share of attention that crosses domains, if the model has one: (B) for each history, or () for all."""
        return None


def _knows_of_pooling(model_class: type) -> bool:
    """A user's method that reads a batch may take `items` for all its events, unless the class says otherwise."""
    names = own_attributes(model_class).keys()
    return "pools_baskets" in names or not names & _READ_BATCHES


def build_model(settings: NextItemSettings, data: Dataset, device: torch.device) -> Model:
    model_class = registry.find(settings["model"]).load()
    if issubclass(model_class, Model):
        config, dataset = model_arguments(settings, data, device)
        model = model_class(config, dataset)
        model.settings_read = config.read
        model.pools_baskets &= _knows_of_pooling(model_class)
        return model.to(device)
    from recbole_ext.next_item.models.adapter import PrefixAdapter  # Imports RecBole's data package, which is slow.

    return PrefixAdapter(model_class, settings, data, device).to(device)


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


def is_shared_step() -> bool:
    """Whether other ranks take part in this training step."""
    return _fraction.get() is not None


def weighted_sums(values: list[Tensor]) -> list[Tensor]:
    """Σ wᵣ·value over the ranks, for each value. Of a sparse table, only the rows that any rank has are sent."""
    if (fraction := _fraction.get()) is None:
        return values
    rows = [distributed.union(value._indices()[0]) if value.is_sparse else None for value in values]

    def dense(value: Tensor, own: Tensor | None) -> Tensor:
        if own is None:
            return value.detach()
        places, entries = torch.searchsorted(own, value._indices()[0].contiguous()), value._values()
        return entries.new_zeros(len(own), *entries.shape[1:]).index_add_(0, places, entries)

    parts = list(map(dense, values, rows))
    flat = torch.cat([part.flatten() for part in parts]) * fraction
    dist.all_reduce(flat)
    sums = (x.view(part.shape) for x, part in zip(flat.split([part.numel() for part in parts]), parts, strict=True))
    return [
        x
        if own is None
        else torch.sparse_coo_tensor(own[None], x, value.shape, is_coalesced=True, check_invariants=False)
        for x, own, value in zip(sums, rows, values, strict=True)
    ]
