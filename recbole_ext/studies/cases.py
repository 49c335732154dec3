"""A finished run's test cases, as one number each for a metric. Only the run's text files are read."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from recbole_ext.config import yaml_io
from recbole_ext.errors import InputError, quoted
from recbole_ext.runs.folder import Run, reading
from recbole_ext.sensing.metrics import macro_f1
from recbole_ext.studies.significance import auc_by_case

_FROM_RANKS = {
    "ndcg": lambda ranks, k: 1 / np.log2(ranks + 1),
    "recall": lambda ranks, k: 1.0,
    "hit": lambda ranks, k: 1.0,
    "mrr": lambda ranks, k: 1 / ranks,
    "map": lambda ranks, k: 1 / ranks,
    "precision": lambda ranks, k: 1 / k,
}
_LENGTHS = {"1-4": 0, "5-9": 5, "10-19": 10, "20-49": 20, "50-199": 50, "200+": 200}  # From name to the least.
_ABOUT_CASES = ("user", "item", "history_length", "domain")
_OF_CANDIDATES = ("mode", "sampler", "eval_seed", "candidates", "mask_seen")


@dataclass(frozen=True)
class Cases:
    values: np.ndarray
    units: np.ndarray  # Each case's user or client.
    protocol: dict[str, Any]
    facts: dict[str, Any]  # What must be the same for two runs' cases to be paired.
    groups: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # Masks, by kind and name.


def ranking_metric(metric: str) -> tuple[str, int]:
    """Its kind and its cut-off."""
    if not (match := re.fullmatch(rf"({'|'.join(_FROM_RANKS)})@([1-9]\d{{0,5}})", metric.lower())):
        raise InputError(
            f"Cannot compare {quoted(metric)} by user. Give one of {', '.join(_FROM_RANKS)}, as in ndcg@10."
        )
    return match[1], int(match[2])


class Finished:
    def __init__(self, folder: Path) -> None:
        self.run = Run.open(folder)
        if not self.run.result_file.exists():
            raise InputError(f"{folder} is not finished. Go on with `recx train --resume`.")
        self.result, self.settings = self.run.result(), yaml_io.read_mapping(self.run.settings_file)
        self.task = "sensing" if "classes" in self.result else "click" if "rounds" in self.settings else "next_item"
        self.unit = "clients" if self.task == "sensing" else "users"

    @property
    def has_cases(self) -> bool:
        """A deployment's stay at its sites."""
        return bool(self.result.get("test")) and "protocol" in self.result and "sites" not in self.result

    @property
    def default_metric(self) -> str:
        own = str(self.settings.get("valid_metric")).lower()
        ranked = own if own.partition("@")[0] in _FROM_RANKS else "ndcg@10"
        return {"sensing": "generalization", "click": "auc" if "auc" in self.result["test"] else "logloss"}.get(
            self.task, ranked
        )

    def cases(self, metric: str, protocol: str | None = None) -> Cases:
        if not self.has_cases:
            raise InputError(f"{self.run.folder} holds no test cases to compare.")
        if protocol and self.task != "next_item":
            raise InputError(f"--protocol is for next-item runs, and {self.run.folder} is not one.")
        with reading(self.run.result_file):
            facts = {"data or split": self.result["data_fingerprint"]}
        if self.task == "next_item":
            return self._ranked(metric, protocol, facts)
        if metric not in (known := [name for name in self.result["test"] if name not in ("mean", "user_auc")]):
            raise InputError(f"{self.run.folder} has no {quoted(metric)} to compare, only {', '.join(known)}.")
        values, units = self._clicks(metric) if self.task == "click" else self._clients(metric)
        return Cases(values, units, self.result["protocol"], facts)

    def _ranked(self, metric: str, protocol: str | None, facts: dict[str, Any]) -> Cases:
        kind, k = ranking_metric(metric)
        with reading(self.run.ranks_file):
            table = _table(self.run.ranks_file)
            names = [name for name in table.columns if name not in _ABOUT_CASES]
            if (name := (protocol or names[0]).lower()) not in names:
                raise InputError(f"{self.run.folder} has no protocol {quoted(protocol)}, only {', '.join(names)}.")
            ranks = table[name].to_numpy(np.int64)
            described = self.result["protocols"][names.index(name)]["protocol"]
            band = np.searchsorted(list(_LENGTHS.values()), table["history_length"].to_numpy(np.int64), "right") - 1
            groups = {"history_length": {title: band == i for i, title in enumerate(_LENGTHS) if (band == i).any()}}
            if "domain" in table:
                groups["domain"] = {one: (table["domain"] == one).to_numpy() for one in sorted(set(table["domain"]))}
            keys = (
                _OF_CANDIDATES[:-1] if described.get("sampler") == "distinct" else _OF_CANDIDATES
            )  # Those are unseen.
            facts |= {f"candidates ({key})": described.get(key) for key in keys} | {"number of cases": len(ranks)}
            values = np.where(ranks <= k, _FROM_RANKS[kind](ranks, k), 0.0)
            return Cases(values, pd.factorize(table["user"])[0], described, facts, groups)

    def _clicks(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        with reading(self.run.predictions_file):
            table = _table(self.run.predictions_file)
            labels, probabilities = table["label"].to_numpy(np.int64), table["probability"].to_numpy(np.float64)
            losses = -np.log(np.where(labels == 1, probabilities, 1 - probabilities).clip(min=1e-15))
            return auc_by_case(probabilities, labels) if metric == "auc" else losses, pd.factorize(table["user"])[0]

    def _clients(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """A pooled score has no value for one client, so the jackknife's pseudo-values stand in."""
        with reading(self.run.confusion_file):
            table = _table(self.run.confusion_file)
            table = table[table["score"] == metric]
            clients, (classes, names) = (
                pd.factorize(table["client"])[0],
                pd.factorize(pd.concat([table["truth"], table["prediction"]])),
            )
            matrices = np.zeros((clients.max() + 1, len(names), len(names)), np.int64)
            np.add.at(matrices, (clients, *classes.reshape(2, -1)), table["count"].to_numpy(np.int64))
        values = macro_f1(matrices)
        if metric.endswith("global") and len(matrices) > 1:
            without = macro_f1(matrices.sum(0) - matrices)
            values = macro_f1(matrices.sum(0)) + (len(matrices) - 1) * (without.mean() - without)
        return values, np.arange(len(values))


def _table(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=str, keep_default_na=False)
