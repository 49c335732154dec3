"""A node's files. Flower starts a new process for each message, so all that a site remembers is here."""

import secrets
from pathlib import Path
from typing import Any

from recbole_ext.files import write_json
from recbole_ext.runs.folder import Run, read_record, reading

SITE_VARIABLE = "RECX_SITE"  # Tells a ClientApp its folder.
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
