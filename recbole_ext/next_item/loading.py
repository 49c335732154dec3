"""From the settings to a next-item model's data: the log, its event types, the experimental controls and item text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recbole_ext import mapped, registry
from recbole_ext.config.kinds import AUTO
from recbole_ext.data.baskets import with_distinct_targets
from recbole_ext.data.catalogue import locate
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.domains import single_domain, usual_domains, with_unrelated_domain
from recbole_ext.data.loading import load_log, open_file
from recbole_ext.data.splits import LEAVE_ONE_OUT, by_basket, leave_one_out
from recbole_ext.errors import BadSetting, MissingColumn, NoData, NotFound, quoted, some, suggestion
from recbole_ext.next_item.choices import chosen_value, with_protocol, with_side_features, with_training
from recbole_ext.next_item.evaluation.protocols import with_chosen_cases
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.text import with_text
from recbole_ext.progress import SILENT, Progress


def event_codes(data: Dataset, column: str, names: Sequence[str]) -> np.ndarray:
    if (tokens := data.column_tokens.get(column)) is None or column not in data.columns:
        raise MissingColumn(
            f"Event types should be a token column of the events, and {column} is not. See EVENT_FIELD.", column=column
        )
    if unknown := [name for name in names if name not in tokens]:
        hint = suggestion(unknown[0], tokens)
        raise NotFound(
            f"There is no event type {quoted(unknown[0])}, only {some(filter(None, tokens), 20)}.{hint}",
            name=unknown[0],
        )
    return np.array([tokens.index(name) for name in names], np.int32)


def _last_targets_held_out(data: Dataset, is_target: np.ndarray, mode: str) -> np.ndarray:
    """Each event's period under leave-one-out: the part of the latest basket with a target, at or before it."""

    def periods(offsets: np.ndarray) -> np.ndarray:
        chosen = np.logical_or.reduceat(is_target, data.basket_bounds[:-1])
        chosen[offsets[:-1]] = True  # `leave_one_out` expects a first basket, which is never a target.
        counts = np.cumsum(chosen)
        return leave_one_out(np.concatenate([[0], counts])[offsets], mode)[counts - 1]

    return by_basket(data, periods)


def with_target_events(data: Dataset, settings: NextItemSettings) -> Dataset:
    """Events of other types become history only. `periods` keeps the part that each would have had."""
    column, split = settings["EVENT_FIELD"], data.choices.get("eval_args.split", {}).get("value")
    codes = event_codes(data, column, settings["target_events"] or ())
    if not (is_target := mapped.each(lambda own: np.isin(own, codes), data.columns[column])).any():
        raise NoData("No event of the types in target_events is left after the filters.")
    periods = data.parts
    if data.split == LEAVE_ONE_OUT:
        mode = (split or settings["eval_args"]["split"])["LS"]
        periods = data.by_shard(lambda own: _last_targets_held_out(own, np.isin(own.columns[column], codes), mode))
    parts = mapped.each(lambda wanted, own: np.where(wanted, own, np.int8(Split.CONTEXT)), is_target, periods)
    return replace(data, parts=parts).with_columns(periods=periods)


def randomised_times(data: Dataset, generator: np.random.Generator) -> np.ndarray:
    """Times drawn uniformly over each sequence's own span, in the same order."""
    assert data.seconds is not None
    lengths, starts = np.diff(data.offsets), data.offsets[:-1]
    low, high = (np.repeat(end.reduceat(data.seconds, starts), lengths) for end in (np.minimum, np.maximum))
    shares = generator.random(len(data.items))
    times = low + (high - low) * shares[np.lexsort((shares, np.repeat(starts, lengths)))]
    return times[data.history_end(np.arange(len(times)))]


def without_training_events_of(data: Dataset, items: np.ndarray) -> Dataset:
    """The items keep only their validation and test events, as if they had just been released."""
    keep = ~np.isin(data.items, items) | (data.parts > Split.TRAIN)
    emptied = np.add.reduceat(keep.astype(np.int64), data.offsets[:-1]) == 0
    keep[data.offsets[1:][emptied] - 1] = True  # Every user keeps an event. A lone one trains nothing.
    parts = np.where(np.repeat(emptied, np.diff(data.offsets)), Split.CONTEXT, data.parts).astype(np.int8)
    return replace(data, parts=parts).select(keep)


def relabelled(data: Dataset, settings: NextItemSettings, generator: np.random.Generator) -> Dataset:
    """Permute or corrupt the labels that models see. Where the domain belongs to the item, so does the new label."""
    if data.domains is None:
        raise BadSetting(f"permute_domains and corrupt_domains need domains, and {settings['dataset']} has none.")
    by_item = usual_domains(data)
    per_item = np.array_equal(by_item[data.items], data.domains)
    labels, count = by_item[1:] if per_item else data.domains, len(data.domain_tokens)
    if settings["permute_domains"]:
        labels = generator.permutation(labels)
    others = (labels + generator.integers(1, max(2, count), len(labels))) % count
    labels = np.where(generator.random(len(labels)) < settings["corrupt_domains"], others, labels).astype(np.int16)
    return data.with_columns(shown_domains=labels[data.items - 1] if per_item else labels)


def apply_controls(data: Dataset, settings: NextItemSettings) -> Dataset:
    generator = np.random.default_rng(settings["control_seed"])
    if settings["holdout_items"]:
        count = round(settings["holdout_items"] * (data.n_items - 1))
        data = without_training_events_of(data, generator.permutation(np.arange(1, data.n_items))[:count])
    if settings["randomise_times"] or settings["time_scale"]:
        if data.seconds is None:
            raise BadSetting(f"randomise_times and time_scale need timestamps, and {settings['dataset']} has none.")
        seconds = randomised_times(data, generator) if settings["randomise_times"] else data.seconds
        data = data.with_columns(seconds=seconds * (settings["time_scale"] or 1))
    if settings["unrelated_domain"]:
        data = with_unrelated_domain(data, generator)
    if settings["permute_domains"] or settings["corrupt_domains"]:
        data = relabelled(data, settings, generator)
    return data


def wanted_columns(settings: Any) -> tuple[list[str], bool]:
    """The columns that the model names, and whether it also gets those that RecBole would load."""
    entry = registry.find(settings["model"])
    if hasattr(model := entry.load(), "required_columns"):
        names = model.required_columns(settings)
        return [names] if isinstance(names, str) else list(names), False
    return list(settings.get("selected_features") or ()), entry.origin == "user"


def optional_columns(settings: Any) -> list[str]:
    """Those that settings name. A new history may lack them, unless the model reads event types."""
    typed = settings["target_events"] or settings.get("use_events")
    features = settings.get("side_features")
    return [*([settings["EVENT_FIELD"]] if typed else []), *(features if isinstance(features, list) else ())]


def load_dataset(settings: NextItemSettings, progress: Progress = SILENT) -> Dataset:
    names, by_load_col = wanted_columns(settings) if "model" in settings else ([], False)
    names += optional_columns(settings)
    offers_all = settings.get("side_features") == AUTO
    earlier = None
    if "model" in settings and settings.get("warm_start_from"):
        from recbole_ext.next_item.warm_start.events import EarlierRun  # It needs the task, which needs this module.

        earlier = EarlierRun(settings)
    history = earlier.history() if earlier else None
    data = load_log(settings, progress, names=names, by_load_col=by_load_col or offers_all, earlier=history)
    if settings["target_events"] or settings.get("use_events"):
        event_codes(data, settings["EVENT_FIELD"], [])
    data = with_distinct_targets(with_target_events(data, settings) if settings["target_events"] else data)
    data = with_protocol(with_side_features(data, settings, names) if offers_all else data, settings)
    data = apply_controls(data, settings)
    if earlier:
        data = earlier.without_leaks(data, chosen_value(data, settings, "fit_validation"))
    data = with_chosen_cases(data, settings)
    if settings["single_domain"]:
        data = single_domain(data, settings["single_domain"])
    data, items = with_training(data, settings), open_file(locate(settings, progress), "item", settings)
    if "model" not in settings or not settings.get("use_text"):
        return data
    return with_text(data, items, settings, progress, earlier.data if earlier else None)
