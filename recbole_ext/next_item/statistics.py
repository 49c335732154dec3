"""What `recx data list` and `recx data show` report."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.utils.extmath import randomized_svd

from recbole_ext import mapped
from recbole_ext.arrays import ranges
from recbole_ext.data import catalogue
from recbole_ext.data.catalogue import available, built_in, locate
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.loading import open_file
from recbole_ext.errors import NotFound, quoted
from recbole_ext.io.ids import IdIndex
from recbole_ext.next_item.evaluation.protocols import cold_notes, repeats_advice
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.text import item_texts, text_columns
from recbole_ext.progress import Progress

_DAY = 86_400
_EVENT_PERIODS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 25)
_DAY_PERIODS = (0.5, 1, 3.5, 7, 14, 30, 91, 365)
_NEARBY = (0.81, 0.87, 1 / 0.87, 1 / 0.81)
_CYCLE_CONTRAST = 1.25
_MOST_EVENTS, _LONGEST, _FACTORS = 200_000, 500, 16
_LEAST_COMPARISONS, _MANY_TIES, _SHARED_ORDER = 100, 0.1, 0.7
_QUANTILES = {"min": 0, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}


def _item_factors(data: Dataset) -> np.ndarray:
    matrix = scipy.sparse.csr_array((np.ones(len(data.items), np.float32), data.items, data.offsets))
    factors = randomized_svd(matrix, min(_FACTORS, *matrix.shape), random_state=0)[2].T
    return factors / np.maximum(np.linalg.norm(factors, axis=1, keepdims=True), 1e-12)


def _peaks(signal: np.ndarray, clock: np.ndarray, starts: np.ndarray, period: float) -> dict[str, float] | None:
    """`signal` is (events, factors), `clock` (events), and `starts` each history's first event."""

    def powers(length: float) -> np.ndarray:
        """Each history's power."""
        sums = np.add.reduceat(signal * np.exp(2j * np.pi * (clock / length % 1)).astype(np.complex64)[:, None], starts)
        return (np.abs(sums) ** 2).sum(1, dtype=np.float64)

    at, nearby = powers(period), np.mean([powers(period * factor) for factor in _NEARBY], axis=0)
    if nearby.sum() < 1e-6:
        return None
    contrast = at.sum() / nearby.sum()
    error = np.linalg.norm(at - contrast * nearby) / nearby.sum()  # Of a ratio of sums over independent users.
    return {
        "power": round(float(at.sum() / np.square(signal).sum()), 3),
        "contrast": round(float(contrast), 3),
        "cycle": bool(len(starts) >= 10 and contrast - 3 * error > _CYCLE_CONTRAST),
    }


def spectrum(data: Dataset) -> dict[str, Any]:
    """Uses the latest events of a fixed sample of users. Periods too long or too fine to see are left out."""
    sample = np.random.default_rng(0).permutation(len(data.sequence_users))
    lengths = np.minimum(np.diff(data.offsets), _LONGEST)[sample]
    lengths = lengths[np.cumsum(lengths) <= _MOST_EVENTS]
    events = ranges(data.offsets[1:][sample[: len(lengths)]] - lengths, lengths)
    starts = np.cumsum(lengths) - lengths
    items = _item_factors(data)[data.items[events]]
    items -= np.repeat(np.add.reduceat(items, starts) / lengths[:, None], lengths, axis=0)

    longest = np.quantile(lengths, 0.75) / 2
    by_position = [
        {"period_events": p, "items": _peaks(items, events, starts, p)} for p in _EVENT_PERIODS if p <= longest
    ]
    if data.seconds is None:
        return {"by_position": by_position, "by_clock": None}
    days = data.seconds[events] / _DAY
    gaps = np.delete(np.diff(days), starts[1:] - 1)
    finest = 2 * np.quantile(gaps[gaps > 0], 0.01) if (gaps > 0).any() else np.inf
    longest = np.quantile(days[starts + lengths - 1] - days[starts], 0.75) / 2
    ones = np.ones((len(events), 1), np.float32)
    by_clock = [
        {"period_days": p, "items": _peaks(items, days, starts, p), "activity": _peaks(ones, days, starts, p)}
        for p in _DAY_PERIODS
        if finest < p <= longest
    ]
    return {"by_position": by_position, "by_clock": by_clock}


def listing(root: Path) -> list[dict[str, Any]]:
    folders, entries = available(root), catalogue.entries()
    rows = []
    for name in sorted({*folders, *entries}):
        folder = folders.get(name)
        status = "to download" if not folder else "built in" if folder in built_in().values() else "on disk"
        about = {key: getattr(entries.get(name), key, None) for key in ("summary", "credit", "terms", "urls")}
        rows.append({"name": name, "status": status, "path": folder and str(folder), **about})
    return rows


def _ties(data: Dataset, ordered: bool) -> dict[str, float | None] | None:
    """Among consecutive events of one user: how many share a time, and how many of those ascend by item id."""
    if data.seconds is None or data.tied is None:
        return None
    by_id = sorted(range(data.n_items), key=lambda item: (len(data.item_tokens[item]), data.item_tokens[item]))
    place = np.argsort(by_id).astype(np.int32)
    later = np.flatnonzero(data.tied)
    ascending = place[data.items[later]] > place[data.items[later - 1]]
    share = round(len(later) / max(1, len(data.items) - len(data.sequence_users)), 4)
    by_ids = round(float(ascending.mean()), 4) if len(later) and ordered else None
    return {"share": share, "ascending_item_id": by_ids, "same_order": _agreement(data, later) if ordered else None}


def _agreement(data: Dataset, later: np.ndarray) -> float | None:
    """Where two items are tied neighbours twice: how often they stand in the same order. A random order gives 0.5."""
    first, second = data.items[later - 1].astype(np.int64), data.items[later].astype(np.int64)
    first, second = first[first != second], second[first != second]
    pairs = np.unique(np.minimum(first, second) << 32 | np.maximum(first, second), return_inverse=True)[1]
    counts, rising = np.bincount(pairs), np.bincount(pairs, first < second)
    comparisons, opposed = (counts * (counts - 1) / 2).sum(), (rising * (counts - rising)).sum()
    return round(float(1 - opposed / comparisons), 4) if comparisons >= _LEAST_COMPARISONS else None


def _order_notes(ties: dict[str, Any] | None) -> Iterator[str]:
    if ties and ties["share"] >= _MANY_TIES and (ties["same_order"] or 0) >= _SHARED_ORDER:
        yield (
            f"Tied events stand in the same order for different users {ties['same_order']:.0%} of the time, where a "
            "random order would give 50%. If that order comes from how the file was sorted, a model will learn it and "
            "score too high. Compare with --set tie_order=shuffle."
        )


def _domains(data: Dataset) -> dict[str, dict[str, int]]:
    if data.domains is None:
        return {}
    users, found = np.zeros(len(data.domain_tokens), int), {}
    for shard in data.shards():
        pairs = np.unique(shard.event_users().astype(np.int64) * len(users) + np.asarray(shard.domains))
        users += np.bincount(pairs % len(users), minlength=len(users))
    for domain, count in enumerate(mapped.tally(data.domains, len(users)).tolist()):
        people, items = int(users[domain]), int(data.domain_items[domain].sum())
        found[data.domain_tokens[domain]] = {"users": people, "items": items, "interactions": count}
    return {name: counts for name, counts in found.items() if counts["interactions"]}


def describe(settings: NextItemSettings, user: str | None, with_spectrum: bool, progress: Progress) -> dict[str, Any]:
    data, folder = load_dataset(settings, progress), locate(settings, progress)
    lengths, sample = mapped.each(np.subtract, data.offsets[1:], data.offsets[:-1]), data.sample()
    quantiles = mapped.ranked(lengths, (int(q * (len(lengths) - 1)) for q in _QUANTILES.values()))
    items = open_file(folder, "item", settings)
    texts = item_texts(items, settings)
    report: dict[str, Any] = {
        "dataset": settings["dataset"],
        "path": str(folder),
        "counts": (counts := data.counts()),
        "split": data.split,
        "tie_order": settings["tie_order"],
        "lengths": dict(zip(_QUANTILES, map(int, quantiles), strict=True)) | {"mean": round(float(lengths.mean()), 2)},
        "repeats": {"share": data.repeat_share(), "advice": repeats_advice(data.repeat_share())},
        "tied_timestamps": (ties := _ties(sample, settings["tie_order"] != "basket")),
        "notes": [*cold_notes(counts), *_order_notes(ties)],
        "choices": data.choices,
        "domains": _domains(data),
        "text": {
            "fields": text_columns(items, settings),
            "coverage": round(sum(token in texts for token in data.item_tokens) / (data.n_items - 1), 4),
        },
    }
    if entry := catalogue.entries().get(settings["dataset"]):
        report |= {"credit": entry.credit, "terms": entry.terms}
    if with_spectrum:
        report["spectrum"] = spectrum(sample)
    if user is not None:
        if not (place := IdIndex(data.user_tokens).find(user)):
            raise NotFound(f"{settings['dataset']} has no user {quoted(user)}.", name=user)
        report["sequence"] = [data.item_tokens[data.items[e]] for e in data.events_of(place)]
    return report
