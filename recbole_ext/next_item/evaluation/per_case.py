"""Each case's own score, from the ranks of its targets. Their mean is the metric, and paired tests need them."""

import re

import numpy as np

from recbole_ext.errors import NotFound, quoted

KINDS = ("ndcg", "recall", "hit", "mrr", "map", "precision")


def ranking_metric(metric: str) -> tuple[str, int]:
    """Its kind and its cut-off."""
    if not (match := re.fullmatch(rf"({'|'.join(KINDS)})@([1-9]\d{{0,5}})", metric.lower())):
        raise NotFound(
            f"Cannot compare {quoted(metric)} by user. Give one of {', '.join(KINDS)}, as in ndcg@10.", name=metric
        )
    return match[1], int(match[2])


def comparable(valid_metric: str) -> str:
    """The metric that runs are compared by, unless another is asked for."""
    return valid_metric.lower() if valid_metric.lower().partition("@")[0] in KINDS else "ndcg@10"


def case_scores(ranks: np.ndarray, cases: np.ndarray, metric: str) -> np.ndarray:
    """In ascending order of `cases`, which has a number for each target's case."""
    (kind, k), order = ranking_metric(metric), np.lexsort((ranks, cases))
    _, starts, sizes = np.unique(cases[order], return_index=True, return_counts=True)
    ranks, size = ranks[order], np.repeat(sizes, sizes)
    place, most = np.arange(1, len(ranks) + 1) - np.repeat(starts, sizes), np.minimum(size, k)
    ideal = np.cumsum(1 / np.log2(np.arange(2, most.max(initial=0) + 2)))
    gains = {
        "ndcg": 1 / np.log2(ranks + 1) / ideal[most - 1],
        "recall": 1 / size,
        "hit": place == 1,
        "mrr": (place == 1) / ranks,
        "map": place / ranks / most,
        "precision": 1 / k,
    }
    return np.add.reduceat(np.where(ranks <= k, gains[kind], 0.0), starts)
