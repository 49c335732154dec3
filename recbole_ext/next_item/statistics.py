"""What `recx data list` and `recx data show` report."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data import catalogue
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.loading import open_file
from recbole_ext.data.locate import available, built_in, locate
from recbole_ext.errors import InputError, quoted
from recbole_ext.next_item.evaluation.cases import cold_notes
from recbole_ext.next_item.evaluation.protocols import repeats_advice
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.text.vectors import item_texts, text_columns
from recbole_ext.progress import Progress

_LEAST_COMPARISONS, _MANY_TIES, _SHARED_ORDER = 100, 0.1, 0.7
_QUANTILES = {"min": 0, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}


def listing(root: Path) -> list[dict[str, Any]]:
    folders, entries = available(root), catalogue.entries()
    rows = []
    for name in sorted({*folders, *entries}):
        folder = folders.get(name)
        status = "to download" if not folder else "built in" if folder in built_in().values() else "on disk"
        about = {key: getattr(entries.get(name), key, None) for key in ("summary", "credit", "terms", "urls")}
        rows.append({"name": name, "status": status, "path": folder and str(folder), **about})
    return rows


def _ties(data: Dataset) -> dict[str, float | None] | None:
    """Among consecutive events of one user: how many share a time, and how many of those ascend by item id."""
    if data.seconds is None or data.tied is None:
        return None
    by_id = sorted(range(data.n_items), key=lambda item: (len(data.item_tokens[item]), data.item_tokens[item]))
    place = np.argsort(by_id).astype(np.int32)
    later = np.flatnonzero(data.tied)
    ascending = place[data.items[later]] > place[data.items[later - 1]]
    share = round(len(later) / max(1, len(data.items) - len(data.owners)), 4)
    by_ids = round(float(ascending.mean()), 4) if len(later) else None
    return {"share": share, "ascending_item_id": by_ids, "same_order": _agreement(data, later)}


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
    users = data.event_users()
    found = {}
    for domain, count in enumerate(np.bincount(data.domains).tolist()):
        people, items = len(np.unique(users[data.domains == domain])), int(data.domain_items[domain].sum())
        found[data.domain_tokens[domain]] = {"users": people, "items": items, "interactions": count}
    return {name: counts for name, counts in found.items() if counts["interactions"]}


def describe(settings: NextItemSettings, user: str | None, with_spectrum: bool, progress: Progress) -> dict[str, Any]:
    data, folder = load_dataset(settings, progress), locate(settings, progress)
    lengths = np.diff(data.offsets)
    items = open_file(folder, "item", settings)
    texts = item_texts(items, settings)
    report: dict[str, Any] = {
        "dataset": settings["dataset"],
        "path": str(folder),
        "counts": (counts := data.counts()),
        "split": data.split,
        "tie_order": settings["tie_order"],
        "lengths": {name: int(np.quantile(lengths, q, method="lower")) for name, q in _QUANTILES.items()}
        | {"mean": round(float(lengths.mean()), 2)},
        "repeats": {"share": data.repeat_share(), "advice": repeats_advice(data.repeat_share())},
        "tied_timestamps": (ties := _ties(data)),
        "notes": [*cold_notes(counts), *_order_notes(ties)],
        "domains": _domains(data),
        "text": {
            "fields": text_columns(items, settings),
            "coverage": round(sum(token in texts for token in data.item_tokens) / (data.n_items - 1), 4),
        },
    }
    if entry := catalogue.entries().get(settings["dataset"]):
        report |= {"credit": entry.credit, "terms": entry.terms}
    if with_spectrum:
        from recbole_ext.next_item.spectrum import spectrum  # Imports scikit-learn and PyTorch.

        report["spectrum"] = spectrum(data)
    if user is not None:
        if not user or user not in data.user_tokens:
            raise InputError(f"{settings['dataset']} has no user {quoted(user)}.")
        report["sequence"] = [data.item_tokens[data.items[e]] for e in data.events_of(data.user_tokens.index(user))]
    return report
