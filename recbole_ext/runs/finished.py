"""A finished run's result and test cases, for comparisons. Only the run's text files are read."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.config import yaml_io
from recbole_ext.errors import InputError, quoted
from recbole_ext.runs.folder import Run, reading
from recbole_ext.tasks import task_of


@dataclass(frozen=True)
class Cases:
    """One number for each test case, whose mean is the run's score."""

    values: np.ndarray
    units: np.ndarray  # Each case's user or client.
    protocol: dict[str, Any]
    conditions: dict[str, Any] = field(default_factory=dict)  # Two runs can be paired only if these are the same.
    groups: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)  # Masks, by kind and name.


class Finished:
    """A run with a result. Its model is not imported."""

    def __init__(self, folder: Path) -> None:
        self.run = Run.open(folder)
        if not self.run.result_file.exists():
            raise InputError(f"{folder} is not finished. Go on with `recx train --resume`.")
        self.result, self.settings = self.run.result(), yaml_io.read_mapping(self.run.settings_file)
        self.task = task_of(str(self.settings.get("model")))

    @property
    def has_cases(self) -> bool:
        """In a Flower deployment, the cases stay at the sites."""
        return bool(self.result.get("test")) and "protocol" in self.result and "sites" not in self.result

    def cases(self, metric: str, protocol: str | None = None) -> Cases:
        if not self.has_cases:
            raise InputError(f"{self.run.folder} holds no test cases to compare.")
        if protocol and "protocols" not in self.result:
            raise InputError(f"--protocol is for next-item runs, and {self.run.folder} is not one.")
        cases = self.task.cases(self, metric, protocol)
        with reading(self.run.result_file):
            return replace(cases, conditions={"data or split": self.result["data_fingerprint"]} | cases.conditions)

    def require_metric(self, metric: str, without_cases: str) -> None:
        if metric not in (known := [name for name in self.result["test"] if name != without_cases]):
            raise InputError(f"{self.run.folder} has no {quoted(metric)} to compare, only {', '.join(known)}.")


def read_table(path: Path) -> Any:
    """A run's CSV file as a DataFrame of text."""
    import pandas as pd

    return pd.read_csv(path, dtype=str, keep_default_na=False)
