"""What a model reads beside item ids: columns, text, and which items the user has seen.

A constructor's data set may be recx's or RecBole's own.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.config.kinds import fields_of
from recbole_ext.config.properties import read
from recbole_ext.config.settings import layered
from recbole_ext.data.loading import open_file
from recbole_ext.data.view import DatasetView
from recbole_ext.errors import MissingColumn
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.settings import NextItemSettings, TextSettings
from recbole_ext.next_item.task import NextItemTask
from recbole_ext.next_item.text import text_matrix
from recbole_ext.ops.seen import AGES, COUNTS
from recbole_ext.progress import SILENT

_GAIN = 10  # The offset must reach several units within a few epochs, at a learning rate that suits embeddings.


def train_counts(dataset: Any) -> Tensor:
    """(items) how often each occurs in training."""
    if isinstance(dataset, DatasetView):
        return torch.from_numpy(dataset.data.train_counts)
    return torch.as_tensor(np.bincount(dataset.inter_feat[dataset.iid_field], minlength=dataset.item_num))


def has_times(config: NextItemSettings, dataset: Any) -> bool:
    if isinstance(dataset, DatasetView):
        return dataset.data.seconds is not None
    return config["TIME_FIELD"] in dataset.field2type


def text_of(config: Any, dataset: Any) -> Tensor:
    """(items, W) each item's text vector."""
    if isinstance(dataset, DatasetView):
        assert dataset.data.text is not None
        return torch.from_numpy(dataset.data.text)
    given = {key: config[key] for key in (*fields_of(TextSettings), "dataset", "ITEM_ID_FIELD") if key in config}
    settings = layered([given], NextItemTask().schema(), SILENT)
    tokens = [str(token) for token in dataset.field2id_token[dataset.iid_field]]
    file = open_file(Path(config["data_path"]), "item", settings)
    return torch.from_numpy(text_matrix(file, tokens, settings, SILENT)[0])


class SideColumns(nn.Module):
    """Item or user columns by name, with a row for each id. They follow the model to its device."""

    def __init__(self, names: Sequence[str], table: Any) -> None:
        super().__init__()
        self.names = [name for name in names if name in table]
        for index, name in enumerate(self.names):
            self.register_buffer(f"column_{index}", table[name], persistent=False)

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(f"column_{self.names.index(name)}")


class Domains:
    """How many domains there are and, under RecBole's own loaders, where a batch's labels come from."""

    def __init__(self, config: NextItemSettings, dataset: Any) -> None:
        self._field = config["DOMAIN_FIELD"] or read("overall")["DOMAIN_FIELD"]
        self._list_field = self._field + config["LIST_SUFFIX"]
        self._by_item = None
        if isinstance(dataset, DatasetView):
            self.count = len(dataset.data.domain_tokens)
        else:
            self.count = dataset.num(self._field) - 1 if self._field in dataset.field2type else 0
            if dataset.item_feat is not None and self._field in dataset.item_feat:
                self._by_item = dataset.get_item_feature()[self._field].long()
        if not self.count:
            raise MissingColumn(
                f"{config['model']} needs a `{self._field}` column among the events or items, and {config['dataset']} "
                "has none. Add one with `recx convert --domain`, or name it with DOMAIN_FIELD."
            )

    def of_interaction(self, interaction: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The labels of the tokens, and of the targets. RecBole numbers them from 1."""
        if self._by_item is None:
            targets = interaction[self._field] if self._field in interaction else None  # noqa: SIM401
            labels = batch.layout.unpad(interaction[self._list_field])
        else:
            by_item = self._by_item.to(batch.items.device)
            labels, targets = by_item[batch.items], None if batch.targets is None else by_item[batch.targets]
        return (labels - 1).clamp(min=0), None if targets is None else (targets - 1).clamp(min=0)


class TextProjection(nn.Module):
    """A learned linear map from frozen text vectors to the model's width."""

    text: Tensor

    def __init__(self, text: Tensor, width: int, learning_rate: float | None) -> None:
        """`text` is (items, W), with zeros for padding and missing text. A run stores it with its data."""
        super().__init__()
        self.register_buffer("text", text, persistent=False)
        self.linear = nn.Linear(text.shape[1], width, bias=False)
        self.own_learning_rate = learning_rate

    def forward(self, items: Tensor | None = None) -> Tensor:
        """(T) to (T, D), or all items to (items, D)."""
        return self.linear(self.text if items is None else self.text.index_select(0, items))


class TextInItems(TextProjection):
    """Item vector = id vector + scale x projected text, for inputs and candidates alike.

    Training hides some id vectors at each step, so that text alone learns to stand for an item.
    """

    def __init__(self, text: Tensor, width: int, learning_rate: float | None, scale: float, id_dropout: float) -> None:
        super().__init__(text, width, learning_rate)
        self.scale, self.id_dropout = scale, id_dropout

    def add_to(self, ids: Tensor, items: Tensor | None = None) -> Tensor:
        """`ids` are the id vectors of `items`, or of all items."""
        if self.training and self.id_dropout:
            ids = ids * (torch.rand(len(ids), 1, device=ids.device) >= self.id_dropout)
        return torch.add(ids, self(items), alpha=self.scale)


class TextGate(nn.Module):
    """alpha x text + beta x state (the M2Rec paper's Eq. 16). Both start at 1/2."""

    def __init__(self, width: int, kind: str) -> None:
        """`kind` is scalar, fixed, or position, in which each position moves the two by its own content."""
        super().__init__()
        self.weights = nn.Parameter(torch.full((2,), 0.5), requires_grad=kind != "fixed")
        self.by_position = nn.Linear(2 * width, 2, bias=False) if kind == "position" else None

    def forward(self, text: Tensor, state: Tensor) -> Tensor:
        """(M, D) twice to (M, D)."""
        weights: Tensor = self.weights
        if self.by_position:
            weights = weights * 2 * self.by_position(torch.cat([text, state], dim=-1)).sigmoid()
        return weights[..., :1] * text + weights[..., 1:] * state


class SeenOffset(nn.Module):
    """A constant, plus one term for how many events ago the item last occurred and one for how often it did."""

    no_weight_decay = ("constant", "by_age", "by_count")

    def __init__(self) -> None:
        super().__init__()
        self.constant = nn.Parameter(torch.zeros(()))
        self.by_age, self.by_count = nn.Parameter(torch.zeros(AGES, 1)), nn.Parameter(torch.zeros(COUNTS))

    def forward(self) -> Tensor:
        """(AGES x COUNTS) the offset for each kind of cell."""
        return _GAIN * (self.constant + self.by_age + self.by_count).flatten()
