"""A run's events, continued by the events of another log that are later than all of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recbole_ext.data.atomic import Vocabulary
from recbole_ext.data.dataset import BASKETS, Dataset, Split
from recbole_ext.display import moment_text
from recbole_ext.errors import Mismatch, NoData, quoted, some
from recbole_ext.io.ids import IdIndex
from recbole_ext.progress import Progress

_OF_ONE_LOG = {
    ":tied",
    ":periods",
    ":origins",
    ":skipped",
    ":leaked",
    BASKETS,
}  # These columns do not hold for the joined events.
_COUNT_FILTERS = ("user_inter_num_interval", "item_inter_num_interval")


def spelt_as(known: Sequence[str], tokens: Sequence[str]) -> list[str]:
    """Each id as another vocabulary spells it, which may be 12.0 for 12."""
    index, own = IdIndex(["", *known]), set(tokens)
    found = (known[place - 1] if (place := index.find(token)) else token for token in tokens)
    return [token if other in own else other for token, other in zip(tokens, found, strict=True)]


def places_in(known: Sequence[str], tokens: Sequence[str], missing: int = -1) -> np.ndarray:
    """The index of each of the `tokens` in another vocabulary."""
    index = {token: place for place, token in enumerate(known)}
    return np.array([index.get(token, missing) for token in spelt_as(known, tokens)], np.int64)


def only_events(data: Dataset, keep: np.ndarray) -> Dataset:
    """As `Dataset.select`, but a sequence may lose all its events, and is then left out."""
    data = data.select(keep)
    return replace(data, sequence_users=data.sequence_users[np.diff(data.offsets) > 0], offsets=np.unique(data.offsets))


def settings_for_later_log(settings: Any, known: Dataset, progress: Progress) -> Any:
    """A run's settings, without its split and without the filters that would choose events by count or by time."""
    if known.seconds is None:
        raise NoData("This run's events have no timestamps, so --on cannot tell which events are later.")
    given = settings["val_interval"] or {}
    values = {name: allowed for name, allowed in given.items() if name.lower() != settings["TIME_FIELD"].lower()}
    unused = [key for key in _COUNT_FILTERS if settings[key]] + [f"val_interval.{x}" for x in given if x not in values]
    if unused:
        progress.note(f"These filters of the run do not apply to the later events: {', '.join(unused)}.")
    changes = dict.fromkeys([*_COUNT_FILTERS, "rm_dup_inter", "benchmark_filename"]) | {"val_interval": values}
    return settings | changes | {"eval_args": settings["eval_args"] | {"split": {"LS": "test_only"}}}


def _later_events(known: Dataset, log: Dataset, name: str, progress: Progress) -> np.ndarray:
    """A mask of the log's events."""
    if log.seconds is None:
        raise NoData(f"{name} has no timestamps, so --on cannot tell which of its events are later than the run's.")
    assert known.seconds is not None
    start, end, units = known.seconds.min(), known.seconds.max(), {known.per_second or 1, log.per_second or 1}
    # In a finer unit, the run's own last event can seem to be later than itself.
    later = log.seconds > end + (0.9999 / min(units) if len(units) > 1 else 0)
    if not later.any():
        raise NoData(
            f"{name} has no event later than the run's last one. The run ends at {moment_text(end)}, with its held-out "
            f"events, and {name} at {moment_text(log.seconds.max())}."
        )
    if (first := log.seconds[later].min()) - end > end - start:
        progress.warn(
            f"The run ends at {moment_text(end)}, and the later events start only at {moment_text(first)}. "
            "Check that both logs count time alike."
        )
    return later


def _check_overlap(known: Dataset, users: np.ndarray, seconds: np.ndarray, name: str) -> None:
    """`users` and `seconds` are the log's earlier events of known users. They should include each one's last."""
    ends = known.last_times()
    both = np.unique(users[ends[users] >= seconds.min(initial=np.inf)])
    if (differing := len(both) - len(np.unique(users[np.abs(seconds - ends[users]) < 1]))) > len(both) / 2:
        raise Mismatch(
            f"For {differing:,} of {len(both):,} users, the earlier events in {name} lack the run's last event, so "
            "its time zone or its user ids differ from the run's.",
            "Convert it as the run's data was, with --plan RUN.",
        )


def continued(known: Dataset, log: Dataset, settings: Any, progress: Progress) -> Dataset:
    """The known events, and the log's later ones as the test part. New users and items are numbered after the others.

    A known user's earlier events come from `known` alone, and a new user's from the log, so none is there twice.
    The result has the event columns that both have, whose codes must already agree, and no item or user columns.
    """
    name = settings["dataset"]
    later = _later_events(known, log, name, progress)
    assert known.seconds is not None and log.seconds is not None
    user_ids, item_ids = Vocabulary(known.user_tokens), Vocabulary(known.item_tokens)
    users = user_ids.encode(spelt_as(known.user_tokens, log.user_tokens))[log.event_users()]
    items = item_ids.encode(spelt_as(known.item_tokens, log.item_tokens))[log.items]
    if (items[later] >= known.n_items).all():
        theirs, ours = (some(map(quoted, data.item_tokens[1:4])) for data in (log, known))
        raise Mismatch(f"The run knows no item of the later events. {name} has ids such as {theirs}; the run, {ours}.")
    taken = later | (users >= known.n_users)
    _check_overlap(known, users[~taken], log.seconds[~taken], name)
    owners = np.concatenate([known.event_users(), users[taken]])
    order = np.argsort(owners, kind="stable")

    def joined(own: np.ndarray, more: np.ndarray) -> np.ndarray:
        return np.concatenate([own, more[taken].astype(own.dtype)])[order]

    owners, lengths = np.unique(owners, return_counts=True)
    shared = [key for key in known.columns if key in log.columns and key not in _OF_ONE_LOG]
    data = Dataset(
        user_ids.tokens,
        item_ids.tokens,
        titles=[],
        sequence_users=owners,
        offsets=np.append(0, np.cumsum(lengths)),
        items=joined(known.items, items),
        parts=joined(known.parts, np.where(later, Split.TEST, Split.CONTEXT)),
        split=f"{name} after {moment_text(known.seconds.max())}",
        columns={key: joined(known.columns[key], log.columns[key]) for key in shared},
    )
    if known.baskets is not None or log.baskets is not None:
        own, more = (of.basket_of(np.arange(len(of.items))) for of in (known, log))
        data = data.with_columns(baskets=joined(own, len(own) + more))
    if settings["rm_dup_inter"]:  # Only earlier events decide, also under `last`.
        repeats = data.repeated & (data.parts == Split.TEST)
        progress.note(f"rm_dup_inter dropped {repeats.sum():,} of {later.sum():,} later events.")
        data = data.select(~repeats)
    return data


def with_ids_of(known: Dataset, data: Dataset) -> Dataset:
    """The events of `data`, numbered as in `known`. Other ids follow. The sequences keep their order."""
    users, items = Vocabulary(known.user_tokens), Vocabulary(known.item_tokens)
    owners = users.encode(spelt_as(known.user_tokens, data.user_tokens))[data.sequence_users]
    own = items.encode(spelt_as(known.item_tokens, data.item_tokens))[data.items]
    return Dataset(users.tokens, items.tokens, [], owners, data.offsets, own, data.parts, data.split, data.columns)


def with_items(data: Dataset, tokens: list[str]) -> Dataset:
    """With these item ids, which start with its own. Nothing is known of the others."""
    more = len(tokens) - data.n_items

    def longer(name: str, values: np.ndarray) -> np.ndarray:
        blank = np.nan if values.dtype.kind == "f" and not name.startswith(":") else 0
        return np.concatenate([values, np.full((more, *values.shape[1:]), blank, values.dtype)])

    columns = {name: longer(name, values) for name, values in data.item_columns.items()}
    return replace(data, item_tokens=tokens, titles=[*data.titles, *[""] * more], item_columns=columns)


def in_terms_of(known: Dataset, data: Dataset) -> Dataset:
    """The events of `data`, with everything that is known of the users and items."""
    events = {name: getattr(data, name) for name in ("sequence_users", "offsets", "items", "parts", "split", "columns")}
    return replace(known, **events)


def later_counts(known: Dataset, data: Dataset) -> dict[str, int]:
    """Of the test part of what `continued` gives."""
    later = data.parts == Split.TEST
    users, items = np.unique(data.event_users()[later]), np.unique(data.items[later])
    return {
        "later_events": int(later.sum()),
        "users": len(users),
        "new_users": int((users >= known.n_users).sum()),
        "items": len(items),
        "new_items": int((items >= known.n_items).sum()),
    }


COUNTS_IN_WORDS = (
    "{later_events:,} later events, of {users:,} users ({new_users:,} new) and {items:,} items ({new_items:,} new)."
)
