"""From a folder of atomic files to a `Dataset`."""

from pathlib import Path

import numpy as np

from recbole_ext.config.settings import Settings
from recbole_ext.data.atomic import AtomicFile, find_file
from recbole_ext.data.columns import renumber
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.events import read_events
from recbole_ext.data.filters import apply_filters
from recbole_ext.data.locate import locate
from recbole_ext.data.splits import leave_one_out
from recbole_ext.errors import InputError
from recbole_ext.progress import SILENT, Progress


def open_files(folder: Path, settings: Settings, suffixes: tuple[str, ...]) -> dict[str, AtomicFile]:
    """Those of the data set's files that exist, by suffix."""
    paths = {suffix: find_file(folder, f"{folder.name}.{suffix}") for suffix in suffixes}
    return {suffix: AtomicFile(path, settings) for suffix, path in paths.items() if path}


def _titles(file: AtomicFile | None, tokens: list[str], settings: Settings) -> list[str]:
    column = settings["TITLE_FIELD"].lower()
    if file is None or column not in file.types:
        return [""] * len(tokens)
    table = file.table(file.require(settings["ITEM_ID_FIELD"], "ITEM_ID_FIELD"), [column])
    return [table.get(token, ("",))[0] for token in tokens]


def load_dataset(settings: Settings, progress: Progress = SILENT) -> Dataset:
    folder = locate(settings)
    files = open_files(folder, settings, ("inter", "user", "item"))
    if "inter" not in files:
        raise InputError(f"{folder} has no {folder.name}.inter or {folder.name}.inter.gz.")
    events = apply_filters(read_events([files["inter"]], settings, progress), files, settings, progress)
    events = events.select(np.lexsort((events.order, events.users)))  # Stable: ties keep file order.
    users, user_tokens = renumber(events.users, events.user_tokens)
    items, item_tokens = renumber(events.items, events.item_tokens)
    offsets = np.cumsum(np.bincount(users))
    return Dataset(
        user_tokens,
        item_tokens,
        _titles(files.get("item"), item_tokens, settings),
        owners=users[offsets[:-1]],
        offsets=offsets,
        items=items,
        parts=leave_one_out(offsets, settings["eval_args"]["split"]["LS"]),
        seconds=events.seconds(),
    )
