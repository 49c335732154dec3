"""Which events are for training, validation and test: by a rule, or as RecBole's pre-split histories have it."""

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from recbole_ext import mapped
from recbole_ext.config.kinds import AUTO
from recbole_ext.data.atomic import AtomicFile, Vocabulary
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.settings import DAY, LogSettings, duration
from recbole_ext.display import moment_text
from recbole_ext.errors import BadFile, BadSetting, NoData, some

_HELD_OUT = {"valid_and_test": (Split.TEST, Split.VALID), "valid_only": (Split.VALID,), "test_only": (Split.TEST,)}
_PART_NAMES = {"train": Split.TRAIN, "training": Split.TRAIN, "valid": Split.VALID, "validation": Split.VALID}
_PART_NAMES["test"] = Split.TEST
LEAVE_ONE_OUT = "leave-one-out"
_SHARES, _LAST = {"TS": [0.8, 0.1, 0.1]}, {"LS": "valid_and_test"}  # What `auto` chooses between.
LEAST_REFRESHES, _LEAST_CASES = 3, 20  # For a split by time.
_History = tuple[str, ...]


def leave_one_out(offsets: np.ndarray, mode: str) -> np.ndarray:
    """Hold out each sequence's last events. As in RecBole, one training target always stays."""
    parts = np.full(offsets[-1], Split.TRAIN, np.int8)
    for back, part in enumerate(_HELD_OUT[mode], 1):
        parts[offsets[1:][np.diff(offsets) >= back + 2] - back] = part
    return parts


def by_ratio(offsets: np.ndarray, ratios: list[float]) -> np.ndarray:
    """Cut each sequence's targets in time order, rounding as RecBole does."""
    targets = np.diff(offsets) - 1
    shares = np.outer(np.array(ratios) / sum(ratios), targets)
    counts = shares.astype(np.int64)
    counts[0] = targets - counts[1] - counts[2]
    for part in (Split.TEST, Split.VALID):  # A share under one target gets one, while training can spare it.
        lent = (shares[part] > 0) & (shares[part] < 1) & (counts[0] > 1)
        counts[part] += lent
        counts[0] -= lent
    counts[0] += 1  # The first event, which is no target.
    return np.repeat(np.tile(np.arange(3, dtype=np.int8), len(targets)), counts.T.ravel())


def by_time(seconds: np.ndarray | None, order: np.ndarray, cuts: list[float] | list[str]) -> np.ndarray:
    """One pair of cuts for all users. Equal times stay together, and `order` sorts the events exactly.

    `cuts` are three shares of the events, two dates, or the durations of validation and test at the end of the log.
    """
    if seconds is None:
        raise BadSetting("A split by global time needs timestamps, and this data has only positions.")
    if lengths := [length for length in map(duration, cuts) if length is not None]:
        key, (valid, test) = seconds, (seconds.max() - length for length in (sum(lengths), lengths[1]))
        if seconds.min() > valid:
            raise NoData(
                f"The events span {np.ptp(seconds) / DAY:.3g} days, so holding out {cuts[0]} and {cuts[1]} leaves "
                "none for training. Shorten eval_args.split, or check that the times are epoch times."
            )
    elif isinstance(cuts[0], str):
        moments = (datetime.fromisoformat(str(cut)) for cut in cuts)
        starts = [moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in moments]
        key, (valid, test) = seconds, np.nextafter(starts, -np.inf)
    else:
        sizes = np.round(np.cumsum(cuts)[:2] / np.sum(cuts) * len(seconds)).astype(np.int64)
        key, (valid, test) = order, mapped.ranked(order, np.maximum(sizes - 1, 0).tolist())
    return mapped.each(lambda own: (own > valid).astype(np.int8) + (own > test), key)


def by_user(data: Dataset, users: AtomicFile | None, column: str) -> np.ndarray:
    """All events of a user are in the part that a column of the .user file names."""
    if users is None:
        raise BadSetting(f"The split US reads the column {column} of the users, and this data has no .user file.")
    cells = users.table(users.id_column("user"), [users.require(column, "eval_args.split")])
    named = [_PART_NAMES.get(cells.get(user, ("",))[0].lower()) for user in data.user_tokens[1:]]
    if wrong := [user for user, part in zip(data.user_tokens[1:], named, strict=True) if part is None]:
        raise BadFile(f"{users.path}: {column} must be train, valid or test, and is not for {some(wrong)}.")
    parts = np.array([Split.TRAIN, *named], np.int8)
    return data.by_shard(lambda shard: parts[shard.event_users()])


def by_basket(data: Dataset, rule: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Each event's part, by a `rule` that takes some sequences' offsets and gives each of their baskets a part."""
    if data.baskets is None:
        return data.by_shard(lambda shard: rule(shard.offsets))
    return data.by_shard(lambda shard: np.repeat(rule(shard.basket_of(shard.offsets)), np.diff(shard.basket_bounds)))


def _by_rule(data: Dataset, order: np.ndarray, rule: dict[str, Any], settings: LogSettings) -> Dataset:
    [(kind, value)] = rule.items()
    if kind == "LS":
        return replace(data, split=LEAVE_ONE_OUT, parts=by_basket(data, partial(leave_one_out, mode=value)))
    detail = "/".join(cut if isinstance(cut, str) else f"{cut:g}" for cut in value)
    if kind == "RS" and settings["eval_args"]["group_by"] == "user":
        return replace(data, split=f"ratio {detail}", parts=by_basket(data, partial(by_ratio, ratios=value)))
    return replace(data, split=f"time {detail}", parts=by_time(data.seconds, order, value))


def _fewest_cases(data: Dataset) -> int:
    return min(data.count_cases(data.targets(part)) for part in (Split.TRAIN, Split.VALID, Split.TEST))


def _by_time_if_possible(data: Dataset, order: np.ndarray, settings: LogSettings) -> Dataset:
    """A split by time trains on the past alone, as a served model does."""
    last, refresh = _by_rule(data, order, _LAST, settings), duration(settings.get("refresh")) or DAY
    if data.seconds is None:
        obstacle = "the log has no dates"
    elif (span := np.ptp(data.seconds)) < LEAST_REFRESHES * refresh:
        obstacle = f"the log spans only {span / DAY:.2g} days, which is too short for a split by time"
    elif (cases := _fewest_cases(timed := _by_rule(data, order, _SHARES, settings))) < min(
        _LEAST_CASES, max(1, last.count_cases(last.targets(Split.TEST)))
    ):
        obstacle = f"the log is too short for a split by time, which would leave a part with {cases} cases"
    else:
        valid, test = (moment_text(timed.time_span(part, Split.TEST)[0]) for part in (Split.VALID, Split.TEST))
        reason = f"The split is by time, as the lists will be used: validation from {valid}, and test from {test}."
        return timed.with_choice("eval_args.split", _SHARES, reason)
    held = "events" if data.baskets is None else "baskets"
    return last.with_choice("eval_args.split", _LAST, f"Each user's last two {held} are held out, because {obstacle}.")


def split(data: Dataset, order: np.ndarray, users: AtomicFile | None, settings: LogSettings) -> Dataset:
    """With each event's part, and the split's name. `order` is that of `Events`."""
    rule: Any = settings["eval_args"]["split"]
    if rule == AUTO:
        return _by_time_if_possible(data, order, settings)
    if "US" in rule:
        return replace(data, split="by user", parts=by_user(data, users, rule["US"]))
    return _by_rule(data, order, rule, settings)


class _Row(NamedTuple):
    user: str
    part: Split
    history: _History
    target: str


def history_column(settings: LogSettings) -> str:
    return (settings["ITEM_ID_FIELD"] + settings["LIST_SUFFIX"]).lower()


def _read(files: Mapping[Split, AtomicFile], settings: LogSettings) -> list[_Row]:
    table = []
    for part, file in files.items():
        names = [file.id_column("user"), file.id_column("item"), file.require(history_column(settings), "LIST_SUFFIX")]
        for rows in file.rows(names):
            for row, (user, target, history) in enumerate(zip(*(rows.columns[name] for name in names), strict=True)):
                if not user or not target:
                    raise rows.error(row, "the user or the target item is empty.")
                items = map(sys.intern, filter(None, history.split(settings["seq_separator"])))
                table.append(_Row(user, part, tuple(items), sys.intern(target)))
    if not table:
        raise NoData(f"{files[Split.TRAIN].path} has no interactions.")
    return table


def _continuing(rows: list[_Row], previous: _History | None, window: int) -> list[_Row]:
    """One user's rows of one part, so that each continues the one before wherever that is possible.

    A row leads from its history to the next one, so this is an Eulerian path, found by Hierholzer's algorithm.
    `previous` is the history at which the user's earlier parts ended.
    """
    leaving: dict[_History, list[_Row]] = {}
    for row in sorted(rows, reverse=True):
        leaving.setdefault(row.history, []).append(row)
    arriving = Counter((*row.history, row.target)[-window:] for row in rows)
    ordered: list[_Row] = []
    for start in sorted(leaving, key=lambda h: (h != previous, arriving[h] >= len(leaving[h]), len(h), h)):
        path: list[_Row] = []
        finished: list[_Row] = []
        while (onward := leaving.get((*path[-1].history, path[-1].target)[-window:] if path else start)) or path:
            if onward:
                path.append(onward.pop())
            else:
                finished.append(path.pop())
        ordered += reversed(finished)
    return ordered


def _in_sequence_order(rows: list[_Row]) -> Iterator[_Row]:
    """It depends on the set of rows alone, and so do the indices of users and items."""
    window, last = max(1, *(len(row.history) for row in rows)), None
    rows.sort(key=lambda row: (len(row.user), row.user, row.part))
    for (user, _), group in itertools.groupby(rows, lambda row: (row.user, row.part)):
        previous = (*last.history, last.target)[-window:] if last and last.user == user else None
        ordered = _continuing(list(group), previous, window)
        last = ordered[-1]
        yield from ordered


def read_histories(files: Mapping[Split, AtomicFile], settings: LogSettings) -> Dataset:
    """Rows whose histories continue each other become one sequence, which trains in one pass."""
    owners: list[str] = []
    sequences: list[list[str]] = []
    parts: list[int] = []
    for row in _in_sequence_order(_read(files, settings)):
        history = list(row.history)
        chain = sequences[-1] if owners and owners[-1] == row.user else None
        # A history that fills the window may have lost its start, and the model sees no difference.
        full = len(history) >= settings["MAX_ITEM_LIST_LENGTH"]
        if chain is not None and full and chain[-len(history) :] == history:
            unseen = []
        elif chain is not None and history[: len(chain)] == chain:
            unseen = history[len(chain) :]
        else:
            unseen = history
            owners.append(row.user)
            sequences.append([])
        # A sequence's first event is never a target, so it can count as training data as it does elsewhere.
        starts = not sequences[-1] and row.part == Split.TRAIN and len(unseen) == 1
        parts += [Split.TRAIN if starts else Split.CONTEXT] * len(unseen) + [row.part]
        sequences[-1] += [*unseen, row.target]
    users, items = Vocabulary(), Vocabulary()
    arrays = users.encode(owners), np.cumsum([0, *map(len, sequences)]), items.encode([*itertools.chain(*sequences)])
    return Dataset(users.tokens, items.tokens, [], *arrays, np.array(parts, np.int8), "files")


def with_recent_targets(data: Dataset, days: float | None) -> Dataset:
    """Training events before the last days of training become history only."""
    if not days:
        return data
    if data.seconds is None:
        raise BadSetting("train_days needs timestamps, and this data has none.", invalid=["train_days"])
    start = data.time_span(Split.TRAIN, Split.TRAIN)[1] - days * DAY

    def parts(own: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        return np.where((own == Split.TRAIN) & (seconds <= start), np.int8(Split.CONTEXT), own)

    return replace(data, parts=mapped.each(parts, data.parts, data.seconds))
