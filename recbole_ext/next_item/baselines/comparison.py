"""What a run prints beside its own scores: the simple baseline that is best on validation, and the rest of a cart."""

from typing import Any

import numpy as np
import torch

from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.next_item.evaluation.carts import cart_askings
from recbole_ext.next_item.evaluation.evaluate import (
    Outcome,
    asking_for,
    by_repeat,
    evaluate,
    known_at_test,
    outcomes_of,
    validation_score,
)
from recbole_ext.next_item.evaluation.per_case import case_scores, comparable
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.evaluation.ranking import Asking, Ranking
from recbole_ext.next_item.models.interface import Model, build_model
from recbole_ext.next_item.settings import LIST_METRICS, NextItemSettings
from recbole_ext.progress import SILENT
from recbole_ext.significance import by_unit, estimate

_MOST_DISTANCES = 10**9  # Between users and cases. Past that, TIFUKNN takes too long to be tried in every run.
_MOST_EASE_ITEMS = 8192


def fitted(settings: Any, data: Dataset, device: torch.device) -> tuple[Any, dict[str, Any]]:
    """A counting model, and the settings that it chose."""
    model: Any = build_model(settings, data, device)
    model.fit(data, SILENT)
    return model, model.choose(asking_for(model, data, Split.VALID, settings, device))


def paired_difference(ours: Ranking, theirs: Ranking, users: np.ndarray, metric: str) -> dict[str, Any]:
    """`users` has each target's user. The interval covers the choice of users, and not that of the seed."""
    units = users[np.unique(ours.cases, return_index=True)[1]]
    first, second = (by_unit(case_scores(one.ranks, one.cases, metric), units)[None] for one in (ours, theirs))
    found = estimate(first, second)
    return {"value": found.value, "interval": found.interval and list(found.interval), "p_value": found.p_value}


def best_baseline(tested: Outcome, data: Dataset, settings: NextItemSettings, device: torch.device) -> dict[str, Any]:
    """What result.json has as `baseline`. It has the run's protocol, and counts the run's training events."""
    counts, chosen, tried = data.counts(), dict[str, Any](), dict[str, Outcome]()
    names = ["Trending"] if tested.protocol.masks else ["PersonalPop", "Trending"]
    if counts["users"] * (counts["valid_cases"] + counts["test_cases"]) <= _MOST_DISTANCES:
        names.append("TIFUKNN")
    for name in names:
        model, own = fitted(settings | {"model": name}, data, device)
        [tried[name]] = evaluate(model, data, Split.VALID, [Protocol.of(settings, "valid")], settings, device)
        chosen |= own
    best = max(names, key=lambda name: validation_score(tried[name].metrics, settings))
    known = known_at_test(data, settings)
    model, own = fitted(settings | chosen | {"model": best}, known, device)
    [outcome] = evaluate(model, data, Split.TEST, [tested.protocol], settings, device)
    metric = comparable(settings["valid_metric"])
    users = data.users_of(data.targets(Split.TEST))
    metrics = dict.fromkeys([f"recall@{metric.partition('@')[2]}", metric]) if outcome.metrics else {}
    return {
        "model": best,
        "settings": own,
        "test": outcome.metrics,
        "test_by_repeat": by_repeat(outcome.ranking, data, Split.TEST, settings),
        "difference": {name: paired_difference(tested.ranking, outcome.ranking, users, name) for name in metrics},
        "valid_by_model": {name: one.metrics for name, one in tried.items()},
        "trend_half_life": chosen["trend_half_life"],  # The fallback list has it too.
    }


def cart_report(model: Model, data: Dataset, settings: NextItemSettings, device: torch.device) -> dict[str, Any]:
    """What result.json has as `cart`. Its baseline is the published EASE, which reads the cart alone."""
    by_rank: Any = settings | {
        "metrics": [name for name in settings["metrics"] if name not in LIST_METRICS] or ["Recall"]
    }
    protocols = [Protocol("full", settings["mask_seen"])]

    def scores(scored: Model, asking: Asking) -> dict[str, float]:
        return outcomes_of(scored, asking, Split.TEST, protocols)[0].metrics

    askings = cart_askings(model, asking_for(model, data, Split.TEST, by_rank, device), Split.TEST)
    flat = {"model": "EASE", "ease_decay": 1.0, "ease_items": min(settings["ease_items"], _MOST_EASE_ITEMS)}
    ease, _ = fitted(settings | flat, known_at_test(data, settings), device)
    alone = cart_askings(ease, asking_for(ease, data, Split.TEST, by_rank, device), Split.TEST)["visitor"]
    return {
        "cases": len(alone.data.sequence_users),
        "test": {who: scores(model, asking) for who, asking in askings.items()},
        "baseline": {"model": "EASE", "test": scores(ease, alone)},
    }
