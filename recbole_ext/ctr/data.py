"""The data of click models: labels and features, and each client's batches."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.signal
import torch
from torch import Tensor

from recbole_ext.config.settings import data_folder
from recbole_ext.ctr.cases import PRIOR_EVENTS
from recbole_ext.ctr.settings import ClickSettings
from recbole_ext.data.atomic import AtomicFile, Reader, Rows, floats, in_shared_vocabulary
from recbole_ext.data.catalogue import locate
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.loading import item_column, load_log, open_file
from recbole_ext.errors import BadSetting, MissingColumn, NotFound, quoted
from recbole_ext.ops.layout import to_device
from recbole_ext.progress import SILENT, Progress

_NEAR_UNIQUE = 0.5  # A column with more distinct values than this share of its rows is a name, not a category.
DECAYS = (0.9, 0.6)
SUMMARIES = 1 + len(DECAYS)


def _label_reader(file: AtomicFile, settings: ClickSettings) -> dict[str, Reader]:
    read = partial(_read_clicks, threshold=settings["threshold"])
    if settings["threshold"]:
        return {":clicks": Reader(next(iter(settings["threshold"])), "threshold", read)}
    if settings["LABEL_FIELD"].lower() not in file.types:
        raise MissingColumn(
            f"{settings['model']} predicts clicks, and {file.path} has no column {settings['LABEL_FIELD']}. Name it "
            "with LABEL_FIELD, or make labels from ratings with --set threshold.rating=4."
        )
    return {":clicks": Reader(settings["LABEL_FIELD"], "LABEL_FIELD", read)}


def _read_clicks(rows: Rows, column: str, threshold: dict[str, float] | None) -> np.ndarray:
    values = floats(rows, column)
    if (bad := np.isnan(values) if threshold else (values != 0) & (values != 1)).any():
        row, wanted = int(bad.argmax()), "a number" if threshold else "0 or 1. See the setting threshold"
        raise rows.error(row, f"{column} is {quoted(rows.columns[column][row])}, and should be {wanted}.")
    return (values >= next(iter(threshold.values())) if threshold else values).astype(np.int8)


def most_frequent(values: list[str], most: int) -> list[str]:
    return [value for value, _ in Counter(filter(None, values)).most_common(most)]


def feature_codes(values: list[str], known: list[str]) -> np.ndarray:
    """From 1 for the first known value. 0 is padding, a blank, and any other value."""
    index = {value: code for code, value in enumerate(known, 1)}
    return np.array([index.get(value, 0) for value in values], np.int32)


def feature_columns(
    file: AtomicFile | None, side: str, tokens: Sequence[str], settings: ClickSettings
) -> dict[str, list[str]]:
    """Each feature's value for each token. Of a list of tokens, the first counts."""
    setting, wanted = f"{side}_features", settings["item_features"] if side == "item" else settings["user_features"]
    if file is None:
        if wanted:
            raise BadSetting(f"{setting} names columns, and {settings['dataset']} has no .{side} file.")
        return {}
    key = file.id_column(side)
    skipped = key, settings["TITLE_FIELD"].lower()
    usable = [name for name, kind in file.types.items() if "token" in kind and name not in skipped]
    names = usable if wanted is None else [file.require(name, setting) for name in wanted]
    table, blank, columns = file.table(key, names), ("",) * len(names), {}
    for place, name in enumerate(names):
        values = [table.get(token, blank)[place] for token in tokens]
        if file.types[name] == "token_seq":
            values = [value.partition(settings["seq_separator"])[0] for value in values]
        if wanted or len(set(values)) <= max(20, _NEAR_UNIQUE * len(values)):
            columns[name] = values
    return columns


def load_clicks(settings: ClickSettings, progress: Progress = SILENT) -> Dataset:
    data, folder = load_log(settings, progress, partial(_label_reader, settings=settings)), locate(settings, progress)
    if data.clicks is None:
        raise BadSetting(f"{settings['model']} needs a label for every event, which pre-split histories do not have.")
    most = settings["max_feature_values"]

    def coded(side: str, tokens: Sequence[str]) -> dict[str, np.ndarray]:
        columns = feature_columns(open_file(folder, side, settings), side, tokens, settings)
        return {name: feature_codes(values, most_frequent(values, most)) for name, values in columns.items()}

    items, users = coded("item", data.item_tokens), coded("user", data.user_tokens)
    if settings["embed_item_id"] or not items:
        common = np.argsort(-data.train_counts, kind="stable")[: min(most, np.count_nonzero(data.train_counts))]
        items["(id)"] = np.zeros(data.n_items, np.int32)
        items["(id)"][common] = np.arange(1, len(common) + 1)
    # A user's vector is private, so it is their own even if every user starts from the same row.
    by_user = list(users.values()) or [np.ones(data.n_users, np.int32)]
    data = replace(data, feature_names={"item": list(items), "user": list(users)})
    return data.with_columns(item_features=np.stack(list(items.values()), 1), user_features=np.stack(by_user, 1))


_VALUES = "values of "  # In feature_names: the values that a user feature may have.


def shared_vocabulary(settings: ClickSettings) -> Dataset:
    """A data set with no events, from the .item file, and from the values in any .user file."""
    folder, most = data_folder(settings["data_path"]) / settings["dataset"], settings["max_feature_values"]
    folder = folder if folder.is_dir() else locate(settings, SILENT)
    items, users = (open_file(folder, side, settings) for side in ("item", "user"))
    if items is None:
        raise NotFound(f"The sites' common items go in {folder / folder.name}.item, and there is no such file.")
    tokens = ["", *filter(None, items.table(items.id_column("item"), []))]
    columns = feature_columns(items, "item", tokens, settings)
    columns |= {"(id)": tokens} if settings["embed_item_id"] or not columns else {}
    people = list(users.table(users.id_column("user"), [])) if users else []
    wanted = feature_columns(users, "user", people, settings)
    values = {_VALUES + name: most_frequent(column, most) for name, column in wanted.items()}
    nothing = np.empty(0, np.int32)
    titles = item_column(items, settings["TITLE_FIELD"], tokens, settings)
    names = {"item": list(columns), "user": list(wanted), **values}
    data = Dataset([""], tokens, titles, nothing, np.zeros(1, np.int64), nothing, nothing, feature_names=names)
    return data.with_columns(
        clicks=nothing,
        item_features=np.stack([feature_codes(column, most_frequent(column, most)) for column in columns.values()], 1),
        # Row 0 is no user. Its codes are the largest, so every site's table of user vectors has the same size.
        user_features=np.array([[len(choices) for choices in values.values()] or [1]], np.int32),
    )


def site_data(settings: ClickSettings, shared: Dataset) -> Dataset:
    data = load_clicks(settings | {"item_features": [], "user_features": [], "DOMAIN_FIELD": None})
    users, names = open_file(locate(settings, SILENT), "user", settings), shared.feature_names["user"]
    columns = feature_columns(users, "user", data.user_tokens, settings | {"user_features": names})
    codes = [feature_codes(column, shared.feature_names[_VALUES + name]) for name, column in columns.items()]
    assert shared.user_features is not None
    by_user = np.stack(codes or [np.ones(data.n_users, np.int32)], 1)
    by_user[0] = shared.user_features[0]
    common = {name: getattr(shared, name) for name in ("item_tokens", "titles", "item_columns", "feature_names")}
    items = in_shared_vocabulary(data.item_tokens, shared.item_tokens, "items", settings["dataset"])[data.items]
    return replace(data, items=items.astype(np.int32), **common).with_columns(user_features=by_user)


@dataclass(frozen=True)
class ClickBatch:
    """Position t has seen `items` up to t, and is asked about `candidates` at t."""

    users: Tensor  # (C)
    items: Tensor  # (C, L)
    real: Tensor  # (C, L) False at padding.
    candidates: Tensor  # (C, L)
    summaries: Tensor  # (C, L, SUMMARIES)
    labels: Tensor  # (C, L)

    def last(self, x: Tensor) -> Tensor:
        """(C, L, ...) to (C, 1, ...) at each row's last real position."""
        return x[torch.arange(len(x), device=x.device), self.real.sum(1) - 1][:, None]


class ClickSummaries:
    """The log-odds of a smoothed click rate, and two exponential moving averages of clicks, over any span of events."""

    def __init__(self, clicks: np.ndarray) -> None:
        centred = np.concatenate([[0], clicks - 0.5])
        self._sums = np.cumsum(centred)
        self._averages = [scipy.signal.lfilter([1 - decay], [1, -decay], centred) for decay in DECAYS]

    def over(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """(..., SUMMARIES) for the events from `start` up to but not including `end`."""
        rate = 0.5 + (self._sums[end] - self._sums[start]) / (end - start + PRIOR_EVENTS)
        averages = (
            2 * (run[end] - decay ** (end - start) * run[start])
            for run, decay in zip(self._averages, DECAYS, strict=True)
        )
        return np.stack([np.log(rate / (1 - rate)), *averages], axis=-1).astype(np.float32)


class ClickBatches:
    """Cuts a data set's events into `ClickBatch`es."""

    def __init__(self, data: Dataset, length: int, device: torch.device) -> None:
        assert data.clicks is not None
        self._data, self._clicks, self._length, self._device = data, data.clicks, length, device
        self._summaries = ClickSummaries(data.clicks)
        # Items shown at one moment are answered later, so an event knows only strictly earlier labels.
        events = np.arange(len(data.items))
        self._known = events if data.tied is None else np.maximum.accumulate(np.where(data.tied, 0, events))

    def lengths(self, ends: np.ndarray) -> np.ndarray:
        return np.minimum(ends - self._data.first_of(ends - 1), self._length)

    def before(self, ends: np.ndarray, *, open_ended: bool = False) -> ClickBatch:
        """A row for each of the events `ends`: the window before it, with each next event as the candidate.

        With `open_ended`, `ends` lie just past their sequences, and only the last summaries have a meaning.
        """
        data, lengths = self._data, self.lengths(ends)[:, None]
        slots = np.arange(lengths.max())
        events = ends[:, None] - lengths + np.minimum(slots, lengths - 1)
        asked = events if open_ended else events + 1
        known = events + 1 if open_ended else self._known[asked]
        summaries = self._summaries.over(data.first_of(ends - 1)[:, None], known)
        users, real = data.sequence_users[data.sequence_of(ends - 1)], slots < lengths
        arrays = users, data.items[events], real, data.items[asked], summaries, self._clicks[asked]
        who, items, mask, candidates, past, labels = (to_device(x, self._device) for x in arrays)
        return ClickBatch(who.long(), items.long(), mask, candidates.long(), past, labels.float())
