"""What the rest of recx asks of a task, and the way from a model's name to its task and its settings.

A task's module imports PyTorch only inside the methods that need it, which keeps quick commands quick.
"""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol, Self

from recbole_ext import registry
from recbole_ext.config import properties
from recbole_ext.config.kinds import Mark, accepts, fields_of, like
from recbole_ext.config.schema import Schema, UsualModelSettings
from recbole_ext.config.settings import Layer, amended, layered, named_in, open_choices, required, restored, with_values
from recbole_ext.errors import Unsupported
from recbole_ext.progress import SILENT, Progress
from recbole_ext.user_models import importing

if TYPE_CHECKING:
    import numpy as np
    import torch

    from recbole_ext.display import Table
    from recbole_ext.runs.checkpoint import State
    from recbole_ext.runs.finished import Cases, Finished
    from recbole_ext.runs.folder import Run
    from recbole_ext.runs.schedule import Schedule

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class RunData(Protocol):
    """A task's data after its split. A run stores it, and so needs no other file."""

    def stored(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]: ...

    @classmethod
    def from_stored(cls, arrays: dict[str, np.ndarray], texts: dict[str, Any]) -> Self: ...

    def fingerprint(self) -> str: ...

    def counts(self) -> dict[str, int]: ...

    def notes(self) -> list[str]: ...


class Job(Protocol):
    """A model that is built and ready to train. Building it writes nothing, so a refusal leaves no files."""

    schedule: Schedule

    def fit(self) -> State:
        """Trains from wherever the run stands, and ends with the best weights in the model."""

    def validation(self, state: State) -> dict[str, float]:
        """After `fit`: what the result would have as `valid`."""

    def scores(self, state: State) -> dict[str, Any]:
        """Writes the run's test cases, and returns the task's own part of result.json."""

    def close(self) -> None:
        """Ends any processes that it has started."""


class Task(ABC):
    """Everything that differs between next-item recommendation, click prediction and sensing."""

    name: str
    step_key: str  # The setting that counts steps: epochs or rounds.
    unit: str  # What paired tests are made over: users or clients.
    property_files: tuple[str, ...]  # The defaults that its built-in models share.
    class_keys: tuple[str, ...] = ("model",)  # The settings that may name a user's own class.
    equal_in_studies: tuple[str, ...] = ()  # Two models are compared fairly only if these settings are the same.
    overview_note = ""  # What the columns of `overview` mean.
    Settings: type
    Data: type[RunData]

    # Its files in a run's folder, beside those that all runs have.
    cases_file: str  # The test cases, for comparisons.
    input_files: tuple[str, ...] = ()  # These cannot be made again.
    derived_files: tuple[str, ...] = ()  # A resumed run makes these again.
    stages: Mapping[str, tuple[str, str]] = _NOTHING  # Settings that add a training, with its weights and checkpoint.
    stored_apart: Mapping[str, str] = _NOTHING  # Parts of the data that opening a run does not read, with their files.
    unscored: tuple[str, ...] = ()  # Parts of the data that no score depends on.

    @abstractmethod
    def check(self, settings: Any) -> Iterable[str]:
        """The conflicts between settings that each have the right type."""

    def refusal(self, key: str, value: Any) -> str | None:
        """Why it would be unsafe to ignore this setting, which only other tasks have."""
        return None

    def shared_defaults(self) -> dict[str, Any]:
        return {key: value for name in self.property_files for key, value in properties.read(name).items()}

    def model_defaults(self, entry: registry.Entry, given: Layer | None = None) -> dict[str, Any]:
        """Beside overall.yaml. They may depend on what the user has `given`."""
        if entry.origin == "user":
            return self.class_defaults(entry.load().__mro__[::-1])
        return self.shared_defaults() | properties.read(f"model/{entry.name}")

    def preset(self, name: str, entry: registry.Entry | None) -> dict[str, Any]:
        return properties.read(f"preset/{name.lower()}.{self.name}") if name.isalpha() else {}

    def defaults_for_data(self, given: Layer, entry: registry.Entry | None) -> dict[str, Any]:
        """They lie above the model's. `given` has the settings that are no defaults, by their keys in lower case."""
        return {}

    def choices(self, data: Any) -> dict[str, Any]:
        """What loading the data has chosen for settings that were `auto`, by their dotted keys."""
        return {}

    def settled(self, settings: Any, data: Any) -> Any:
        """With those choices. A run stores these settings, so nothing that opens it meets an `auto`."""
        chosen, schema = self.choices(data), schema_of(settings["model"])
        return with_values(settings, {key: chosen[key] for key in open_choices(settings, schema)})

    def schema(self, entries: Sequence[registry.Entry] = (), given: Layer = _NOTHING, quick: bool = False) -> Schema:
        """Of one model, of several together, or without any, of what all the task's models share.

        With `quick`, a built-in model is not imported, and the settings that it declares itself have no types.
        """
        entry = entries[0] if len(entries) == 1 else None
        own = {key: value for one in entries for key, value in self.model_defaults(one, given).items()}
        kinds, usual, overall = fields_of(self.Settings), fields_of(UsualModelSettings), properties.read("overall")
        defaults = {key: overall[key] for key in overall if key in kinds} | (own if entries else self.shared_defaults())
        imported = [one for one in entries if one.origin == "user" or (one.origin == "recx" and not quick)]
        classes = [owner for one in imported for owner in one.load().__mro__[::-1]]
        built_in = [owner for owner in classes if owner.__module__.startswith("recbole_ext.")]
        kinds = kinds | _declared(built_in)
        kinds = {key: kinds.get(key, Any) for key in ["model", "dataset", *defaults]}
        if entry and entry.origin != "recx":  # Its own settings may have any name, and their defaults give their types.
            inherited = overall | self.class_defaults(built_in)
            for key, default in defaults.items():
                if key not in inherited and not (key in usual and accepts(usual[key], default)):
                    kinds[key] = like(default)
            kinds |= _declared(owner for owner in classes if owner not in built_in)
        checks = [owner.check_settings for owner in classes if entry and "check_settings" in vars(owner)]
        preset, any_key = partial(self.preset, entry=entry), bool(entry and entry.origin == "user" and not built_in)
        for_data = partial(self.defaults_for_data, entry=entry)
        schema = Schema(
            entry.name if entry else None, defaults, kinds, (self.check, *checks), preset, self.refusal, for_data
        )
        for key in schema.marked(Mark.GRADIENT) if entry and entry.counting else ():
            del kinds[key], defaults[key]
        return replace(schema, in_full=partial(self.schema, entries, given) if quick else None, takes_any_key=any_key)

    def class_defaults(self, classes: Iterable[type]) -> dict[str, Any]:
        """What a user's class gets from these classes among its bases. Later ones win."""
        found = self.shared_defaults()
        for base in classes:
            built_in = base.__module__.startswith("recbole_ext.")
            found |= properties.read(f"model/{base.__name__}") if built_in else vars(base).get("defaults", {})
        return found

    def shortlist(self, folder: Path, given: Layer) -> str | None:
        """The shipped study that compares this task's models, if a data set is for this task and not for next items."""
        return None

    @abstractmethod
    def load_data(self, settings: Any, progress: Progress) -> RunData: ...

    @abstractmethod
    def job(self, run: Run, settings: Any, data: Any, device: torch.device, progress: Progress) -> Job: ...

    @abstractmethod
    def open(self, run: Run, device: str, progress: Progress) -> Any:
        """What `load` returns."""

    def open_with_items(self, run: Run, device: str, progress: Progress, items: Path, encoding: str | None) -> Any:
        raise Unsupported(f"New items need a run with item text, and {run.folder} has none.")

    def require_resumable(self, run: Run) -> None:  # noqa: B027
        """Refuses a run that cannot be trained further."""

    def require_cases(self, run: Run, settings: Any) -> None:  # noqa: B027
        """Refuses a run whose cases are not in its folder."""

    def warnings(self, result: dict[str, Any]) -> list[str]:
        """What anyone who reads this result must be told."""
        return result["warnings"]

    @abstractmethod
    def summary(self, result: dict[str, Any], settings: Any) -> Iterable[str]:
        """The lines that `recx train` prints above its tables."""

    @abstractmethod
    def tables(self, report: dict[str, Any], part: str) -> list[Table]: ...

    def overview(self, run: Finished) -> dict[str, float | None]:
        """What a study's table shows of a run, by column. Without any, the study has no such table."""
        return {}

    def built_in_baseline(self, run: Finished) -> Finished | None:
        """A baseline that needs no run of its own, on this run's cases."""
        return None

    def has_cases(self, result: dict[str, Any]) -> bool:
        return bool(result.get("test")) and "protocol" in result

    @abstractmethod
    def default_metric(self, run: Finished) -> str: ...

    @abstractmethod
    def cases(self, run: Finished, metric: str, protocol: str | None) -> Cases: ...

    @abstractmethod
    def comparable_by(self, settings: Any, metric: str | None) -> list[str]:
        """Refuses a metric that a run with these settings cannot be compared by. Returns the run's protocols."""


def _declared(classes: Iterable[type]) -> dict[str, Any]:
    return {key: kind for owner in classes for key, kind in fields_of(vars(owner).get("Settings")).items()}


def all_tasks() -> list[Task]:
    return [pkgutil.resolve_name(target)() for target in registry.TASKS]


def task_of(model: str) -> Task:
    return pkgutil.resolve_name(registry.find(model).task)()


def schema_of(model: str, given: Layer = _NOTHING, *, quick: bool = False) -> Schema:
    return task_of(model).schema([registry.find(model)], given, quick)


def resolve(layers: Sequence[Layer], progress: Progress = SILENT) -> Any:
    """Validated settings from the defaults and the user's layers, which name the model and the data set."""
    named = named_in(layers)
    return layered(layers, schema_of(required(named, "model"), named, quick=True), progress)


def users_classes(settings: Layer) -> dict[str, str]:
    """By the settings that name them."""
    named = {key: str(settings.get(key)) for key in task_of(str(settings.get("model"))).class_keys}
    return {key: name for key, name in named.items() if importing.is_users(name)}


def trust(settings: Layer) -> None:
    """The user has given these settings, and so allows the classes that they name."""
    importing.trust(*users_classes(settings).values())


def restore(stored: Layer) -> Any:
    importing.require_trust(model := str(stored.get("model")))
    for key, name in users_classes(stored).items():
        importing.require_trust(name, key)
    return restored(stored, schema_of(model))


def amend(settings: Layer, layers: Sequence[Layer], changeable: Mark, progress: Progress) -> Any:
    """A run's settings, with changes to keys that have the mark `changeable`."""
    spelled = [{"model": registry.find(str(model)).name}] if (model := named_in(layers).get("model")) else []
    return amended(settings, [*layers, *spelled], schema_of(settings["model"]), changeable, progress)
