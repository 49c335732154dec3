"""What recx's recommenders share: the item table, the loss, and RecBole's three methods."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
import torch
from recbole.model.abstract_recommender import SequentialRecommender
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext import distributed
from recbole_ext.config import properties
from recbole_ext.data.dataset import SECONDS
from recbole_ext.data.replay import Replay
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.inputs import SideColumns, SideFeatures, TextInItems, own_data, text_of, train_counts
from recbole_ext.next_item.models.interface import Loss, Model, ProductScorer, Scorer, batch_mean, is_shared_step
from recbole_ext.next_item.models.mamba import Mamba
from recbole_ext.next_item.models.terms import RepeatTerm, SeenOffset, TrendTerm
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layers import pick, unit_vectors
from recbole_ext.ops.layout import Layout, is_accelerator
from recbole_ext.ops.precision import widened
from recbole_ext.ops.scores import ItemTable
from recbole_ext.ops.softmax import (
    Offsets,
    candidate_loss,
    inclusion_probabilities,
    sample_classes,
    sample_fixed_classes,
    softmax_loss,
    weighted_softmax_loss,
)

_MOST_FOR_FULL_SOFTMAX = 100_000
_LEAST_SAMPLES = {"auto": 4096, "sampled": 2048}


def softmax_samples(setting: int | str, n_items: int) -> int | None:
    """None for the full softmax. The number grows with the root of the catalogue: a million items get 8,192."""
    if isinstance(setting, int):
        return setting
    if setting == "full" or (setting == "auto" and n_items <= _MOST_FOR_FULL_SOFTMAX):
        return None
    return max(_LEAST_SAMPLES[setting], 2 ** round(math.log2(8 * math.sqrt(n_items))))


def uniform_negatives(targets: Tensor, n_items: int) -> Tensor:
    """For each target, another item. `n_items` counts padding."""
    return (targets - 1 + torch.randint_like(targets, 1, max(2, n_items - 1))) % (n_items - 1) + 1


def _sample_for_all_ranks(probabilities: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rank 0's sample, with every rank's targets. One process would draw the same, and all touch the same rows."""
    everyones = distributed.union(targets)
    classes = distributed.union(targets[:0] if distributed.rank() else sample_classes(probabilities, everyones)[0])
    return classes, torch.searchsorted(classes, targets), -probabilities.index_fill(0, everyones, 1.0)[classes].log()


class PackedRecommender(SequentialRecommender, Model):
    """A subclass builds its layers, calls `initialise`, and implements `encode`."""

    Settings: ClassVar[type] = NextItemSettings  # A subclass may declare the types of its own settings here.
    defaults: ClassVar[dict[str, Any]] = properties.read("packed")  # A subclass may add its own here.
    causal = pools_baskets = True
    needs_times = False
    text_in_items = True  # Whether, under use_text, the item vectors include the text.
    padding_is_class = False  # In the full softmax.
    skips_drawn_targets = True  # Whether one of the `uniform_negatives` that is the target is left out.
    n_items: int
    max_seq_length: int
    class_bias: Tensor
    sample_probabilities: Tensor | None

    @classmethod
    def required_columns(cls, config: Any) -> Sequence[str]:
        """The columns of the .inter, .item and .user files that the model reads, beside ids and times."""
        return ()

    def __init__(self, config: NextItemSettings, dataset: Any, width: int | None = None) -> None:
        super().__init__(config, dataset)
        width = width or config["hidden_size"]
        self.loss_type, self.embedding_noise = config["loss_type"], config["embedding_noise"]
        self.TIME_SEQ = config["TIME_FIELD"] + config["LIST_SUFFIX"]
        names = self.required_columns(config)
        self.item_columns = SideColumns(names, dataset.get_item_feature() if names else {})
        self.user_columns = SideColumns(names, dataset.get_user_feature() if names else {})
        of_events = (name for name in names if name not in (*self.item_columns.names, *self.user_columns.names))
        self._event_field = (config["EVENT_FIELD"] or "event") if config["use_events"] else ""
        self._list_fields = {name: name + config["LIST_SUFFIX"] for name in [*of_events, self._event_field] if name}
        self.event_type_embedding = nn.Embedding(dataset.num(self._event_field), width) if self._event_field else None
        self.item_embedding = nn.Embedding(self.n_items, width, padding_idx=0)
        self.register_buffer("class_bias", torch.zeros(self.n_items), persistent=False)
        self._temperature, self._negatives = config["cosine_temperature"], config["uniform_negatives"]
        samples = softmax_samples(config["softmax_samples"], self.n_items)
        self.softmax_samples = samples = None if self.loss_type != "CE" or self._negatives else samples
        self.seen_offset = SeenOffset() if config["seen_offset"] and not config["repeat_term"] else None
        probabilities = inclusion_probabilities(train_counts(dataset)[1:], samples) if samples else None
        self.register_buffer("sample_probabilities", probabilities, persistent=False)
        self.item_text = None
        if config["use_text"] and self.text_in_items:
            options = config["text_learning_rate"], config["text_scale"], config["id_dropout"]
            self.item_text = TextInItems(text_of(config, dataset), width, *options)
        self.side_features = self.repeat_term = self.trend_term = None
        if features := config["side_features"]:
            self.side_features = SideFeatures(features, own_data(dataset, "side_features"), width)
        if terms := [key for key in ("repeat_term", "trend_term") if cast(Any, config)[key]]:
            replay, self.reads_trend = Replay(own_data(dataset, terms[0]), config, training_only=True), True
            self.repeat_term = RepeatTerm(replay) if config["repeat_term"] else None
            self.trend_term = TrendTerm(replay, self.n_items, config["train_days"]) if config["trend_term"] else None
        if self.item_text or self.trend_term:
            # An item with no training events is its text or its trend alone, as a new one is. As a class it could
            # only learn that it is never the answer.
            self.class_bias[train_counts(dataset) == 0] = -torch.inf

    def initialise(self, std: float | None, mamba_init: str = "recbole") -> None:
        """Draw linear and embedding weights from N(0, std²), or by Xavier's rule for None, and zero the linear biases.

        The released Mamba recommenders do this inside Mamba too, which starts every step size near 0.69.
        """
        mambas = [module for module in self.modules() if isinstance(module, Mamba)]
        kept = {part for mamba in mambas for part in mamba.modules()} if mamba_init == "package" else set()
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding) and module not in kept:
                nn.init.normal_(module.weight, std=math.sqrt(2 / sum(module.weight.shape)) if std is None else std)
                if isinstance(module, nn.Linear) and module.bias is not None:
                    nn.init.zeros_(module.bias)
        self.item_embedding.weight.data[0] = 0
        self.item_embedding.weight.data[self.class_bias.isinf()] = 0

    def encode(self, batch: Batch) -> Tensor:
        """(M, D) the state at each place where the batch is read."""
        raise NotImplementedError

    def embed(self, items: Tensor) -> Tensor:
        """(T) to (T, D)."""
        x = self.item_embedding(items)
        if self.item_text:
            x = self.item_text.add_to(x, items)
        if self.side_features:
            x = self.side_features.add_to_items(x, items)
        if self.embedding_noise:
            x = x + self.embedding_noise * x.detach().square().mean(-1, keepdim=True).sqrt() * torch.randn_like(x)
        return x

    def embed_batch(self, batch: Batch) -> Tensor:
        """(T, D) each token's input. An event's is the vector of its item, plus those of its type and its features."""
        x, columns = self.embed(batch.lines.items), batch.lines.columns
        if self.event_type_embedding:
            x = x + self.event_type_embedding(columns[self._event_field])
        if not self.side_features:
            return batch.lines.pool(x)
        return self.side_features.add_to_tokens(batch.lines.pool(self.side_features.add_to_events(x, columns)), batch)

    def item_vectors(self, items: Tensor | None = None) -> Tensor:
        """What states are scored against: (C, D) for the given items, or (V, D) for all."""
        ids = self.item_embedding.weight if items is None else self.item_embedding(items)
        vectors = self.item_text.add_to(ids, items) if self.item_text else ids
        return self.side_features.add_to_items(vectors, items) if self.side_features else vectors

    def scored_states(self, states: Tensor) -> Tensor:
        """A score is the product of these (M, D) with `scored_items`."""
        return unit_vectors(widened(states), 1e-6) / self._temperature if self._temperature else states

    def scored_items(self, items: Tensor | None = None) -> Tensor:
        vectors = self.item_vectors(items)
        return unit_vectors(widened(vectors), 1e-6) if self._temperature else vectors

    def seen_offsets(self, batch: Batch | None, classes: Tensor | int) -> Offsets | None:
        """For the items in each place's history. `classes` are the items of the logits' columns, or the first item."""
        if batch is None or not (self.seen_offset or self.repeat_term):
            return None
        column_of, on_device = np.arange(self.n_items, dtype=np.int32), None
        if isinstance(classes, Tensor) and is_accelerator(classes.device):  # From `sample_fixed_classes`.
            columns = torch.arange(len(classes) - 1, device=classes.device)
            on_device = classes.new_full((self.n_items,), len(columns)).index_copy_(0, classes[:-1], columns)
        else:
            chosen = column_of[classes:] if isinstance(classes, int) else classes.numpy()
            column_of = np.full(self.n_items, -1, np.int32)
            column_of[chosen] = np.arange(len(chosen))
            column_of[0] = -1
        if self.repeat_term:
            pairs, amounts = self.repeat_term(batch, column_of)
            return Offsets(pairs, amounts, on_device)
        assert self.seen_offset
        return Offsets(batch.seen(column_of), self.seen_offset(), on_device)

    def _softmax_loss(self, states: Tensor, targets: Tensor, batch: Batch | None) -> Tensor:
        """Over all items, or over a sample that the batch shares."""
        bias = self.class_bias.index_fill(0, targets, 0.0)  # A masked history item may have no training count.
        if self.sample_probabilities is None:
            first = 0 if self.padding_is_class else 1
            classes, offsets = torch.arange(first, self.n_items, device=bias.device), self.seen_offsets(batch, first)
            table, places, bias = self.scored_items()[first:], targets - first, bias[first:]
        else:
            sample: Any = _sample_for_all_ranks if self.item_embedding.sparse and is_shared_step() else sample_classes
            if is_accelerator(targets.device):
                sample = partial(sample_fixed_classes, expected=self.softmax_samples or 0)
            drawn, places, correction = sample(self.sample_probabilities, targets - 1)
            offsets = self.seen_offsets(batch, classes := drawn + 1)
            table, bias = self.scored_items(classes), bias[classes] + correction
        if batch is None or (batch.target_rows is None and not self.trend_term):
            return softmax_loss(states, table, places, bias, offsets)
        rows = np.arange(len(places)) if batch.target_rows is None else batch.target_rows
        weights = batch.layout.tensor(np.bincount(rows)[rows].astype(np.float32) ** -0.5)
        trend = self.trend_term.for_loss(batch, classes) if self.trend_term else None
        loss = weighted_softmax_loss(states, table, batch.layout.tensor(rows), places, weights, bias, offsets, trend)
        return loss if batch.target_rows is None or batch.hidden else batch_mean(loss, weights.sum())

    def prediction_loss(self, states: Tensor, targets: Tensor | None, batch: Batch | None = None) -> Tensor:
        """States (M, D) and their targets to the mean loss. Pooled baskets and the learned terms need the batch too.

        In the softmax, a basket's targets together weigh the root of their number.
        """
        assert targets is not None
        states = self.scored_states(states)
        if self.loss_type == "CE" and not self._negatives:
            return self._softmax_loss(states, targets, batch)
        rows = None if batch is None or batch.target_rows is None else batch.layout.tensor(batch.target_rows)
        states = pick(states, rows)
        if self.loss_type == "BPR":
            negatives = uniform_negatives(targets, self.n_items)
            margin = (states * (self.scored_items(targets) - self.scored_items(negatives))).sum(-1)
            if offsets := self.seen_offsets(batch, 0):
                margin = margin + offsets.at(targets, rows) - offsets.at(negatives, rows)
            return -F.logsigmoid(margin).mean()
        negatives = torch.randint(1, self.n_items, (len(targets), self._negatives or 0), device=targets.device)
        candidates = torch.cat([targets[:, None], negatives], 1)
        return candidate_loss(states, self.scored_items(), candidates, self.skips_drawn_targets)

    def batch_loss(self, batch: Batch) -> Loss:
        return Loss(self.prediction_loss(self.encode(batch), batch.targets, batch))

    def _factors(self, batch: Batch) -> tuple[Tensor, Offsets | None]:
        return widened(self.scored_states(self.encode(batch))), self.seen_offsets(batch, 0)

    def scorer(self) -> Scorer:
        products, trend = ProductScorer(self._factors, ItemTable(self.scored_items().detach())), self.trend_term
        return (lambda batch: trend.add_to(products(batch), batch)) if trend else products

    # RecBole's interface, on its right-padded prefixes.

    def pack(self, interaction: Any) -> Batch:
        padded = interaction[self.ITEM_SEQ]
        layout = Layout(interaction[self.ITEM_SEQ_LEN].cpu().numpy(), padded.device)
        fields = getattr(interaction, "interaction", interaction)  # RecBole's `Interaction`, or a dictionary.
        columns: dict[str, Any] = {name: layout.unpad(fields[field]) for name, field in self._list_fields.items()}
        if self.needs_times:
            columns[SECONDS] = layout.unpad(fields[self.TIME_SEQ]).cpu().double().numpy()
        targets, of_targets = fields.get(self.POS_ITEM_ID), {n: fields[n] for n in self._list_fields if n in fields}
        return Batch(layout, layout.unpad(padded), layout.last, targets, fields.get(self.USER_ID), columns, of_targets)

    def calculate_loss(self, interaction: Any) -> Tensor:
        return self.batch_loss(self.pack(interaction)).total

    def predict(self, interaction: Any) -> Tensor:
        batch, items = self.pack(interaction), interaction[self.ITEM_ID]
        scores = (self.scored_states(self.encode(batch)) * self.scored_items(items)).sum(-1)
        return scores + offsets.at(items) if (offsets := self.seen_offsets(batch, 0)) else scores

    def full_sort_predict(self, interaction: Any) -> Tensor:
        states, offsets = self._factors(self.pack(interaction))
        scores = states @ self.scored_items().T
        return offsets.added_to(scores) if offsets else scores
