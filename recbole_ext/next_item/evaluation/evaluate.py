"""A model's scores on one part of the data, for all cases and for groups. RecBole's `Evaluator` computes them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from recbole_ext import compat, distributed, machine, mapped
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.replay import Replay
from recbole_ext.next_item.batches import make_batch, prefixes
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.evaluation.ranking import Asking, Ranking, rank_targets, tiles
from recbole_ext.next_item.models.interface import Model
from recbole_ext.next_item.settings import LIST_METRICS, NextItemSettings
from recbole_ext.progress import SILENT, Progress
from recbole_ext.significance import smaller_is_better


def list_length(settings: NextItemSettings) -> int:
    """How many top items the metrics need to see."""
    return max(settings["topk"]) if set(settings["metrics"]) & set(LIST_METRICS) else 0


def compute_metrics(ranking: Ranking, data: Dataset, settings: NextItemSettings) -> dict[str, float]:
    """A metric that is undefined for lack of candidates is left out."""
    from recbole.evaluator import Evaluator  # It imports scikit-learn, which takes a second. Serving does without it.
    from recbole.evaluator.collector import DataStruct

    compat.allow_metrics()
    _, firsts, case_of, sizes = np.unique(ranking.cases, return_index=True, return_inverse=True, return_counts=True)
    names, inputs, k = settings["metrics"], DataStruct(), max(settings["topk"])
    # RecBole loops over its rows in Python, so of the cases with one target it gets each different rank once.
    places = np.minimum(ranking.ranks, k + 1)
    distinct, row_of = np.unique(np.where(sizes == 1, places[firsts], k + 2 + firsts), return_inverse=True)
    hits = np.zeros((len(distinct), k + 1), np.int32)
    hits[row_of[case_of], places - 1] = 1
    hits[row_of, k] = sizes
    inputs.set("rec.topk", torch.from_numpy(hits))
    contested = ranking.candidates[firsts] > sizes
    sums = np.bincount(case_of, np.minimum(ranking.ranks, ranking.candidates)).astype(np.int64)
    mean_rank = np.column_stack([sums, ranking.candidates[firsts], sizes])[contested]
    inputs.set("rec.meanrank", torch.from_numpy(mean_rank))
    if not contested.any():
        names = [name for name in names if name != "GAUC"]
    if ranking.top.size and ranking.top.all():
        counts = mapped.tally(mapped.take(data.items, data.targets(Split.TRAIN)), data.n_items)  # As RecBole counts.
        inputs.set("rec.items", torch.from_numpy(ranking.top[firsts]))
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
    """`groups` has each target's index into `names`. A basket is a case of each group in which it has a target."""
    members = {names[group]: ranking[groups == group] for group in np.unique(groups)}
    return {name: {"cases": own.count_cases(), **compute_metrics(own, data, settings)} for name, own in members.items()}


def by_item_count(ranking: Ranking, data: Dataset, part: Split, settings: NextItemSettings) -> dict[str, Any]:
    """By how often the target occurs in training. Rare items are where text should help."""
    counts = data.train_counts[data.items[data.targets(part)]]
    groups = np.searchsorted(list(_COUNT_GROUPS.values()), counts, side="right") - 1
    return _by_group(ranking, groups, list(_COUNT_GROUPS), data, settings)


def by_repeat(ranking: Ranking, data: Dataset, part: Split, settings: NextItemSettings) -> dict[str, Any]:
    """By whether the target is already in the user's history. Both groups are there, even with no cases."""
    groups = _by_group(ranking, data.repeated[data.targets(part)].astype(int), ["new", "repeat"], data, settings)
    return {name: groups.get(name, {"cases": 0}) for name in ("new", "repeat")}


def by_domain(ranking: Ranking, data: Dataset, part: Split, settings: NextItemSettings) -> dict[str, Any]:
    assert data.domains is not None
    return _by_group(ranking, data.domains[data.targets(part)], data.domain_tokens, data, settings)


def switches_domain(data: Dataset, cases: np.ndarray) -> np.ndarray:
    """Whether each target is in another domain than the event before it."""
    assert data.domains is not None
    return (data.domains[cases] != data.domains[data.history_end(cases) - 1]).astype(int)


def by_switch(ranking: Ranking, data: Dataset, part: Split, settings: NextItemSettings) -> dict[str, Any]:
    return _by_group(ranking, switches_domain(data, data.targets(part)), ["same domain", "switch"], data, settings)


def macro_mean(groups: dict[str, Any], settings: NextItemSettings) -> dict[str, float]:
    """Each group counts the same, however few its cases."""
    rows = list(groups.values())
    names = [name for name in rows[0] if name != "cases" and all(name in row for row in rows)]
    return {name: round(sum(row[name] for row in rows) / len(rows), settings["metric_decimal_place"]) for name in names}


@dataclass(frozen=True)
class Outcome:
    """The ranks and the metrics of one part of the data under one protocol."""

    part: Split
    protocol: Protocol
    metrics: dict[str, float]
    ranking: Ranking  # In the order of `Dataset.targets`.
    short_cases: int  # Cases with fewer distinct negatives to draw than the mode asks for.

    def report(self, data: Dataset, settings: NextItemSettings) -> dict[str, Any]:
        short = {"cases_with_fewer_negatives": self.short_cases} if self.short_cases else {}
        name = self.part.name.lower()
        report = {"protocol": self.protocol.describe(data, settings, self.part) | short, name: self.metrics}
        report[f"{name}_by_repeat"] = by_repeat(self.ranking, data, self.part, settings)
        if data.domains is not None and self.metrics:
            groups = by_domain(self.ranking, data, self.part, settings)
            macro = macro_mean(groups, settings)
            report |= {f"{name}_by_domain": groups, f"{name}_macro": macro, f"{name}_micro": self.metrics}
            if len(data.domain_tokens) > 1:
                report[f"{name}_by_switch"] = by_switch(self.ranking, data, self.part, settings)
        return report


def known_at_test(data: Dataset, settings: NextItemSettings) -> Dataset:
    """A model that is scored on the test part may have been fitted on the validation part too."""
    return data.all_for_training(Split.VALID) if settings["fit_validation"] else data


def asking_for(model: Model, data: Dataset, part: Split, settings: NextItemSettings, device: torch.device) -> Asking:
    known = known_at_test(data, settings) if part == Split.TEST else data
    replay = Replay(known, settings) if model.reads_trend or settings["refresh"] else None
    return Asking(data, settings, device, model.pools_baskets, replay)


@contextmanager
def predicting(model: Model, asking: Asking) -> Iterator[None]:
    machine.prepare_for_training()
    model.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[asking.device] if asking.device.type == "cuda" else []):
        torch.manual_seed(asking.settings["eval_seed"])  # For models that draw numbers when they predict.
        yield


def evaluate(
    model: Model,
    data: Dataset,
    part: Split,
    protocols: Sequence[Protocol],
    settings: NextItemSettings,
    device: torch.device,
    progress: Progress = SILENT,
) -> list[Outcome]:
    """One outcome per protocol. A part with no cases has no metrics."""
    return outcomes_of(model, asking_for(model, data, part, settings, device), part, protocols, progress)


def outcomes_of(
    model: Model, asking: Asking, part: Split, protocols: Sequence[Protocol], progress: Progress = SILENT
) -> list[Outcome]:
    data, settings = asking.data, asking.settings
    with predicting(model, asking):
        rankings = rank_targets(model.scorer(), asking, data.targets(part), protocols, list_length(settings))
    outcomes = []
    for protocol, ranking in zip(protocols, rankings, strict=True):
        short = ranking[ranking.candidates <= protocol.negatives].count_cases() if protocol.sampler == "distinct" else 0
        if short:
            progress.warn(
                f"{protocol.name}: {short:,} of {ranking.count_cases():,} cases have fewer than {protocol.negatives} "
                f"unseen items to draw (the least is {ranking.candidates.min() - 1}), and are ranked against those."
            )
        if not ranking.top.all():
            left_out = ", ".join(name for name in settings["metrics"] if name in LIST_METRICS)
            progress.warn(f"{protocol.name}: some cases have fewer candidates than topk, so no {left_out}.")
        metrics = compute_metrics(ranking, data, settings) if len(ranking.ranks) else {}
        outcomes.append(Outcome(part, protocol, metrics, ranking, short))
    return outcomes


def validation_score(metrics: dict[str, float], settings: NextItemSettings) -> float:
    """By `valid_metric`, with the sign for which more is better."""
    metric = settings["valid_metric"].lower()
    return metrics[metric] * (-1 if smaller_is_better(metric) else 1) if metric in metrics else -np.inf


@torch.no_grad()
def cross_domain_attention(
    model: Model, data: Dataset, settings: NextItemSettings, device: torch.device
) -> tuple[float | None, np.ndarray | None]:
    """By the true domains: the mean over all positions of the test cases' histories, and for each target its own.

    Each is None where it does not apply.
    """
    windows = prefixes(data, data.targets(Split.TEST), settings["MAX_ITEM_LIST_LENGTH"], model.pools_baskets)
    if data.domains is None or not len(windows):
        return None, None
    data, lengths = data.with_columns(shown_domains=None), windows.lengths(data)
    model.eval()

    def my_tiles() -> Iterator[tuple[slice, np.ndarray]]:
        """A model that has no share for each case gives one for the whole tile."""
        for tile in distributed.share_of_rank(tiles(lengths, data.n_items, settings, device)):
            if (shares := model.cross_domain_attention(make_batch(data, windows[tile], device, targets=False))) is None:
                return
            yield tile, shares.cpu().numpy()

    if not (found := list(chain(*distributed.gather(list(my_tiles()))))):
        return None, None
    by_case = np.empty(len(windows))
    for tile, shares in found:
        by_case[tile] = shares
    mean = round(float(np.average(by_case, weights=lengths)), settings["metric_decimal_place"])
    return mean, np.repeat(by_case, windows.n_targets) if found[0][1].ndim else None
