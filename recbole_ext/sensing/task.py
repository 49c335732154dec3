"""The sensing task, as `tasks.FederatedTask` describes it."""

from collections.abc import Iterator
from typing import Any

from recbole_ext import registry
from recbole_ext.config import properties
from recbole_ext.errors import quoted, some
from recbole_ext.federated.guarantee import privacy_summary, privacy_warnings
from recbole_ext.progress import Progress
from recbole_ext.sensing.cases import cases, comparable_by, default_metric  # noqa: F401
from recbole_ext.sensing.loading import load_samples, shared_vocabulary, site_data  # noqa: F401
from recbole_ext.sensing.samples import Samples
from recbole_ext.sensing.settings import SensingSettings, check  # noqa: F401
from recbole_ext.sensing.tables import tables  # noqa: F401
from recbole_ext.tasks import RunData, task_named

name, step_key, unit, federated = "sensing", "rounds", "clients", True
property_files: tuple[str, ...] = ("federated", "sensing")
site_settings: dict[str, Any] = {"n_clients": 1, "min_client_samples": 1, "pretrain_epochs": 0}
job_class, run_class = "federated.job:FederatedJob", "sensing.classifier:Classifier"
Settings: type = SensingSettings
Data: type[RunData] = Samples
_OF_DIRICHLET = ("n_clients", "dirichlet_alpha", "min_client_samples")


def load_data(settings: SensingSettings, progress: Progress) -> Samples:
    if settings["flower_address"]:
        return shared_vocabulary(settings)
    data, defaults = load_samples(settings, progress), properties.task_defaults(task_named(name))
    unread = [key for key, value in settings.items() if key in _OF_DIRICHLET and value != defaults[key]]
    if unread and not data.partition.startswith("Dirichlet"):
        progress.warn(
            f"The clients are the data's own ({data.partition}), so {', '.join(unread)} has no effect. "
            "To partition the samples at random, use --set partition=dirichlet."
        )
    return data


def strategy(settings: SensingSettings, data: Samples, device: Any) -> Any:
    return registry.find(settings["model"]).load()(settings, data, device)


def warnings(result: dict[str, Any]) -> list[str]:
    found = privacy_warnings(result)
    if added := result.get("added_clients"):
        found.append(f"The run's scores leave out the clients from `recx personalize`: {some(map(quoted, added))}.")
    return found


def summary(result: dict[str, Any], settings: SensingSettings) -> Iterator[str]:
    yield f"Round {result['best_step']} of {len(result['history'])} is kept."
    yield from privacy_summary(result)
