"""Carries weights over to a model with other users, items, domains or column values, by matching their ids."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from recbole_ext.data.append_events import places_in
from recbole_ext.data.dataset import DOMAINS, Dataset
from recbole_ext.errors import Mismatch
from recbole_ext.next_item.models.interface import build_model
from recbole_ext.runs.checkpoint import Weights, snapshot
from recbole_ext.user_models import importing

_GROWTH = 100  # The n-th vocabulary grows by this plus n, so that no sum of two looks like one.
_MOST_SPECIAL_ROWS = 2  # After the ids, as RecBole's BERT4Rec has its mask token.


class UnfitTensor(Exception):
    """The earlier model lacks this tensor, has it in another shape, or alone has it."""


def _vocabularies(data: Dataset, settings: Any) -> dict[str, list[str]]:
    ids = {settings["USER_ID_FIELD"]: list(data.user_tokens), settings["ITEM_ID_FIELD"]: data.item_tokens}
    return ids | {DOMAINS: data.domain_tokens} | data.column_tokens


def _enlarged(data: Dataset, settings: Any, growth: dict[str, int]) -> Dataset:
    """With this many more tokens in each vocabulary. They have no events."""
    user, item = settings["USER_ID_FIELD"], settings["ITEM_ID_FIELD"]
    tokens = {
        name: [*own, *(f"\t{n}" for n in range(growth.get(name, 0)))]
        for name, own in _vocabularies(data, settings).items()
    }

    def longer(columns: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
        return {key: np.concatenate([x, x[[-1] * growth.get(name, 0)]]) for key, x in columns.items()}

    return replace(
        data,
        user_tokens=tokens.pop(user),
        item_tokens=tokens.pop(item),
        domain_tokens=tokens.pop(DOMAINS),
        column_tokens=tokens,
        user_columns=longer(data.user_columns, user),
        item_columns=longer(data.item_columns, item),
    )


def _stacked_tables(model: nn.Module) -> dict[str, list[str]]:
    """RecBole's feature layers keep the rows of several columns in one table. By its name: those columns."""
    return {
        f"{name}.token_embedding_table.{side}.embedding.weight": fields
        for name, module in model.named_modules()
        for side, fields in vars(module).get("token_field_names", {}).items()
    }


class Matching:
    """Knows which rows of a model's tensors belong to which ids.

    No class has to declare that. The model is built once more with larger vocabularies, and the axes that grow tell it.
    """

    def __init__(self, model: nn.Module, settings: Any, data: Dataset, earlier: Dataset) -> None:
        self._name, self._fresh = settings["model"], snapshot(model)
        self._learned = {name for name, value in model.state_dict(keep_vars=True).items() if value.requires_grad}
        self._stacked = _stacked_tables(model)
        self._new, old = _vocabularies(data, settings), _vocabularies(earlier, settings)
        self._old = {name: old.get(name, []) for name in self._new}
        changed = [name for name in self._new if self._new[name] != self._old[name]]
        growth = {name: _GROWTH + index for index, name in enumerate(changed)}
        self._grown_by = {rows: name for name, rows in growth.items()}
        try:
            larger = build_model(settings, _enlarged(data, settings, growth), torch.device("cpu"))
        except Exception as error:  # The user's code can fail in any way.
            raise self._refusal(f"it cannot be built with more of them ({importing.describe(error)})") from error
        self._larger = {name: value.shape for name, value in larger.state_dict().items()}
        if self._larger.keys() != self._fresh.keys():
            raise self._refusal("the number of its tensors depends on them")

    def _refusal(self, reason: str) -> Mismatch:
        return Mismatch(f"The weights of {self._name} cannot be matched to new ids: {reason}. Leave out --from.")

    def _sources(self, name: str, axis: int) -> tuple[np.ndarray, int]:
        """For each row along the axis, its row in the earlier tensor or -1; and that tensor's number of rows."""
        size = self._fresh[name].shape[axis]
        fields = self._stacked.get(name) or [self._grown_by.get(self._larger[name][axis] - size, "")]
        special = size - sum(len(self._new.get(field, ())) for field in fields)
        if "" in fields or not 0 <= special <= (0 if DOMAINS in fields else _MOST_SPECIAL_ROWS):
            raise self._refusal(f"{name} does not have one row for each id")
        sources, start = [], 0
        for field in fields:
            places = places_in(self._old[field], self._new[field])
            sources.append(np.where(places < 0, -1, start + places))
            start += len(self._old[field])
        return np.concatenate([*sources, start + np.arange(special)]), start + special

    def carried_over(self, weights: Weights) -> Weights:
        """The earlier model's `weights` in the new model's shapes. A new id keeps the new model's initial row.

        A tensor that has rows for ids and is not learned comes from the data, so it is left out.
        """
        if unmatched := weights.keys() ^ self._fresh.keys():
            raise UnfitTensor(min(unmatched))
        result = {}
        for name, fresh in self._fresh.items():
            axes = [axis for axis, size in enumerate(fresh.shape) if size != self._larger[name][axis]]
            value, known = weights[name], torch.tensor(True)
            if name not in self._learned and (axes or value.shape != fresh.shape):
                continue
            for axis in axes:
                places, size = self._sources(name, axis)
                if value.ndim != fresh.ndim or value.shape[axis] != size:
                    raise UnfitTensor(name)
                sources = torch.from_numpy(places)
                value = value.index_select(axis, sources.clamp(min=0))
                known = known & (sources >= 0).view(-1, *[1] * (fresh.ndim - axis - 1))
            if value.shape != fresh.shape:
                raise UnfitTensor(name)
            result[name] = torch.where(known, value, fresh)
        return result
