"""Events of several types, such as views and purchases, of which only some are to be predicted."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.data.splits import leave_one_out
from recbole_ext.errors import InputError, quoted, some, suggestion
from recbole_ext.next_item.settings import NextItemSettings


def event_codes(data: Dataset, column: str, names: Sequence[str]) -> np.ndarray:
    if (tokens := data.column_tokens.get(column)) is None or column not in data.columns:
        raise InputError(f"Event types should be a token column of the events, and {column} is not. See EVENT_FIELD.")
    if unknown := [name for name in names if name not in tokens]:
        hint = suggestion(unknown[0], tokens)
        raise InputError(f"There is no event type {quoted(unknown[0])}, only {some(filter(None, tokens), 20)}.{hint}")
    return np.array([tokens.index(name) for name in names], np.int32)


def _last_targets_held_out(data: Dataset, is_target: np.ndarray, mode: str) -> np.ndarray:
    """Each event's period under leave-one-out: the part of the latest target at or before it."""
    chosen = is_target.copy()
    chosen[data.offsets[:-1]] = True  # `leave_one_out` expects a first event, which is never a target.
    counts = np.cumsum(chosen)
    return leave_one_out(np.concatenate([[0], counts])[data.offsets], mode)[counts - 1]


def with_target_events(data: Dataset, settings: NextItemSettings) -> Dataset:
    """Events of other types become history only. `periods` keeps the part that each would have had."""
    column, split = settings["EVENT_FIELD"], settings["eval_args"]["split"]
    codes = event_codes(data, column, settings["target_events"] or ())
    if not (is_target := np.isin(data.columns[column], codes)).any():
        raise InputError("No event of the types in target_events is left after the filters.")
    periods = _last_targets_held_out(data, is_target, split["LS"]) if data.split == "leave-one-out" else data.parts
    return replace(data, parts=np.where(is_target, periods, Part.CONTEXT).astype(np.int8)).with_columns(periods=periods)
