"""A study's folder: its record, and where each of its runs lies."""

import hashlib
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from recbole_ext.errors import BadOutput
from recbole_ext.files import make_folder, write_json
from recbole_ext.runs.folder import read_record, reading
from recbole_ext.runs.migrate import FORMAT

RECORD = "study.json"


def _folder_name(name: str) -> str:
    """A safe folder name for any name. Names that differ in more than letter case get different folders."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
    digest = hashlib.sha256(ascii(name.lower()).encode()).hexdigest()[:6]
    return plain if plain == name.lower() else f"{plain}-{digest}".lstrip("-")


class Sweep(TypedDict):
    """Where a variant lies in a sweep."""

    name: str
    values: dict[str, Any]


@dataclass(frozen=True)
class StudyFolder:
    """What study.json holds."""

    path: Path
    title: str
    datasets: list[str]
    variants: list[str]
    seeds: list[int]
    metric: str | None = None  # Several have commas between them.
    protocol: str | None = None
    defaults: list[dict[str, Any]] = field(default_factory=list)  # The fields of its `Pinned` layers.
    trials: int = 0  # Each variant's tuning budget.
    proposed: list[str] = field(default_factory=list)  # The variants that are not baselines.
    bases: dict[str, str] = field(default_factory=dict)  # From a variant to the one that it is `like`.
    sweeps: dict[str, Sweep] = field(default_factory=dict)  # By variant.
    once: list[str] = field(default_factory=list)  # Variants that no seed changes, and that run with the first.
    advice: bool = False

    @staticmethod
    def is_one(path: Path) -> bool:
        return (path / RECORD).is_file()

    @classmethod
    def open(cls, path: Path) -> "StudyFolder":
        with reading(path / RECORD):
            record = read_record(path / RECORD)
            del record["format"]
            return cls(path, **record)

    def check_place(self) -> None:
        own = ("runs", "tuning", RECORD, f".{RECORD}")  # Another shard may be starting at the same moment.
        if self.is_one(self.path):
            self.open(self.path)  # Refuses a damaged or newer record.
        elif any(not found.name.startswith(own) for found in self.path.glob("*")):
            raise BadOutput(
                f"{self.path} is not empty, and is not a study. Give --output a new folder.", path=self.path
            )

    def save(self) -> None:
        if self.is_one(self.path) and self.open(self.path) == self:  # A finished study may be read-only.
            return
        make_folder(self.path)
        write_json(self.path / RECORD, {"format": FORMAT} | {k: v for k, v in asdict(self).items() if k != "path"})

    def run_folder(self, dataset: str, variant: str, seed: int) -> Path:
        return self.path / "runs" / _folder_name(dataset) / _folder_name(variant) / f"seed-{int(seed)}"

    def search_folder(self, dataset: str, variant: str) -> Path:
        return self.path / "tuning" / _folder_name(dataset) / _folder_name(variant)

    def seeds_of(self, variant: str) -> list[int]:
        return self.seeds[:1] if variant in self.once else self.seeds

    def has_begun(self, dataset: str) -> bool:
        """Whether any run or search on this data set is in the folder."""
        return any(any((self.path / kind / _folder_name(dataset)).glob("[!.]*")) for kind in ("runs", "tuning"))

    def unfinished(self) -> list[Path]:
        folders = (self.run_folder(d, v, s) for d in self.datasets for v in self.variants for s in self.seeds_of(v))
        return [folder for folder in folders if not (folder / "result.json").exists()]
