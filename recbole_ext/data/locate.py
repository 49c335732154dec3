"""From a data set's name to its folder."""

from pathlib import Path

from recbole_ext.config.recbole_keys import recbole_folder
from recbole_ext.config.settings import Settings
from recbole_ext.errors import InputError, quoted, suggestion


def check_name(name: str) -> None:
    if not name or name.startswith(".") or any(mark in name for mark in "/\\\0"):
        raise InputError(f"A data set is named by its folder's name alone, not {quoted(name)}. See --data-path.")


def built_in() -> dict[str, Path]:
    return {"ml-100k": recbole_folder() / "dataset_example" / "ml-100k"}


def on_disk(root: Path) -> list[str]:
    return sorted({path.parent.name for path in root.glob("[!.]*/*.inter*")})


def locate(settings: Settings) -> Path:
    name, root = settings["dataset"], Path(settings["data_path"])
    check_name(name)
    if (root / name).is_dir():
        return root / name
    if name in built_in():
        return built_in()[name]
    hint = suggestion(name, [*on_disk(root), *built_in()])
    raise InputError(f"There is no data set {name} in {root}.{hint} Set the folder with --data-path or RECX_DATA_PATH.")
