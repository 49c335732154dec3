"""RecBole's filters, in RecBole's order. Rows keep their file order throughout."""

from collections.abc import Mapping

import numpy as np

from recbole_ext.config import intervals
from recbole_ext.data.atomic import AtomicFile
from recbole_ext.data.dataset import first_of_each_pair
from recbole_ext.data.events import Events, filtered_columns, passes_value_filters
from recbole_ext.data.settings import LogSettings
from recbole_ext.errors import InputError, suggestion
from recbole_ext.progress import Progress

FILTER_KEYS = ("rm_dup_inter", "val_interval", "user_inter_num_interval", "item_inter_num_interval")


def k_core(users: np.ndarray, items: np.ndarray, user_interval: object, item_interval: object) -> np.ndarray:
    """A mask of the events left when users and items with counts outside the intervals go, repeatedly."""
    alive = np.ones(len(users), bool)
    sides = [(ids, interval) for ids, interval in ((users, user_interval), (items, item_interval)) if interval]
    while sides:
        survivors = alive.copy()
        for ids, interval in sides:
            survivors &= intervals.contains(interval, np.bincount(ids[alive], minlength=ids.max(initial=0) + 1))[ids]
        if np.array_equal(survivors, alive):
            break
        alive = survivors
    return alive


def _listed(file: AtomicFile, key: str, tokens: list[str], settings: LogSettings) -> np.ndarray:
    """Which tokens have a row in a side file that passes the value filters."""
    listed = set()
    for rows in file.rows([key, *filtered_columns(file, settings)]):
        listed.update(rows.select(passes_value_filters(file, rows, settings)).columns[key])
    return np.fromiter(map(listed.__contains__, tokens), bool, len(tokens))


def apply_filters(events: Events, files: Mapping[str, AtomicFile], settings: LogSettings, progress: Progress) -> Events:
    """`files` has `inter`, and `user` and `item` where they exist."""
    columns = {column for file in files.values() for column in file.types}
    for name in settings["val_interval"] or ():
        if name.lower() not in columns:
            raise InputError(f"val_interval names {name}, which is in no file.{suggestion(name, columns)}")

    def keep(mask: np.ndarray, reason: str) -> Events:
        if not mask.any():
            raise InputError(f"No interactions are left after {reason}.")
        if mask.all():
            return events
        progress.note(f"{reason} dropped {len(mask) - mask.sum():,} of {len(mask):,} interactions.")
        return events.select(mask)

    if settings["rm_dup_inter"]:
        by_time = np.argsort(events.order, kind="stable")[:: 1 if settings["rm_dup_inter"] == "first" else -1]
        mask = np.empty(len(by_time), bool)
        mask[by_time] = first_of_each_pair(events.users[by_time], events.items[by_time])
        events = keep(mask, "rm_dup_inter")
    events = keep(events.wanted, "val_interval")
    for side in ("user", "item"):
        file = files.get(side)
        loaded = settings["load_col"] is None or side in settings["load_col"]
        if file and settings["filter_inter_by_user_or_item"] and (loaded or filtered_columns(file, settings)):
            ids, tokens = (events.users, events.user_tokens) if side == "user" else (events.items, events.item_tokens)
            listed = _listed(file, file.id_column(side), tokens, settings)
            events = keep(listed[ids], f"filter_inter_by_user_or_item with {file.path.name}")
    mask = k_core(events.users, events.items, settings["user_inter_num_interval"], settings["item_inter_num_interval"])
    return keep(mask, "user_inter_num_interval and item_inter_num_interval")
