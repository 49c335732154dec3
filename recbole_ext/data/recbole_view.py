"""RecBole's own `Config` and `SequentialDataset` interfaces over recx's data, for classes written for RecBole."""

import logging
from collections import UserDict
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from recbole.data.dataset import SequentialDataset
from recbole.data.interaction import Interaction
from recbole.utils import EvaluatorType, FeatureSource, FeatureType, InputType, ModelType
from torch import Tensor

from recbole_ext.config.properties import of_recbole
from recbole_ext.config.settings import data_folder
from recbole_ext.data.catalogue import available
from recbole_ext.data.dataset import SECONDS, Dataset, Split
from recbole_ext.data.view import Config
from recbole_ext.errors import MissingColumn, Unsupported

_TYPES = {(True, 1): "token", (True, 2): "token_seq", (False, 1): "float", (False, 2): "float_seq"}


class RecBoleConfig(Config):
    """Has RecBole's defaults under the settings, and gives None for a key that is not set."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        kind = InputType.PAIRWISE if settings.get("loss_type") == "BPR" else InputType.POINTWISE
        derived = {"MODEL_TYPE": ModelType.SEQUENTIAL, "MODEL_INPUT_TYPE": kind, "eval_type": EvaluatorType.RANKING}
        theirs = of_recbole("overall") | of_recbole("dataset/sample") | of_recbole("quick_start_config/sequential")
        super().__init__({**theirs, "single_spec": True, "local_rank": 0, **settings, **derived})

    def __missing__(self, key: str) -> None:
        return None

    @property
    def final_config_dict(self) -> "RecBoleConfig":
        return self

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"'Config' object has no attribute '{key}'")
        return self[key]


class _Fields(UserDict):
    """Tensors that are made when they are first read, since a list field holds L values for each sample."""

    def __getitem__(self, name: str) -> Tensor:
        if callable(self.data[name]):
            self.data[name] = self.data[name]()
        return self.data[name]


class _Known(dict):
    """By field. It explains a field that a model asks for and the data lacks."""

    def __missing__(self, field: str) -> Any:
        raise MissingColumn(
            f"The model needs the field {field}, and the data has only {', '.join(self)}. See load_col.", column=field
        )


class RecBoleDataset(SequentialDataset):
    """The training samples. RecBole's own methods, such as `token2id` and `history_item_matrix`, work on it."""

    def __init__(self, data: Dataset, config: RecBoleConfig) -> None:
        self.data, self.config, self.dataset_name, self.logger = data, config, config["dataset"], logging.getLogger()
        root = data_folder(config["data_path"])
        config["data_path"] = str(available(root).get(self.dataset_name, root / self.dataset_name))
        self._get_preset()
        self._get_field_from_config()
        self.max_item_list_len = config["MAX_ITEM_LIST_LENGTH"]
        self.item_list_length_field, self.field2type = config["ITEM_LIST_LENGTH_FIELD"], _Known()
        self._tokens = {self.uid_field: data.user_tokens, self.iid_field: data.item_tokens} | data.column_tokens
        self.field2id_token = _Known({name: np.array(["[PAD]", *x[1:]], object) for name, x in self._tokens.items()})
        self.field2token_id = {name: {x: i for i, x in enumerate(xs)} for name, xs in self.field2id_token.items()}
        self._ranges: dict[str, tuple[float, float]] = {}
        self._events = {self.iid_field: data.items} | data.named("columns") | self._times(data.seconds)
        self._describe({self.uid_field: data.sequence_users} | self._events, FeatureSource.INTERACTION)
        self.user_feat = self._side(self.uid_field, data.named("user_columns"), FeatureSource.USER)
        self.item_feat = self._side(self.iid_field, data.named("item_columns"), FeatureSource.ITEM)
        for name in self._events:
            listed = name + config["LIST_SUFFIX"]
            kind = FeatureType.TOKEN_SEQ if name in self._tokens else FeatureType.FLOAT_SEQ
            self.set_field_property(listed, kind, FeatureSource.INTERACTION, self.max_item_list_len)
            setattr(self, f"{name}_list_field", listed)
        self.set_field_property(self.item_list_length_field, FeatureType.TOKEN, FeatureSource.INTERACTION, 1)

    def _times(self, seconds: np.ndarray | None) -> dict[str, np.ndarray]:
        """In the unit of the file."""
        return {} if seconds is None else {self.time_field: seconds * (self.data.per_second or 1)}

    def _describe(self, columns: dict[str, np.ndarray], source: FeatureSource) -> None:
        for name, values in columns.items():
            kind = FeatureType(_TYPES[name in self._tokens, values.ndim])
            self.set_field_property(name, kind, source, values.shape[1] if values.ndim > 1 else 1)
            if name not in self._tokens:
                real = values if source == FeatureSource.INTERACTION else values[1:]
                self._ranges[name], self.field2bucketnum[name] = (float(real.min()), float(real.max())), 2

    def _side(self, id_field: str, columns: dict[str, np.ndarray], source: FeatureSource) -> Interaction | None:
        self._describe(columns, source)
        fields = {name: self._tensor(name, values) for name, values in columns.items()}
        return Interaction({id_field: torch.arange(self.num(id_field))} | fields) if columns else None

    def _tensor(self, name: str, values: Any) -> Tensor:
        """As RecBole holds a field: in float32, scaled by `normalize_all`, and paired with 1 if it is numerical."""
        device = values.device if isinstance(values, Tensor) else "cpu"  # Not the default device, which may be `meta`.
        if name in self._tokens:
            return torch.as_tensor(values, device=device).long()
        if self.config["normalize_all"]:
            low, high = self._ranges[name]
            values = (values - low) / (high - low) if high > low else values * 0 + 1
        values = torch.as_tensor(values, device=device).float()
        paired = name in self.config["numerical_features"]
        return torch.stack([values, torch.ones_like(values)], -1) if paired else values

    def fields_of(self, columns: dict[str, Any]) -> dict[str, Tensor]:
        """A batch's event columns as RecBole's fields."""
        named = {name: values for name, values in columns.items() if name in self._events}
        return {name: self._tensor(name, x) for name, x in (named | self._times(columns.get(SECONDS))).items()}

    @cached_property
    def inter_feat(self) -> Interaction:
        data, targets = self.data, self.data.targets(Split.TRAIN)
        ends = data.history_end(targets)
        starts = np.maximum(data.first_of(targets), ends - self.max_item_list_len)

        def histories(name: str) -> Tensor:
            events = starts[:, None] + np.arange(self.max_item_list_len)
            values = self._tensor(name, self._events[name])[np.minimum(events, len(data.items) - 1)]
            values[torch.from_numpy(events >= ends[:, None])] = 0
            return values

        fields: dict[str, Tensor | Callable[[], Tensor]] = {
            self.uid_field: torch.from_numpy(data.sequence_users[data.sequence_of(targets)]).long(),
            self.item_list_length_field: torch.from_numpy(ends - starts),
            **{name: self._tensor(name, values[targets]) for name, values in self._events.items()},
            **{name + self.config["LIST_SUFFIX"]: partial(histories, name) for name in self._events},
        }
        samples = Interaction({})
        samples.interaction, samples.length = _Fields(fields), len(targets)
        return samples

    def inter_matrix(self, form: str = "coo", value_field: str | None = None) -> Any:
        """Of the training events. RecBole's own method would read every list field to find the users' first ones."""
        events = np.flatnonzero(self.data.parts == Split.TRAIN)
        fields = {name: self._tensor(name, values[events]) for name, values in self._events.items()}
        table = Interaction(
            fields | {self.uid_field: self.data.sequence_users[self.data.sequence_of(events)].astype(int)}
        )
        return self._create_sparse_matrix(table, self.uid_field, self.iid_field, form, value_field)

    def get_preload_weight(self, field: str) -> Any:
        raise Unsupported(f"The model needs preload_weight for {field}, and recx reads only .inter, .item and .user.")
