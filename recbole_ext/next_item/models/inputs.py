"""What a model reads beside item ids: columns, side features and text.

A constructor's data set may be recx's or RecBole's own.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recbole_ext.config.kinds import fields_of
from recbole_ext.config.properties import read
from recbole_ext.config.settings import layered
from recbole_ext.data.dataset import TABLES, Dataset, Split
from recbole_ext.data.loading import open_file
from recbole_ext.data.view import DatasetView
from recbole_ext.errors import MissingColumn, Unsupported
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.settings import NextItemSettings, TextSettings
from recbole_ext.next_item.task import NextItemTask
from recbole_ext.next_item.text import text_matrix
from recbole_ext.progress import SILENT

_BINS, _BLANKED = 16, 0.1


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


class _Feature(nn.Module):
    """A vector for each value of one column. Numbers fall into bins with equal shares of the training values."""

    edges: Tensor | None

    def __init__(self, known: np.ndarray, tokens: int | None, width: int) -> None:
        super().__init__()
        self.vectors = nn.Embedding(tokens or _BINS + 1, width)  # Row 0 is for a blank.
        edges = None if tokens else torch.tensor(np.quantile(known, np.arange(1, _BINS) / _BINS), dtype=torch.float32)
        self.register_buffer("edges", edges)

    def forward(self, values: Tensor, blanked: float = 0.0) -> Tensor:
        """(N) or lists (N, L) to (N, D). Training reads the share `blanked` as blanks, which new histories have."""
        codes = values if self.edges is None else (torch.bucketize(values, self.edges) + 1) * ~values.isnan()
        codes = codes.long().view(len(codes), -1)
        if self.training and blanked:
            codes = codes * (torch.rand(len(codes), 1, device=codes.device) >= blanked)
        present = (codes > 0) | (torch.arange(codes.shape[1], device=codes.device) == 0)
        return (self.vectors(codes) * present[..., None]).sum(1) / present.sum(1, keepdim=True)


class SideFeatures(nn.Module):
    """The columns that `side_features` names, as vectors that are added to those of items and events."""

    def __init__(self, names: Sequence[str], data: Dataset, width: int) -> None:
        super().__init__()
        tables = {table: {x: data.named(table)[x] for x in names if x in data.named(table)} for table in TABLES}
        self._names = {table: list(columns) for table, columns in tables.items()}
        self.features = nn.ModuleDict({table: nn.ModuleList() for table in TABLES})
        sample = data.sample() if tables["columns"] else data
        for table, columns in tables.items():
            for name, values in columns.items():
                known = sample.columns[name][sample.parts <= Split.TRAIN] if table == "columns" else values[1:]
                self._of(table).append(_Feature(known, len(data.column_tokens.get(name, ())), width))
        self._items, self._users = (
            SideColumns(names, {name: torch.tensor(x) for name, x in tables[table].items()}) for table in TABLES[1:]
        )

    def _of(self, table: str) -> Any:
        return self.features[table]

    def _each(self, table: str) -> Iterator[tuple[str, _Feature]]:
        return zip(self._names[table], self._of(table), strict=True)

    def add_to_items(self, x: Tensor, items: Tensor | None) -> Tensor:
        """`x` are the vectors of `items`, or of all items."""
        for name, feature in self._each("item_columns"):
            x = x + feature(self._items[name] if items is None else self._items[name][items])
        return x

    def add_to_events(self, x: Tensor, columns: dict[str, Any]) -> Tensor:
        for name, feature in self._each("columns"):
            x = x + (feature(columns[name], _BLANKED) if name in columns else feature.vectors.weight[0])
        return x

    def add_to_tokens(self, x: Tensor, batch: Batch) -> Tensor:
        for name, feature in self._each("user_columns"):
            users = batch.layout.last * 0 if batch.users is None else batch.users
            values = self._users[name][users]
            values = values.where(users > 0, torch.nan) if values.is_floating_point() else values
            x = x + feature(values, _BLANKED)[batch.layout.rows]
        return x


def own_data(dataset: Any, setting: str) -> Dataset:
    if not isinstance(dataset, DatasetView):
        raise Unsupported(f"{setting} needs recx's own trainer. Use `recx train` or recbole_ext.train.")
    return dataset.data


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
