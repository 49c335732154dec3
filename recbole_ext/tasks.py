"""What the rest of recx asks of a task. The module `task` of each task's package is its implementation.

Those modules import PyTorch only inside the functions that need it, which keeps quick commands quick.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, Self

from recbole_ext import registry

if TYPE_CHECKING:
    import numpy as np
    import torch

    from recbole_ext.display import Table
    from recbole_ext.federated.strategy import Strategy
    from recbole_ext.progress import Progress
    from recbole_ext.runs.checkpoint import State
    from recbole_ext.runs.finished import Cases, Finished
    from recbole_ext.runs.schedule import Schedule


class RunData(Protocol):
    """A task's data after its split. A run stores it, and so needs no other file."""

    def stored(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]: ...
    @classmethod
    def from_stored(cls, arrays: dict[str, np.ndarray], texts: dict[str, Any]) -> Self: ...
    def fingerprint(self) -> str: ...
    def counts(self) -> dict[str, int]: ...
    def notes(self) -> list[str]: ...


class Job(Protocol):
    """A model that is built and ready to train. Building it writes nothing, so a refusal leaves no files.

    Its constructor takes the run, the settings, the data, the device and the progress.
    """

    schedule: Schedule

    def fit(self) -> State:
        """Trains from wherever the run stands, and ends with the best weights in the model."""

    def scores(self, state: State) -> dict[str, Any]:
        """Writes the run's test cases, and returns the task's own part of result.json."""


class Task(Protocol):
    """Everything that differs between next-item recommendation, click prediction and sensing."""

    name: str
    step_key: str  # The setting that counts steps: epochs or rounds.
    unit: str  # What paired tests are made over: users or clients.
    federated: bool
    property_files: tuple[str, ...]  # The defaults that its built-in models share.
    job_class: str  # Its `Job`, for `class_named`.
    run_class: str  # What `load` returns.
    Settings: type
    Data: type[RunData]

    def check(self, settings: Any) -> Iterable[str]:
        """The conflicts between settings that each have the right type."""

    def load_data(self, settings: Any, progress: Progress) -> RunData: ...
    def warnings(self, result: dict[str, Any]) -> list[str]:
        """What anyone who opens this result must be told."""

    # For the terminal.
    def summary(self, result: dict[str, Any], settings: Any) -> Iterable[str]: ...
    def tables(self, report: dict[str, Any], part: str) -> list[Table]: ...

    # For studies.
    def default_metric(self, run: Finished) -> str: ...
    def cases(self, run: Finished, metric: str, protocol: str | None) -> Cases: ...
    def comparable_by(self, settings: Any, metric: str | None) -> list[str]:
        """Refuses a metric that a run with these settings cannot be compared by. Returns the run's protocols."""


class FederatedTask(Task, Protocol):
    """One job serves all such tasks. With `flower_address`, `load_data` gives the sites' shared vocabulary."""

    site_settings: dict[str, Any]  # What a real site uses in place of the server's values.

    def strategy(self, settings: Any, data: Any, device: torch.device) -> Strategy: ...
    def site_data(self, settings: Any, vocabulary: Any) -> RunData: ...


def class_named(name: str) -> Any:
    """Imports `module:Class` from recbole_ext."""
    return pkgutil.resolve_name(f"recbole_ext.{name}")


def task_named(name: str) -> Any:
    return importlib.import_module(f"recbole_ext.{name}.task")


def task_of(model: str) -> Task:
    return task_named(registry.find(model).task)


def federated_task_of(model: str) -> FederatedTask:
    return task_named(registry.find(model).task)


if TYPE_CHECKING:  # mypy checks each module against its protocol.
    from recbole_ext.ctr import task as ctr
    from recbole_ext.next_item import task as next_item
    from recbole_ext.sensing import task as sensing

    _central: Task = next_item
    _federated: list[FederatedTask] = [ctr, sensing]
