"""A model's scores on one part of the data, each with its protocol; and how much of its attention crosses domains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from recbole_ext import distributed, machine
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.next_item.batches import make_batch, prefixes
from recbole_ext.next_item.evaluation.metrics import (
    by_domain,
    by_repeat,
    by_switch,
    compute_metrics,
    list_length,
    macro_mean,
)
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.evaluation.ranking import Ranking, rank_cases, tiles
from recbole_ext.next_item.models.interface import Model
from recbole_ext.next_item.settings import LIST_METRICS, NextItemSettings
from recbole_ext.progress import SILENT, Progress


@dataclass(frozen=True)
class Outcome:
    """The ranks and the metrics of one part of the data under one protocol."""

    part: Part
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


def evaluate(
    model: Model,
    data: Dataset,
    part: Part,
    protocols: Sequence[Protocol],
    settings: NextItemSettings,
    device: torch.device,
    progress: Progress = SILENT,
) -> list[Outcome]:
    """One outcome per protocol. A part with no cases has no metrics."""
    cases = data.targets(part)
    machine.prepare_for_training()
    model.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(settings["eval_seed"])  # For models that draw numbers when they predict.
        rankings = rank_cases(model.scorer(), data, cases, protocols, settings, device, list_length(settings))
    outcomes = []
    for protocol, ranking in zip(protocols, rankings, strict=True):
        short = int((ranking.candidates <= protocol.negatives).sum()) if protocol.sampler == "distinct" else 0
        if short:
            progress.warn(
                f"{protocol.name}: {short:,} of {len(cases):,} cases have fewer than {protocol.negatives} unseen "
                f"items to draw (the least is {ranking.candidates.min() - 1}), and are ranked against those."
            )
        if not ranking.top.all():
            left_out = ", ".join(name for name in settings["metrics"] if name in LIST_METRICS)
            progress.warn(f"{protocol.name}: some cases have fewer candidates than topk, so no {left_out}.")
        metrics = compute_metrics(ranking, data, settings) if len(cases) else {}
        outcomes.append(Outcome(part, protocol, metrics, ranking, short))
    return outcomes


@torch.no_grad()
def cross_domain_attention(
    model: Model, data: Dataset, settings: NextItemSettings, device: torch.device
) -> tuple[float | None, np.ndarray | None]:
    """By the true domains: the mean over all positions of the test cases' histories, and over each case's own.

    Each is None where it does not apply.
    """
    windows = prefixes(data, data.targets(Part.TEST), settings["MAX_ITEM_LIST_LENGTH"])
    if data.domains is None or not len(windows):
        return None, None
    data, lengths = data.with_columns(shown_domains=None), windows.end - windows.start
    model.eval()

    def my_tiles() -> Iterator[tuple[slice, np.ndarray]]:
        """A model that has no share for each case gives one for the whole tile."""
        for tile in distributed.share_of_rank(tiles(lengths, data.n_items, settings, device)):
            shares = model.cross_domain_by_case(batch := make_batch(data, windows[tile], device))
            if (shares := model.cross_domain_attention(batch) if shares is None else shares) is None:
                return
            yield tile, shares.cpu().numpy()

    if not (found := list(chain(*distributed.gather(list(my_tiles()))))):
        return None, None
    by_case = np.empty(len(windows))
    for tile, shares in found:
        by_case[tile] = shares
    mean = round(float(np.average(by_case, weights=lengths)), settings["metric_decimal_place"])
    return mean, by_case if found[0][1].ndim else None
