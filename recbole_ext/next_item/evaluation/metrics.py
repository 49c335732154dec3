"""Metrics from ranks, computed by RecBole's own `Evaluator`: for all cases, and for groups of them."""

import math
from typing import Any

import numpy as np
import torch

from recbole_ext import compat
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.next_item.evaluation.ranking import Ranking
from recbole_ext.next_item.settings import LIST_METRICS, NextItemSettings


def list_length(settings: NextItemSettings) -> int:
    """How many top items the metrics need to see."""
    return max(settings["topk"]) if set(settings["metrics"]) & set(LIST_METRICS) else 0


def compute_metrics(ranking: Ranking, data: Dataset, settings: NextItemSettings) -> dict[str, float]:
    """A metric that is undefined for lack of candidates is left out."""
    from recbole.evaluator import Evaluator  # It imports scikit-learn, which takes a second. Serving does without it.
    from recbole.evaluator.collector import DataStruct

    compat.allow_metrics()
    ranks, ones = np.minimum(ranking.ranks, ranking.candidates)[:, None], np.ones((len(ranking.ranks), 1), np.int32)
    names = settings["metrics"]
    inputs = DataStruct()
    # RecBole loops over its rows in Python, so it gets each different rank once.
    places = np.arange(1, max(settings["topk"]) + 1)
    distinct, row_of = np.unique(np.minimum(ranking.ranks, len(places) + 1), return_inverse=True)
    inputs.set("rec.topk", torch.from_numpy(np.hstack([distinct[:, None] == places, ones[: len(distinct)]])))
    contested = ranking.candidates > 1
    mean_rank = np.hstack([ranks, ranking.candidates[:, None], ones])[contested]
    inputs.set("rec.meanrank", torch.from_numpy(mean_rank))
    if not contested.any():
        names = [name for name in names if name != "GAUC"]
    if ranking.top.size and ranking.top.all():
        counts = np.bincount(data.items[data.targets(Part.TRAIN)])  # RecBole counts training targets here.
        inputs.set("rec.items", torch.from_numpy(ranking.top))
        inputs.set("data.num_items", data.n_items)
        inputs.set("data.count_items", {item: count for item, count in enumerate(counts.tolist()) if count})
    else:
        names = [name for name in names if name not in LIST_METRICS]
    evaluator = Evaluator(settings | {"metrics": names})
    compat.repeat_rows(evaluator, row_of)
    values = evaluator.evaluate(inputs)
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}


_COUNT_GROUPS = {"0": 0, "1-4": 1, "5-19": 5, "20+": 20}  # From name to the least count.


def _by_group(
    ranking: Ranking, groups: np.ndarray, names: list[str], data: Dataset, settings: NextItemSettings
) -> dict[str, Any]:
    """`groups` has each case's index into `names`. Groups with no cases are left out."""
    members = {names[group]: groups == group for group in np.unique(groups)}
    scores = {name: compute_metrics(ranking[mask], data, settings) for name, mask in members.items()}
    return {name: {"cases": int(mask.sum()), **scores[name]} for name, mask in members.items()}


def by_item_count(ranking: Ranking, data: Dataset, part: Part, settings: NextItemSettings) -> dict[str, Any]:
    """By how often the target occurs in training. Rare items are where text should help."""
    counts = data.train_counts[data.items[data.targets(part)]]
    groups = np.searchsorted(list(_COUNT_GROUPS.values()), counts, side="right") - 1
    return _by_group(ranking, groups, list(_COUNT_GROUPS), data, settings)


def by_repeat(ranking: Ranking, data: Dataset, part: Part, settings: NextItemSettings) -> dict[str, Any]:
    """By whether the target is already in the user's history. Both groups are there, even with no cases."""
    groups = _by_group(ranking, data.repeated[data.targets(part)].astype(int), ["new", "repeat"], data, settings)
    return {name: groups.get(name, {"cases": 0}) for name in ("new", "repeat")}


def by_domain(ranking: Ranking, data: Dataset, part: Part, settings: NextItemSettings) -> dict[str, Any]:
    assert data.domains is not None
    return _by_group(ranking, data.domains[data.targets(part)], data.domain_tokens, data, settings)


def switches_domain(data: Dataset, cases: np.ndarray) -> np.ndarray:
    """Whether each target is in another domain than the event before it."""
    assert data.domains is not None
    return (data.domains[cases] != data.domains[cases - 1]).astype(int)


def by_switch(ranking: Ranking, data: Dataset, part: Part, settings: NextItemSettings) -> dict[str, Any]:
    return _by_group(ranking, switches_domain(data, data.targets(part)), ["same domain", "switch"], data, settings)


def macro_mean(groups: dict[str, Any], settings: NextItemSettings) -> dict[str, float]:
    """Each group counts the same, however few its cases."""
    rows = list(groups.values())
    names = [name for name in rows[0] if name != "cases" and all(name in row for row in rows)]
    return {name: round(sum(row[name] for row in rows) / len(rows), settings["metric_decimal_place"]) for name in names}
