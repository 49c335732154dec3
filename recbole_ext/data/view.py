"""What a model's constructor gets under recx: a config and a data set that look like RecBole's own."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from recbole_ext.data.dataset import Dataset


class Config(dict):
    """The settings, which remember what a model reads of them."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.read: dict[str, None] = {}

    def __getitem__(self, key: str) -> Any:
        self.read[key] = None
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read[key] = None
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:
        self.read.update(dict.fromkeys(super().__iter__()))
        return super().__iter__()

    def items(self) -> Any:
        return [(key, self[key]) for key in self]

    def __reduce__(self) -> Any:
        return type(self), (dict(self),)


class DatasetView:
    """The quick part of RecBole's `Dataset`. The rest is built when a model asks for it."""

    def __init__(self, data: Dataset, config: dict[str, Any]) -> None:
        self.data, self._config = data, config
        self.uid_field, self.iid_field = config["USER_ID_FIELD"], config["ITEM_ID_FIELD"]
        self.user_num, self.item_num = data.n_users, data.n_items
        self.field2id_token = {self.uid_field: data.user_tokens, self.iid_field: data.item_tokens} | data.column_tokens

    def num(self, field: str) -> int:
        return len(self.field2id_token[field]) if field in self.field2id_token else self._whole.num(field)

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
    def _whole(self) -> Any:
        from recbole_ext.data.recbole_view import RecBoleConfig, RecBoleDataset  # Imports RecBole's data package.

        return RecBoleDataset(self.data, RecBoleConfig(dict.copy(self._config)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)


def model_arguments(settings: Any, data: Dataset, device: torch.device) -> tuple[Any, DatasetView]:
    # `SequentialRecommender` reads these two names, which no file or result depends on.
    config = Config({"ITEM_LIST_LENGTH_FIELD": "item_length", "NEG_PREFIX": "neg_"} | settings | {"device": device})
    return config, DatasetView(data, config)
