"""A finished run's result and test cases, for comparisons. Only the run's text files are read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext import registry
from recbole_ext.display import from_csv
from recbole_ext.errors import NoData, NotFound, quoted
from recbole_ext.runs.folder import Run, reading


@dataclass(frozen=True)
class Cases:
    """One number for each test case, whose mean is the run's score."""

    values: np.ndarray
    units: np.ndarray  # Each case's user or client.
    protocol: dict[str, Any]
    ids: str  # A digest of the cases' ids, in the order of `values`.
    conditions: dict[str, Any] = field(default_factory=dict)  # Two runs can be paired only if these are the same.
    groups: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # Masks, by kind and name.
    events: np.ndarray | None = None  # In cross-domain data: each case's index among the events of all domains.
    part_of: str | None = None  # For a single domain: the fingerprint of the merged data.
    attention: np.ndarray | None = None  # The share of each case's attention that crosses domains.
    warnings: Sequence[str] = ()  # About this protocol alone.

    def select(self, rows: np.ndarray) -> "Cases":
        """Groups that have none of these rows are left out."""
        groups = {
            kind: {name: mask[rows] for name, mask in masks.items() if mask[rows].any()}
            for kind, masks in self.groups.items()
        }
        attention = None if self.attention is None else self.attention[rows]
        return replace(self, values=self.values[rows], units=self.units[rows], groups=groups, attention=attention)


class Finished:
    """A run with a result. Its model is not imported."""

    def __init__(self, folder: Path) -> None:
        self.run = Run.open(folder)
        if not self.run.result_file.exists():
            raise NoData(f"{folder} is not finished: it has no result.json. Go on with `recx train --resume`.")
        self.result, self.settings = self.run.result(), self.run.stored_settings()
        self.provenance, self.task = self.run.provenance(), self.run.task
        self.entry = registry.find(str(self.settings.get("model")))

    @property
    def has_cases(self) -> bool:
        return self.task.has_cases(self.result)

    def cases(self, metric: str, protocol: str | None = None) -> Cases:
        if not self.has_cases:
            raise NoData(f"{self.run.folder} holds no test cases to compare.")
        with reading(self.run.folder / self.task.cases_file):
            cases = self.task.cases(self, metric, protocol)
        conditions = {"data or split": self.run.manifest["data_fingerprint"]} | cases.conditions
        return replace(cases, conditions=conditions | {"the ids of their test cases": cases.ids})

    def table(self, ids: Sequence[str], row_per_case: bool = True) -> Any:
        """The file of cases as a DataFrame of text. It is sorted by the columns `ids`, which pair two runs."""
        import pandas as pd

        table = pd.read_csv(self.run.folder / self.task.cases_file, dtype=str, keep_default_na=False)
        counts = self.result["counts"]
        if row_per_case and len(table) != (expected := counts.get("test_targets", counts["test_cases"])):
            raise ValueError(f"it has {len(table):,} cases, and {self.run.result_file.name} has {expected:,}")
        for column in ids:
            marked = table[column].str.startswith("'")
            table.loc[marked, column] = table.loc[marked, column].map(from_csv)
        return table.sort_values(list(ids), kind="stable")

    def require_metric(self, metric: str, without_cases: str) -> None:
        if metric not in (known := [name for name in self.result["test"] if name != without_cases]):
            raise NotFound(
                f"{self.run.folder} has no {quoted(metric)} to compare, only {', '.join(known)}.", name=metric
            )


def ids_digest(ids: Any) -> str:
    """Of the rows of a DataFrame or a Series."""
    import pandas as pd

    return hashlib.sha256(pd.util.hash_pandas_object(ids, index=False).to_numpy().tobytes()).hexdigest()
