"""What a model's constructor reads from its data set, be that recx's or RecBole's own."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext.config.properties import overall
from recbole_ext.config.schema import TEXT_KEYS
from recbole_ext.config.settings import Settings, resolve
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.data.loading import open_file
from recbole_ext.errors import InputError
from recbole_ext.next_item.batches import Batch, prefixes
from recbole_ext.next_item.text.vectors import text_matrix
from recbole_ext.progress import SILENT


class _Prefixes:
    """Stands for RecBole's (samples, L) tensor of training histories, and slices a row when asked."""

    def __init__(self, data: Dataset, length: int) -> None:
        self._items, self._length = data.items, length
        self.windows = prefixes(data, data.targets(Part.TRAIN), length)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, sample: int) -> Tensor:
        items = self._items[self.windows.start[sample] : self.windows.end[sample]]
        return torch.from_numpy(np.pad(items, (0, self._length - len(items)))).long()


class DatasetView:
    """The part of RecBole's `Dataset` that models of ids alone use."""

    def __init__(self, data: Dataset, config: Settings) -> None:
        self.data, self._config = data, config
        self.uid_field, self.iid_field = config["USER_ID_FIELD"], config["ITEM_ID_FIELD"]
        self.user_num, self.item_num = data.n_users, data.n_items
        self._list_field = self.iid_field + config["LIST_SUFFIX"]
        self.field2seqlen = {self._list_field: config["MAX_ITEM_LIST_LENGTH"]}
        self.field2id_token = {self.uid_field: data.user_tokens, self.iid_field: data.item_tokens}

    def num(self, field: str) -> int:
        if field not in self.field2id_token:
            raise InputError(f"{self._config['model']} needs the field {field}, and recx gives models ids only.")
        return len(self.field2id_token[field])

    @property
    def item_counter(self) -> dict[int, int]:
        return {item: count for item, count in enumerate(self.data.train_counts.tolist()) if count}

    @cached_property
    def inter_feat(self) -> dict[str, Any]:
        """The training samples."""
        histories = _Prefixes(self.data, self._config["MAX_ITEM_LIST_LENGTH"])
        targets = histories.windows.end
        return {
            self.uid_field: torch.from_numpy(self.data.owners[self.data.sequence_of(targets)]).long(),
            self.iid_field: torch.from_numpy(self.data.items[targets]).long(),
            self._list_field: histories,
            self._config["ITEM_LIST_LENGTH_FIELD"]: torch.from_numpy(targets - histories.windows.start),
        }


def train_counts(dataset: Any) -> Tensor:
    """(items) how often each occurs in training."""
    if isinstance(dataset, DatasetView):
        return torch.from_numpy(dataset.data.train_counts)
    return torch.as_tensor(np.bincount(dataset.inter_feat[dataset.iid_field], minlength=dataset.item_num))


def features_of(dataset: Any) -> tuple[Tensor, Tensor]:
    """Categorical codes of the items and of the users, (rows, features) each."""
    if isinstance(dataset, DatasetView):
        return torch.as_tensor(dataset.data.item_features).long(), torch.as_tensor(dataset.data.user_features).long()

    def codes(table: Any, key: str, otherwise: Tensor) -> Tensor:
        names = [name for name in (table.columns if table is not None else ()) if name != key]
        tokens = [torch.as_tensor(table[name]).long() for name in names if dataset.field2type[name].value == "token"]
        return torch.stack(tokens or [otherwise], dim=1)

    items = codes(dataset.item_feat, dataset.iid_field, torch.arange(dataset.item_num))
    return items, codes(dataset.user_feat, dataset.uid_field, torch.ones(dataset.user_num, dtype=torch.long))


def has_times(config: Settings, dataset: Any) -> bool:
    if isinstance(dataset, DatasetView):
        return dataset.data.seconds is not None
    return config["TIME_FIELD"] in dataset.field2type


def text_of(config: Settings, dataset: Any) -> Tensor:
    """(items, W) each item's text vector."""
    if isinstance(dataset, DatasetView):
        assert dataset.data.text is not None
        return torch.from_numpy(dataset.data.text)
    given = {key: config[key] for key in (*TEXT_KEYS, "dataset", "ITEM_ID_FIELD") if key in config}
    settings = resolve([given], needs_model=False)
    tokens = [str(token) for token in dataset.field2id_token[dataset.iid_field]]
    return torch.from_numpy(
        text_matrix(open_file(Path(config["data_path"]), "item", settings), tokens, settings, SILENT)[0]
    )


class Domains:
    """How many domains there are and, under RecBole's own loaders, where a batch's labels come from."""

    def __init__(self, config: Settings, dataset: Any) -> None:
        self._field = config["DOMAIN_FIELD"] or overall()["DOMAIN_FIELD"]
        self._list_field = self._field + config["LIST_SUFFIX"]
        self._by_item = None
        if isinstance(dataset, DatasetView):
            self.count = len(dataset.data.domain_tokens)
        else:
            self.count = dataset.num(self._field) - 1 if self._field in dataset.field2type else 0
            if dataset.item_feat is not None and self._field in dataset.item_feat:
                self._by_item = dataset.get_item_feature()[self._field].long()
        if not self.count:
            raise InputError(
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
