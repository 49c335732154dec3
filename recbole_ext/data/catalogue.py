"""Public data sets that recx can fetch from their publishers. The entries are in `properties/dataset/`."""

import os
import shlex
import shutil
import urllib.parse
from dataclasses import dataclass, field, replace
from pathlib import Path

import filelock

from recbole_ext.config import yaml_io
from recbole_ext.config.properties import dataset_properties
from recbole_ext.config.settings import CATALOGUE_KEY
from recbole_ext.converters.request import Request
from recbole_ext.data.folder import own_files
from recbole_ext.errors import InputError, RecxError
from recbole_ext.files import cache_folder, is_writable, writable_cache
from recbole_ext.progress import Progress


@dataclass(frozen=True)
class Entry:
    """A public data set: who made it, where its files are, and what they should hold."""

    name: str
    summary: str
    credit: str
    terms: str
    format: str
    urls: list[str]
    md5: dict[str, str] = field(default_factory=dict)  # By file name, where the publisher gives one.
    counts: dict[str, int] = field(default_factory=dict)  # Where they are published.

    @property
    def file_names(self) -> list[str]:
        return [urllib.parse.unquote(url.rpartition("/")[2]) for url in self.urls]

    def by_hand(self, root: Path) -> str:
        command = ["recx", "convert", self.format, *self.file_names, "--name", self.name, "--output", str(root)]
        return "\n  ".join(["Fetch", *self.urls]) + f"\nand run\n  {shlex.join(command)}"


def entries() -> dict[str, Entry]:
    files = {name: yaml_io.read_mapping(path) for name, path in dataset_properties().items()}
    return {name: Entry(name, **file[CATALOGUE_KEY]) for name, file in files.items() if CATALOGUE_KEY in file}


def download_home() -> Path:
    """Where downloads are converted to when the data path is read-only."""
    return cache_folder() / "datasets"


def fetch(entry: Entry, root: Path, offline: bool, progress: Progress) -> Path:
    """Download, convert and check a data set. Returns its folder."""
    if offline or os.environ.get("RECX_OFFLINE", "").lower() not in ("", "0", "false", "no"):
        raise InputError(f"{entry.name} is not in {root}, and downloads are off. {entry.by_hand(root)}")
    from recbole_ext.converters.convert import convert  # Imports DuckDB, which training does not need.
    from recbole_ext.data.download import download

    home = root if is_writable(root) else writable_cache() / "datasets"
    raw = writable_cache() / "downloads" / entry.name
    raw.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(raw.with_name(f"{entry.name}.lock")):
        if own_files(home / entry.name):  # Another process was first.
            return home / entry.name
        progress.note(f"Fetching {entry.name}, by {entry.credit}. Terms: {entry.terms}")
        raw.mkdir(exist_ok=True)
        paths = tuple(raw / name for name in entry.file_names)
        for url, path in zip(entry.urls, paths, strict=True):
            if mirror := os.environ.get("RECX_MIRROR"):
                url = f"{mirror.rstrip('/')}/{url.rpartition('/')[2]}"
            try:
                if not path.exists():  # Files that arrived whole before an interruption are kept.
                    download(url, path, entry.md5.get(path.name), progress)
            except OSError as error:
                raise RecxError(
                    f"Could not download {url}: {error}. Try again, or by hand: {entry.by_hand(home)}"
                ) from error
        request = Request(format=entry.format, sources=paths, name=entry.name, output=home)
        try:
            convert(replace(request, expected_counts=entry.counts), progress)
        except InputError as error:
            shutil.rmtree(raw)  # Or every later try would meet the same bad files.
            raise RecxError(f"{error}\nThe download was discarded. To use it anyway: {entry.by_hand(home)}") from error
        shutil.rmtree(raw)
    return home / entry.name
