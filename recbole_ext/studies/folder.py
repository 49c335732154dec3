"""A study's folder: its record, and where each of its runs lies."""

import hashlib
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from recbole_ext.errors import InputError
from recbole_ext.files import write_json
from recbole_ext.runs.folder import read_record, reading

FORMAT = 1
RECORD = "study.json"


def _folder_name(name: str) -> str:
    """A safe folder name for any name. Names that differ in more than letter case get different folders."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
    digest = hashlib.sha256(ascii(name.lower()).encode()).hexdigest()[:6]
    return plain if plain == name.lower() else f"{plain}-{digest}".lstrip("-")


@dataclass(frozen=True)
class StudyFolder:
    """What study.json holds."""

    path: Path
    title: str
    datasets: list[str]
    variants: list[str]
    seeds: list[int]
    metric: str | None = None
    protocol: str | None = None
    settings_version: int = 1

    @staticmethod
    def is_one(path: Path) -> bool:
        return (path / RECORD).is_file()

    @classmethod
    def open(cls, path: Path) -> "StudyFolder":
        with reading(path / RECORD):
            record = read_record(path / RECORD, FORMAT)
            del record["format"]
            return cls(path, **record)

    def save(self) -> None:
        own = ("runs", RECORD, f".{RECORD}")  # Another shard may be starting at the same moment.
        if self.is_one(self.path):
            self.open(self.path)  # Refuses a damaged or newer record.
        elif any(not found.name.startswith(own) for found in self.path.glob("*")):
            raise InputError(f"{self.path} is not empty, and is not a study. Give --output a new folder.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make the folder {self.path}: {error.strerror}.") from error
        write_json(self.path / RECORD, {"format": FORMAT} | {k: v for k, v in asdict(self).items() if k != "path"})

    def run_folder(self, dataset: str, variant: str, seed: int) -> Path:
        return self.path / "runs" / _folder_name(dataset) / _folder_name(variant) / f"seed-{int(seed)}"

    def unfinished(self) -> list[Path]:
        folders = (self.run_folder(d, v, seed) for d in self.datasets for v in self.variants for seed in self.seeds)
        return [folder for folder in folders if not (folder / "result.json").exists()]
