"""From a data set's name to its folder: on disk, built in, or fetched from its publisher.

The entries of the public data sets are in `properties/dataset/`.
"""

import os
import shlex
import shutil
import tempfile
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import filelock

from recbole_ext import distributed
from recbole_ext.config import yaml_io
from recbole_ext.config.properties import files_in, recbole_folder
from recbole_ext.config.schema import RunSettings
from recbole_ext.config.settings import Layer, data_folder, named_in, required
from recbole_ext.convert.request import Request
from recbole_ext.errors import BadArgument, DiskFull, DownloadFailed, InputError, NotFound, some, suggestion
from recbole_ext.files import cache_folder, is_writable, writable_cache
from recbole_ext.io.dataset_files import check_name, conversion_record, own_files
from recbole_ext.io.filters import parse_condition
from recbole_ext.io.names import flag
from recbole_ext.progress import Progress

_CERTIFICATE_ADVICE = (
    "Either the publisher has let it lapse, or a proxy's certificate is not in this system's store. "
    "Set RECX_MIRROR to the address of a folder that holds the same files"
)

CATALOGUE_KEY = "catalogue"  # In a data set's property file: where it comes from. Not a setting.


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
    # The options of `recx convert`.
    columns: dict[str, str] = field(default_factory=dict)  # From role to column.
    session: str | None = None
    title: str | None = None
    where: list[str] = field(default_factory=list)
    side_files: dict[str, str] = field(default_factory=dict)  # For a table: from `item_file` or `user_file` to a name.

    @property
    def file_names(self) -> list[str]:
        return [urllib.parse.unquote(url.rpartition("/")[2]) for url in self.urls]

    def _sources_and_sides(self, files: Sequence[str | Path]) -> tuple[list[Path], dict[str, Path]]:
        sides = {
            side: Path(file) for side, name in self.side_files.items() for file in files if Path(file).name == name
        }
        return [Path(file) for file in files if Path(file) not in sides.values()], sides

    def request(self, paths: tuple[Path, ...], root: Path) -> Request:
        sources, sides = self._sources_and_sides(paths)
        return Request(
            format=self.format,
            sources=tuple(sources),
            item_file=sides.get("item_file"),
            user_file=sides.get("user_file"),
            name=self.name,
            output=root,
            columns=self.columns,
            session=self.session,
            title=self.title,
            where=tuple(map(parse_condition, self.where)),
            expected_counts=self.counts,
        )

    def command(self, files: Sequence[str | Path], root: Path) -> str:
        """The command that converts the files as `request` does, without checking the counts."""
        sources, sides = self._sources_and_sides(files)
        options = [*self.columns.items(), *sides.items(), ("session", self.session), ("title", self.title)]
        options += [("where", condition) for condition in self.where]
        flags = [word for name, value in options if value is not None for word in (flag(name), value)]
        words = ["recx", "convert", self.format, *sources, *flags, "--name", self.name, "--output", root]
        return shlex.join(map(str, words))

    def by_hand(self, root: Path) -> str:
        return "\n  ".join(["Fetch", *self.urls]) + f"\nand run\n  {self.command(self.file_names, root)}"


def entries() -> dict[str, Entry]:
    files = {name: yaml_io.read_mapping(path) for name, path in files_in("dataset").items()}
    return {name: Entry(name, **file[CATALOGUE_KEY]) for name, file in files.items() if CATALOGUE_KEY in file}


def download_home() -> Path:
    """Where downloads are converted to when the data path is read-only."""
    return cache_folder() / "datasets"


def _download(entry: Entry, paths: Sequence[Path], home: Path, progress: Progress) -> None:
    from recbole_ext.data.download import CertificateError, ProxyError, download

    for url, path in zip(entry.urls, paths, strict=True):
        if mirror := os.environ.get("RECX_MIRROR"):
            url = f"{mirror.rstrip('/')}/{url.rpartition('/')[2]}"
        try:
            if not path.exists():  # Files that arrived whole before an interruption are kept.
                download(url, path, entry.md5.get(path.name), progress)
        except OSError as error:
            advice = _CERTIFICATE_ADVICE if isinstance(error, CertificateError) else "Try again"
            advice = "Correct or unset it" if isinstance(error, ProxyError) else advice
            raise DownloadFailed(
                f"Could not download {url}: {error}. {advice}, or by hand: {entry.by_hand(home)}"
            ) from error


def _after_failure(entry: Entry, paths: Sequence[Path], home: Path, error: InputError) -> str:
    """Delete the files that may be damaged, or every later try would meet them again. Returns the advice."""
    from recbole_ext.data.download import md5_of

    if isinstance(error, DiskFull) or getattr(error.__cause__, "errno", None):  # The content is not at fault.
        return f"The download is kept in {paths[0].parent}, so the next try will not fetch it again."
    unverified = [path for path in paths if path.name not in entry.md5 or md5_of(path) != entry.md5[path.name]]
    for path in unverified:
        path.unlink()
    if unverified:
        return f"Discarded {some(path.name for path in unverified)}. To use the data anyway: {entry.by_hand(home)}"
    return (
        f"The download has the published checksum, so it is kept. To use it anyway, run\n  {entry.command(paths, home)}"
    )


def fetch(entry: Entry, root: Path, offline: bool, progress: Progress) -> Path:
    """Download, convert and check a data set. Returns its folder."""
    if offline or os.environ.get("RECX_OFFLINE", "").lower() not in ("", "0", "false", "no"):
        raise NotFound(f"{entry.name} is not in {root}, and downloads are off. {entry.by_hand(root)}", name=entry.name)
    from recbole_ext.convert.run import convert  # Imports DuckDB, which training does not need.

    home = root if is_writable(root) else writable_cache() / "datasets"
    raw = writable_cache() / "downloads" / entry.name
    raw.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(raw.with_name(f"{entry.name}.lock")):
        if own_files(home / entry.name):  # Another process was first.
            return home / entry.name
        progress.note(f"Fetching {entry.name}, by {entry.credit}. Terms: {entry.terms}")
        raw.mkdir(exist_ok=True)
        paths = tuple(raw / name for name in entry.file_names)
        _download(entry, paths, home, progress)
        try:
            convert(entry.request(paths, home), progress)
        except InputError as error:
            raise DownloadFailed(f"{error}\n{_after_failure(entry, paths, home, error)}") from error
        shutil.rmtree(raw)
    return home / entry.name


def built_in() -> dict[str, Path]:
    sklearn = find_spec("sklearn")  # Importing it takes a second.
    assert sklearn and sklearn.origin
    digits = Path(sklearn.origin).parent / "datasets" / "data"
    return {"ml-100k": recbole_folder() / "dataset_example" / "ml-100k", "digits": digits}


def samples_file(folder: Path) -> Path:
    return folder / f"{folder.name}.npz"


def has_samples(folder: Path) -> bool:
    """Does the data set hold windows or images?"""
    return samples_file(folder).exists() or folder == built_in()["digits"]


def has_events(folder: Path) -> bool:
    return any(folder.glob("*.inter*"))


def _on_disk(root: Path) -> dict[str, Path]:
    folders = (path for path in sorted(root.glob("[!.]*")) if os.access(path, os.X_OK) and path.is_dir())
    return {folder.name: folder for folder in folders if has_events(folder) or has_samples(folder)}


def available(root: Path) -> dict[str, Path]:
    """The data sets that need no download. Those in `root` win."""
    return built_in() | _on_disk(download_home()) | _on_disk(root)


def locate(settings: RunSettings, progress: Progress) -> Path:
    name, root = settings["dataset"], data_folder(settings["data_path"])
    check_name(name)
    if folder := available(root).get(name):
        conversion_record(folder)
        return folder
    public = entries()
    if name in public:
        return fetch(public[name], root, settings["offline"], progress)
    if (root / name).is_dir():
        raise NotFound(
            f"{root / name} has no {name}.inter and no {name}.npz. `recx convert` makes one from a raw file."
        )
    hint = suggestion(name, [*available(root), *public])
    raise NotFound(f"There is no data set {name} in {root}.{hint} See `recx data list` and --data-path.", name=name)


def named_folder(layers: Sequence[Layer], progress: Progress) -> Path:
    """The folder of the data set that the user names, for a command that has no model to say which task it is for."""
    named: Any = {"data_path": None, "offline": False} | named_in(layers)
    return locate(named | {"dataset": required(named, "dataset")}, progress)


@contextmanager
def data_settings(
    dataset: Any, items: Any, columns: Mapping[str, str] | None, plan: Callable[[], Any], progress: Progress
) -> Iterator[Layer]:
    """The settings that name the data. A run stores its data, so a DataFrame's files need not last.

    `plan` gives that of an earlier run, or None.
    """
    if not hasattr(dataset, "ndim") and not hasattr(dataset, "columns"):
        if items is not None or columns:
            raise BadArgument("items and columns go with a DataFrame of events, not with the name of a data set.")
        yield {"dataset": dataset}
        return
    from recbole_ext.convert.run import DATASET, convert_frame  # Imports DuckDB.

    with tempfile.TemporaryDirectory() as own:
        distributed.on_rank_zero(lambda: convert_frame(dataset, items, columns or {}, plan(), Path(own), progress))
        yield {"dataset": DATASET, "data_path": own}
