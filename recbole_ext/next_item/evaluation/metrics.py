"""Metrics from ranks, computed by RecBole's own `Evaluator`."""

import math

import numpy as np
import torch
from recbole.evaluator import Evaluator
from recbole.evaluator.base_metric import TopkMetric
from recbole.evaluator.collector import DataStruct

from recbole_ext import compat
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.next_item.evaluation.ranking import Ranking
from recbole_ext.next_item.settings import LIST_METRICS, NextItemSettings


def list_length(settings: NextItemSettings) -> int:
    """How many top items the metrics need to see."""
    return max(settings["topk"]) if set(settings["metrics"]) & set(LIST_METRICS) else 0


def compute_metrics(ranking: Ranking, data: Dataset, settings: NextItemSettings) -> dict[str, float]:
    """A metric that is undefined for lack of candidates is left out."""
    compat.allow_metrics()
    ranks, ones = ranking.ranks[:, None], np.ones((len(ranking.ranks), 1), np.int32)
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
    for metric in evaluator.metric_class.values():
        if isinstance(metric, TopkMetric):
            metric.topk_result = lambda name, rows, mean=metric.topk_result: mean(name, rows[row_of])
    values = evaluator.evaluate(inputs)
    return {name: float(value) for name, value in values.items() if math.isfinite(value)}
