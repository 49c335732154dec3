"""What all federated tasks share. One job serves them all."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from recbole_ext.errors import BadArgument, Unsupported
from recbole_ext.progress import Progress
from recbole_ext.runs.finished import Cases, Finished
from recbole_ext.runs.folder import Run
from recbole_ext.tasks import Job, RunData, Task, task_of

if TYPE_CHECKING:
    import torch

    from recbole_ext.federated.strategy import Strategy

SITES = "sites.json"


class FederatedTask(Task):
    """With `flower_address`, `load_data` gives the vocabulary that the sites share."""

    step_key = "rounds"
    equal_in_studies: tuple[str, ...] = ("valid_metric", "rounds", "local_epochs", "client_fraction")
    input_files: tuple[str, ...] = (SITES,)
    site_settings: Mapping[str, Any] = MappingProxyType({})  # What a real site uses in place of the server's values.

    @abstractmethod
    def strategy(self, settings: Any, data: Any, device: torch.device) -> Strategy: ...

    @abstractmethod
    def reads(self, folder: Path) -> bool:
        """Whether a data set's folder holds this task's kind of data."""

    @abstractmethod
    def site_data(self, settings: Any, shared: Any) -> RunData: ...

    @abstractmethod
    def cases_by(self, run: Finished, metric: str) -> Cases: ...

    def baseline(self, settings: Any, data: Any, device: torch.device) -> dict[str, Any]:
        """The part of a simulated run's result that comes from another, simple model."""
        return {}

    def job(self, run: Run, settings: Any, data: Any, device: torch.device, progress: Progress) -> Job:
        from recbole_ext.federated.job import FederatedJob

        return FederatedJob(run, settings, data, device, progress)

    def require_cases(self, run: Run, settings: Any) -> None:
        if settings["flower_address"]:
            raise Unsupported(f"The clients of {run.folder} are at its sites. Use the run folder at each site.")

    def has_cases(self, result: dict[str, Any]) -> bool:
        """In a Flower deployment, the cases stay at the sites."""
        return super().has_cases(result) and "sites" not in result

    def cases(self, run: Finished, metric: str, protocol: str | None) -> Cases:
        if protocol:
            raise BadArgument(f"{run.run.folder} has only one protocol. Leave out --protocol.", flag="--protocol")
        return self.cases_by(run, metric)

    def overview(self, run: Finished) -> dict[str, float | None]:
        return {"Sent, MB": sum(entry["bytes_up"] for entry in run.result["history"]) / 1e6}

    def summary(self, result: dict[str, Any], settings: Any) -> Iterator[str]:
        yield f"Round {result['best_step']} of {len(result['history'])} is kept."
        yield from result["warnings"] if "lost_sites" in result else ()
        if privacy := result.get("privacy"):
            budget = "" if privacy["epsilon"] is None else f"epsilon {privacy['epsilon']} at delta {privacy['delta']}, "
            yield f"Privacy guarantee: {budget}{privacy['guarantee']}"
            if "not_covered" in privacy:
                yield f"It does not cover: {'; '.join(privacy['not_covered'])}."


def federated_task_of(model: str) -> FederatedTask:
    task = task_of(model)
    assert isinstance(task, FederatedTask)
    return task
