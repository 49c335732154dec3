"""The same ranks, scored for groups of cases."""

from typing import Any

import numpy as np

from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.next_item.evaluation.metrics import compute_metrics
from recbole_ext.next_item.evaluation.ranking import Ranking
from recbole_ext.next_item.settings import NextItemSettings

_COUNT_GROUPS = {"0": 0, "1-4": 1, "5-19": 5, "20+": 20}  # From name to the least count.


def _by_group(
    ranking: Ranking, groups: np.ndarray, names: list[str], data: Dataset, settings: NextItemSettings
) -> dict[str, Any]:
    """`groups` has each case's index into `names`. Groups with no cases are left out."""
    members = {names[group]: groups == group for group in np.unique(groups)}
    return {
        name: {"cases": int(mask.sum()), **compute_metrics(ranking[mask], data, settings)}
        for name, mask in members.items()
    }


def by_item_count(ranking: Ranking, data: Dataset, part: Part, settings: NextItemSettings) -> dict[str, Any]:
    """By how often the target occurs in training. Rare items are where text should help."""
    counts = data.train_counts[data.items[data.targets(part)]]
    groups = np.searchsorted(list(_COUNT_GROUPS.values()), counts, side="right") - 1
    return _by_group(ranking, groups, list(_COUNT_GROUPS), data, settings)


def by_domain(ranking: Ranking, data: Dataset, part: Part, settings: NextItemSettings) -> dict[str, Any]:
    assert data.domains is not None
    return _by_group(ranking, data.domains[data.targets(part)], data.domain_tokens, data, settings)


def macro_mean(groups: dict[str, Any], settings: NextItemSettings) -> dict[str, float]:
    """Each group counts the same, however few its cases."""
    rows = list(groups.values())
    names = [name for name in rows[0] if name != "cases" and all(name in row for row in rows)]
    return {name: round(sum(row[name] for row in rows) / len(rows), settings["metric_decimal_place"]) for name in names}
