"""A node's files. All that a site must remember is here, so its node may stop at any time."""

import secrets
from pathlib import Path
from typing import Any

from recbole_ext import registry
from recbole_ext.config.settings import Layer, layered
from recbole_ext.data.catalogue import named_folder
from recbole_ext.errors import BadArgument
from recbole_ext.federated.task import FederatedTask
from recbole_ext.files import write_json
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run, read_record, reading
from recbole_ext.tasks import all_tasks, task_of

FORMAT = 1
_RECORD = "site.json"


class SiteFolder:
    """A site's name, identity and own settings, which are in site.json."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path / _RECORD):
            record = read_record(path / _RECORD)
            self.name, self.identity, self.settings = record["name"], record["identity"], record["settings"]
            self.shard: dict[str, Any] | None = record["shard"]  # For a simulated site: a share of a run's clients.

    @classmethod
    def _write(cls, path: Path, name: str, settings: dict[str, Any], shard: dict[str, Any] | None) -> "SiteFolder":
        path.mkdir(parents=True, exist_ok=True)
        identity = cls(path).identity if (path / _RECORD).exists() else secrets.token_hex(8)
        record = {"format": FORMAT, "name": name, "identity": identity, "settings": settings, "shard": shard}
        write_json(path / _RECORD, record)
        return cls(path)

    @classmethod
    def for_own_data(cls, path: Path, name: str, settings: dict[str, Any]) -> "SiteFolder":
        return cls._write(path, name, settings, None)

    @classmethod
    def for_shard(cls, path: Path, run: Run, index: int, count: int) -> "SiteFolder":
        return cls._write(path, str(index + 1), {}, {"run": str(run.folder.absolute()), "index": index, "count": count})


def shard_clients(n_clients: int, index: int, count: int) -> range:
    return range(n_clients * index // count, n_clients * (index + 1) // count)


class States:
    """The private state of a site's clients, after each round that may still be asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, round_: int) -> Path:
        return self._folder / f"private-{round_}.safetensors"

    def _rounds(self) -> list[int]:
        return [int(path.stem.removeprefix("private-")) for path in self._folder.glob("private-*.safetensors")]

    def as_of(self, round_: int) -> Path | None:
        """The state file of this round, or the latest earlier one if the site missed the round."""
        earlier = [found for found in self._rounds() if found <= round_]
        return self.path(max(earlier)) if earlier else None

    def keep_only(self, *rounds: int) -> None:
        for path in {self.path(found) for found in self._rounds()} - {self.as_of(round_) for round_ in rounds}:
            path.unlink()


def site_settings(layers: list[Layer], progress: Progress) -> dict[str, Any]:
    """The settings that a site gives itself, checked. The server chooses the model, so any model's are accepted."""
    given = {str(key).lower() for layer in layers for key in layer} | {"data_path"}
    if of_server := sorted(given & {"noise_multiplier", "privacy_delta"}):
        raise BadArgument(f"The server adds the Gaussian noise, so give {of_server[0]} to `recx train`, not to a node.")
    folder = named_folder(layers, progress)
    task = next(task for task in all_tasks() if isinstance(task, FederatedTask) and task.reads(folder))
    models = [entry for entry in registry.ALL_MODELS if isinstance(task_of(entry.name), type(task))]
    settings = layered(layers, task.schema(models), progress)
    return {key: value for key, value in settings.items() if key.lower() in given}
