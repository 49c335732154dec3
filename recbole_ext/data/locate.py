"""From a data set's name to its folder."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from recbole_ext.config.general import RunSettings
from recbole_ext.config.recbole_keys import recbole_folder
from recbole_ext.config.schema import task_schema
from recbole_ext.config.settings import Layer, data_folder, resolve
from recbole_ext.data import catalogue
from recbole_ext.data.folder import check_format, check_name
from recbole_ext.errors import InputError, suggestion
from recbole_ext.progress import Progress
from recbole_ext.tasks import task_named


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
    return built_in() | _on_disk(catalogue.download_home()) | _on_disk(root)


def locate(settings: RunSettings, progress: Progress) -> Path:
    name, root = settings["dataset"], data_folder(settings["data_path"])
    check_name(name)
    if folder := available(root).get(name):
        check_format(folder)
        return folder
    entries = catalogue.entries()
    if name in entries:
        return catalogue.fetch(entries[name], root, settings["offline"], progress)
    if (root / name).is_dir():
        raise InputError(
            f"{root / name} has no {name}.inter and no {name}.npz. `recx convert` makes one from a raw file."
        )
    hint = suggestion(name, [*available(root), *entries])
    raise InputError(f"There is no data set {name} in {root}.{hint} See `recx data list` and --data-path.")


def holds_events(layers: Sequence[Layer], progress: Progress) -> bool:
    """Whether the data set that the user names is an interaction log, and not a set of windows or images."""
    return has_events(locate(resolve(layers, schema=task_schema(task_named("next_item"))), progress))
