"""The defaults for a log that will be served, and the values that its data gives to the settings that are `auto`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from recbole_ext import distributed, mapped, registry
from recbole_ext.config import properties
from recbole_ext.config.kinds import AUTO
from recbole_ext.config.settings import Layer, data_folder
from recbole_ext.data.catalogue import available
from recbole_ext.data.dataset import MANY_REPEATS, TABLES, Dataset, Split
from recbole_ext.data.settings import DAY
from recbole_ext.data.splits import LEAST_REFRESHES, with_recent_targets
from recbole_ext.errors import BadSetting, some
from recbole_ext.io.dataset_files import conversion_record
from recbole_ext.user_models.importing import own_attributes

_TERMS = ("seen_offset", "repeat_term", "trend_term")
_OWN_LOSS = {"batch_loss", "prediction_loss", "recommendation_loss", "scorer"}
_OWN_INPUTS = {"encode", "states", "states_and_gates", "embed_batch", "embed", "item_vectors"}
_FEW_VALUES, _ROWS_PER_VALUE = 50, {"columns": 20, "item_columns": 2, "user_columns": 2}
_STEPS_PER_EPOCH, _BATCH_SIZES = 128, (128, 2048)
_WORK, _EPOCHS = 1_600_000, (2, 16)
_LEAST_STEPS, _MOST_EPOCHS = 400, 40
_SLICES, _ALIKE, _LEAST_TARGETS = 20, 0.1, 400_000


def _for_training(entry: registry.Entry) -> dict[str, Any]:
    """A user's class keeps its own defaults, and gets no part that its own methods might leave out."""
    defaults = properties.read("preset/auto.next_item")
    if entry.origin == "recx":
        return defaults
    if entry.origin == "recbole" or not hasattr(entry.load(), "required_columns"):  # Written for RecBole.
        return {"blend": defaults["blend"]}
    own = own_attributes(entry.load())
    kept = {*own.get("defaults", ()), *(_TERMS if own.keys() & _OWN_LOSS else ())}
    kept |= {"side_features"} if own.keys() & _OWN_INPUTS else set()
    return {key: value for key, value in defaults.items() if key not in kept}


def served_defaults(given: Layer, entry: registry.Entry | None) -> dict[str, Any]:
    """None for a benchmark. Unless `given` says which it is, a log is served if it came through `convert table`."""
    folder = available(data_folder(given.get("data_path"))).get(str(given["dataset"]))
    record = conversion_record(folder) if folder else {}
    benchmark = given.get("benchmark", record.get("source_format") != "table")
    if str(benchmark).lower() not in ("false", "no", "off", "f", "n", "0"):
        return {}
    defaults = {"benchmark": False} | properties.read("served")
    if record.get("plan", {}).get("order_by") and "basket" not in record["columns"]:
        defaults["tie_order"] = "file"
    if record.get("plan", {}).get("unclicked"):  # An item that was shown and not clicked is no event to predict.
        defaults["val_interval"] = {"label": "(0,inf)"}
    return defaults | _for_training(entry) if entry and entry.learns else defaults


def with_protocol(data: Dataset, settings: Any) -> Dataset:
    """Chooses what a score means. This depends on the log alone, so that all models on it can be compared."""
    if settings["mask_seen"] == AUTO:
        share = data.repeat_share()
        lists = "leave out" if share < MANY_REPEATS else "may hold"
        reason = f"{share:.1%} of the events repeat an item of the user's history, so lists {lists} such items."
        data = data.with_choice("mask_seen", share < MANY_REPEATS, reason)
    if settings["refresh"] == AUTO:
        moves = data.seconds is not None and data.split != "files" and np.ptp(data.seconds) >= LEAST_REFRESHES * DAY
        reason = "The trend takes in new events once a day. For a live server, try --set refresh=10m."
        data = data.with_choice("refresh", "1d" if moves else None, reason if moves else "")
    elif settings["refresh"] and data.seconds is None:
        raise BadSetting(f"refresh needs timestamps, and {settings['dataset']} has none.", invalid=["refresh"])
    if settings["fit_validation"] == AUTO:
        again = data.split != "files" and all(len(data.targets(part)) for part in (Split.VALID, Split.TEST))
        reason = "The tested model is trained again with the validation events, to be as fresh as a served one."
        data = data.with_choice("fit_validation", again, reason if again else "")
    return data


def chosen_value(data: Dataset, settings: Any, key: str) -> Any:
    return data.choices[key]["value"] if key in data.choices else settings.get(key)


def _terms(data: Dataset, settings: Any) -> Iterator[tuple[str, Any, str]]:
    shared = not settings.get("uniform_negatives")
    repeats = shared and data.repeat_share(Split.VALID) >= MANY_REPEATS
    yield "repeat_term", repeats, "The network learns when a user takes an item again." if repeats else ""
    has_repeat_term = repeats if settings.get("repeat_term") == AUTO else settings.get("repeat_term")
    yield "seen_offset", shared and not has_repeat_term, ""
    trend = shared and bool(chosen_value(data, settings, "refresh")) and settings.get("loss_type") == "CE"
    reason = "The network reads the trend, so new items can be listed once they have events."
    yield "trend_term", trend, reason if trend else ""


def _days_worth_training(data: Dataset) -> float | None:
    """Where items go out of date, as news does, old events teach nothing about those that can still be listed.

    The training events are cut into slices of time. Those from before the first that is like the latest are left out.
    """
    targets = data.targets(Split.TRAIN)
    if data.seconds is None or not data.split.startswith("time") or len(targets) < 2 * _LEAST_TARGETS:
        return None
    times, items = mapped.sorted_rows(mapped.take(data.seconds, targets), mapped.take(data.items, targets))
    slices = np.array_split(items, _SLICES)

    def overlap(a: np.ndarray, b: np.ndarray) -> float:
        return np.minimum(*(mapped.tally(x, data.n_items) / len(x) for x in (a, b))).sum()

    latest, same = slices[-1][::2], slices[-1][1::2]
    alike = (index for index, own in enumerate(slices) if overlap(own[1::2], latest) >= _ALIKE * overlap(same, latest))
    first = min(next(alike), int(_SLICES * (1 - _LEAST_TARGETS / len(targets))))
    return float(f"{(times[-1] - times[sum(map(len, slices[:first]))]) / DAY:.2g}") if first else None


def _schedule(data: Dataset, settings: Any) -> Iterator[tuple[str, Any, str]]:
    """A small log gets enough steps, and a large one gets few epochs."""
    if (days := settings.get("train_days")) == AUTO:
        days = _days_worth_training(data)
        reason = f"Items go out of date quickly here, so the network trains on the last {days} days (train_days)."
        yield "train_days", days, reason if days else ""
    targets = with_recent_targets(data, days).targets(Split.TRAIN)
    size = int(np.clip(2 ** round(math.log2(max(1, len(targets)) / _STEPS_PER_EPOCH)), *_BATCH_SIZES))
    yield "train_batch_size", size if data.is_large else max(1, size // distributed.size()), ""  # It is each rank's.
    work = 1 + data.count_cases(targets) + len(targets) // 4  # A basket's softmax costs about as much as four lines.
    epochs = int(np.clip(_WORK // work, *_EPOCHS))
    epochs = max(epochs, min(_MOST_EPOCHS, _LEAST_STEPS * size // max(1, len(targets))))
    yield "epochs", epochs, ""


def with_training(data: Dataset, settings: Any) -> Dataset:
    for key, value, reason in (*_terms(data, settings), *_schedule(data, settings)):
        data = data.with_choice(key, value, reason) if settings.get(key) == AUTO else data
    return data


def _is_useful(data: Dataset, table: str, name: str) -> bool:
    """A column with one value says nothing, and one with a value for nearly each row is an id or prose."""
    values = data.named(table)[name]
    if values.dtype.kind == "f":
        return values.ndim == 1 and np.ptp(values[table != "columns" :]) > 0
    distinct = np.count_nonzero(mapped.tally(values[table != "columns" :].reshape(-1), len(data.column_tokens[name])))
    return 1 < int(distinct) <= max(_FEW_VALUES, len(values) // _ROWS_PER_VALUE[table])


def with_side_features(data: Dataset, settings: Any, needed: list[str]) -> Dataset:
    """`data` has every column that could be read. It keeps those that are chosen, and those `needed` otherwise."""
    roles = ("TITLE_FIELD", "DOMAIN_FIELD", "BASKET_FIELD", *(["EVENT_FIELD"] if settings["use_events"] else []))
    taken = {"position", *(str(settings[key]).lower() for key in roles)}
    offered = {name: table for table in TABLES for name in data.named(table) if name.lower() not in taken}
    chosen = [name for name, table in offered.items() if _is_useful(data, table, name)]
    reason = f"The network reads these columns (side_features): {', '.join(chosen)}." if chosen else ""
    if others := [name for name in offered if name not in chosen]:
        reason += f" It leaves out {some(others, 20)}, with one value or with nearly as many values as rows."

    def kept(columns: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in columns.items() if name.startswith(":") or name in (*chosen, *needed)}

    tables: dict[str, Any] = {table: kept(getattr(data, table)) for table in (*TABLES, "column_tokens")}
    return replace(data, **tables).with_choice("side_features", chosen or None, reason.strip())


def choices_in_words(data: Dataset, settings: Any) -> list[str]:
    """What a new run says before it trains."""
    texts = [choice["reason"] for choice in data.choices.values() if choice["reason"]]
    if not settings["benchmark"]:
        first = ["This log is treated as one whose lists will be served. --benchmark gives RecBole's protocol instead."]
        if (size := len(data.items) / data.basket_of(data.offsets[-1])) >= 1.005:
            first.append(f"A case is a user's next basket, which has {size:.3g} lines on average (tie_order: basket).")
        texts = [*first, *texts, *(["The model that is served is trained on all events."] if settings["refit"] else [])]
    return texts
