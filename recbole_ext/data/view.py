"""What a model's constructor gets under recx: a config and a data set that look like RecBole's own."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.errors import InputError


class _Prefixes:
    """Stands for RecBole's (samples, L) tensor of training histories, and slices a row when asked."""

    def __init__(self, data: Dataset, length: int) -> None:
        self._items, self._length = data.items, length
        self.ends = data.targets(Part.TRAIN)
        self.starts = np.maximum(data.first_of(self.ends), self.ends - length)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, sample: int) -> Tensor:
        items = self._items[self.starts[sample] : self.ends[sample]]
        return torch.from_numpy(np.pad(items, (0, self._length - len(items)))).long()


class DatasetView:
    """The part of RecBole's `Dataset` that sequential models use."""

    def __init__(self, data: Dataset, config: dict[str, Any]) -> None:
        self.data, self._config = data, config
        self.uid_field, self.iid_field = config["USER_ID_FIELD"], config["ITEM_ID_FIELD"]
        self.user_num, self.item_num = data.n_users, data.n_items
        self._list_field = self.iid_field + config["LIST_SUFFIX"]
        self.field2seqlen = {self._list_field: config["MAX_ITEM_LIST_LENGTH"]}
        self.field2id_token = {self.uid_field: data.user_tokens, self.iid_field: data.item_tokens} | data.column_tokens

    def num(self, field: str) -> int:
        if field not in self.field2id_token:
            raise InputError(f"{self._config['model']} needs the field {field}. Name it in `required_columns`.")
        return len(self.field2id_token[field])

    def _table(self, table: str, id_field: str) -> dict[str, Tensor]:
        columns = {name: torch.from_numpy(values) for name, values in self.data.named(table).items()}
        ids = {id_field: torch.arange(self.num(id_field))}
        return ids | {name: x if x.is_floating_point() else x.long() for name, x in columns.items()}

    def get_item_feature(self) -> dict[str, Tensor]:
        return self._table("item_columns", self.iid_field)

    def get_user_feature(self) -> dict[str, Tensor]:
        return self._table("user_columns", self.uid_field)

    @property
    def item_counter(self) -> dict[int, int]:
        return {item: count for item, count in enumerate(self.data.train_counts.tolist()) if count}

    @cached_property
    def inter_feat(self) -> dict[str, Any]:
        """The training samples."""
        histories = _Prefixes(self.data, self._config["MAX_ITEM_LIST_LENGTH"])
        targets = histories.ends
        users, items = self.data.owners[self.data.sequence_of(targets)], self.data.items[targets]
        arrays = {self.uid_field: users, self.iid_field: items, "item_length": targets - histories.starts}
        return {name: torch.from_numpy(x).long() for name, x in arrays.items()} | {self._list_field: histories}


def model_arguments(settings: Any, data: Dataset, device: torch.device) -> tuple[Any, DatasetView]:
    # `SequentialRecommender` reads these two names, which no file or result depends on.
    config = settings | {"device": device, "ITEM_LIST_LENGTH_FIELD": "item_length", "NEG_PREFIX": "neg_"}
    return config, DatasetView(data, config)
