"""Tries a user's own class on a few histories before it is trained, and refuses one that would give wrong results."""

import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from recbole_ext import registry
from recbole_ext.config.properties import all_keys
from recbole_ext.data.dataset import SECONDS, Dataset, Split
from recbole_ext.errors import BadModel, BadSetting, RecxError, suggestion
from recbole_ext.next_item.batches import Batch, make_batch, one_pass_windows, prefixes
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.models.interface import Loss, Model, build_model
from recbole_ext.progress import Progress
from recbole_ext.runs import environment
from recbole_ext.tasks import schema_of
from recbole_ext.user_models import importing

_HISTORIES = 8
_HOOKS = {"calculate_loss": "batch_loss", "predict": "scorer", "full_sort_predict": "scorer"}
_OF_THE_HISTORY = ("step", "loss", "valid", "train_seconds")


def _overrides(model_class: type, method: str) -> bool:
    return not getattr(model_class, method).__module__.startswith("recbole_ext.")


def _check_overrides(model_class: type, name: str) -> None:
    for method, hook in _HOOKS.items():
        if _overrides(model_class, method):
            raise BadModel(
                f"{name} overrides {method}, which only RecBole's trainer calls, so recx would ignore it. "
                f"Override {hook} instead; see docs/own-model.md."
            )


def _check_loss(model: Model, batch: Batch, name: str) -> None:
    overridden = isinstance(model, PackedRecommender) and _overrides(type(model), "encode")
    watched = overridden and not _overrides(type(model), "batch_loss")
    with mock.patch.object(model, "encode", wraps=model.encode) if watched else nullcontext() as encode:
        loss = model.train().batch_loss(batch)
    if encode and not encode.called:
        hook = "states_and_gates" if hasattr(model, "states_and_gates") else "states"
        raise BadModel(f"{name} overrides encode, which its base class does not call in training. Override {hook}.")
    if not isinstance(loss, Loss) or loss.total.ndim:
        raise BadModel(f"batch_loss of {name} should return recbole_ext.Loss(total, logs), with one number as total.")
    if taken := [key for key in loss.logs if key in _OF_THE_HISTORY]:
        raise BadModel(f"{name} logs a value as {taken[0]!r}, which the history already uses. Rename it.")


def _check_switches(model: PackedRecommender, batch: Batch, name: str) -> None:
    """These settings act through calls that the class has to make."""
    parts = {
        "use_events": (model.event_type_embedding, "encode should call self.embed_batch(batch)"),
        "side_features": (model.side_features, "encode should call self.embed_batch(batch)"),
        **{
            key: (getattr(model, key), "batch_loss should call self.prediction_loss(states, targets, batch)")
            for key in ("seen_offset", "repeat_term", "trend_term")
        },
    }
    if used := {key: (part, advice) for key, (part, advice) in parts.items() if part}:
        model.batch_loss(batch).total.backward()
    for key, (part, advice) in used.items():
        if any(weight.grad is None for weight in part.parameters()):
            raise BadSetting(f"{key} has no effect on {name}. Its {advice}.")


def _with_other_futures(batch: Batch, later: np.ndarray, data: Dataset) -> Batch:
    """With other items, times and columns at the tokens in the mask `later` (T)."""
    mask, columns = batch.layout.tensor(later), {}
    for key, x in batch.columns.items():
        if key == SECONDS:
            columns[key] = x + later * 123_456.0
        else:
            other = x + 1 if x.is_floating_point() else (x + 1) % (int(data.model_columns[key].max()) + 1)
            columns[key] = torch.where(mask, other, x)
    items = torch.where(mask, batch.items % (data.n_items - 1) + 1, batch.items)
    if (lines := batch.baskets) and lines.layout:
        others = torch.where(mask[lines.layout.rows], lines.items % (data.n_items - 1) + 1, lines.items)
        lines = replace(lines, items=others)
    return replace(batch, items=items, columns=columns, baskets=lines)


@torch.no_grad()
def _reads_later_events(model: PackedRecommender, batch: Batch, data: Dataset) -> bool:
    """It changes the weights, so that no branch stays hidden behind a gate that starts at zero."""
    for weight in model.eval().parameters():
        weight.add_(torch.randn_like(weight), alpha=0.05)

    def states(of: Batch) -> Tensor:
        torch.manual_seed(0)
        return model.encode(of)

    layout = batch.layout
    places, lengths = layout.positions.cpu().numpy(), np.repeat(layout.lengths, layout.lengths)
    plain = states(batch := replace(batch, targets=None, target_columns={}))
    for later in (places >= 1, places >= np.maximum(1, lengths // 2), places >= np.maximum(1, lengths - 1)):
        earlier = ~layout.tensor(later)[batch.at]
        change = (states(_with_other_futures(batch, later, data)) - plain)[earlier].abs()
        if (change > 1e-4 * plain.abs().max()).any():
            return True
    return False


def _check_settings_are_read(model: Model, settings: Any, progress: Progress) -> None:
    """A key that the class does not declare was accepted on trust."""
    schema = schema_of(settings["model"])
    unread = [key for key in settings if key not in {*schema.defaults, *model.settings_read, "model", "dataset"}]
    unknown = [key for key in unread if key not in schema.kinds and key.lower() not in all_keys()]
    if unknown and not settings["ignore_unknown_keys"]:
        hint = suggestion(unknown[0], [*model.settings_read, *schema.defaults])
        raise BadSetting(
            f"{unknown[0]} is not a setting, and {settings['model']} does not read it.{hint} "
            "--ignore-unknown-keys goes on without it."
        )
    if unread:
        progress.warn(f"{settings['model']} did not read these settings in a trial step: {', '.join(unread)}.")


def _try(settings: Any, data: Dataset, device: torch.device, progress: Progress) -> None:
    name, length = settings["model"], settings["MAX_ITEM_LIST_LENGTH"]
    model, targets = build_model(settings, data, device), data.targets(Split.TRAIN)
    last = prefixes(data, targets, length, model.pools_baskets)[-_HISTORIES:]
    _check_loss(model, make_batch(data, last, device), name)
    if isinstance(model, PackedRecommender):
        _check_switches(model, make_batch(data, last, device), name)
    with torch.no_grad():
        model.eval().scorer()(make_batch(data, last[-2:], device, targets=False))
    _check_settings_are_read(model, settings, progress)
    if isinstance(model, PackedRecommender) and model.causal and settings["train_mode"] != "prefix":
        windows = one_pass_windows(data, length, None, model.pools_baskets)
        longest = windows[np.argsort(windows.start - windows.end, kind="stable")[:_HISTORIES]]
        if _reads_later_events(model, make_batch(data, longest, device, one_pass=True), data):
            raise BadModel(
                f"{name} is declared causal, but its states change when later events do, so training would show it "
                "its targets. Fix encode, or set `causal = False` in the class to train on prefixes."
            )


def check_users_class(settings: Any, data: Dataset, device: torch.device, progress: Progress) -> None:
    """On an instance of its own, so that the one that is trained is untouched."""
    entry = registry.find(settings["model"])
    if entry.origin != "user" or len(data.targets(Split.TRAIN)) < 2:
        return
    if issubclass(entry.load(), PackedRecommender):
        _check_overrides(entry.load(), entry.name)
    try:
        with environment.advice_on_failure(settings), warnings.catch_warnings(action="ignore"):
            _try(settings, data, device, progress)
    except RecxError:
        raise
    except Exception as error:  # The user's code can fail in any way.
        raise BadModel(f"{entry.name} failed in a trial step: {importing.describe(error)}") from error
