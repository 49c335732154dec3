"""From a folder of atomic files to a `Dataset`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from recbole_ext.arrays import stable_order
from recbole_ext.data.atomic import AtomicFile, Reader, Vocabulary, renumber
from recbole_ext.data.baskets import GIVEN, in_basket_order
from recbole_ext.data.catalogue import has_events, locate
from recbole_ext.data.dataset import DOMAINS, Dataset, Split
from recbole_ext.data.domains import with_domains
from recbole_ext.data.earlier_events import earlier_domains, with_earlier_events, with_earlier_rows
from recbole_ext.data.events import FILTER_KEYS, Events, apply_filters, read_events
from recbole_ext.data.features import NamedColumns, item_table
from recbole_ext.data.settings import LogSettings
from recbole_ext.data.splits import history_column, read_histories, split
from recbole_ext.errors import NotFound, Unsupported
from recbole_ext.io.dataset_files import PARTS, conversion_record, find_file, plan_of
from recbole_ext.progress import SILENT, Progress


def open_file(folder: Path, suffix: str, settings: LogSettings) -> AtomicFile | None:
    path = find_file(folder, suffix)
    return AtomicFile(path, settings) if path else None


def item_column(file: AtomicFile | None, column: str, tokens: list[str], settings: LogSettings) -> list[str]:
    """Each item's cell, or '' where there is none."""
    if file is None or column.lower() not in file.types:
        return [""] * len(tokens)
    table = file.table(file.id_column("item"), [column.lower()])
    return [table.get(token, ("",))[0] for token in tokens]


def _split_files(folder: Path, settings: LogSettings) -> dict[Split, AtomicFile]:
    """The user's own split, if the settings name one or the folder has nothing else."""
    if not has_events(folder):
        raise Unsupported(f"{settings['dataset']} holds windows or images, not interactions. Try --model FedAli.")
    names = settings["benchmark_filename"]
    if not names and not find_file(folder, "inter"):
        if not find_file(folder, "train.inter"):
            raise NotFound(f"{folder} has no {folder.name}.inter, and no {folder.name}.train.inter.")
        names = [name for name in PARTS if name != "valid" or find_file(folder, "valid.inter")]
    files = {}
    parts = (Split.TRAIN, Split.TEST) if len(names or ()) == 2 else (Split.TRAIN, Split.VALID, Split.TEST)
    for part, name in zip(parts, names or (), strict=False):
        if not (file := open_file(folder, f"{name}.inter", settings)):
            raise NotFound(f"{folder} has no {folder.name}.{name}.inter. See the setting benchmark_filename.")
        files[part] = file
    return files


def _sequence_order(events: Events, settings: LogSettings) -> np.ndarray:
    """Every sort here is stable, so what still ties keeps file order."""
    keys = [events.order]
    if settings["tie_order"] == "shuffle":
        keys.insert(0, np.random.default_rng(settings["tie_seed"]).random(len(events.order)))
    elif settings["tie_order"] == "recbole" and events.times is not None:
        times = events.times.astype(np.float64)
        if settings["normalize_all"]:
            times = (times - times.min()) / (np.ptp(times) or 1)
        keys = [times.astype(np.float32)]
    return stable_order([*keys, *([] if events.parts is None else [events.parts]), events.users])


def _as_dataset(events: Events, settings: LogSettings, progress: Progress) -> Dataset:
    """`events` are in sequence order."""
    users, user_tokens = renumber(events.users, events.user_tokens)
    items, item_tokens = renumber(events.items, events.item_tokens)
    offsets = np.cumsum(np.bincount(users))
    same_user = users[1:] == users[:-1]
    parts = np.zeros(len(items), np.int8) if events.parts is None else events.parts
    if events.parts is not None and events.times is not None:
        backwards = same_user & (parts[1:] != parts[:-1]) & (events.order[1:] < events.order[:-1])
        if count := len(np.unique(users[1:][backwards])):
            progress.warn(f"{count:,} users have held-out events that are older than events in an earlier file.")
    data = Dataset(user_tokens, item_tokens, [], users[offsets[:-1]], offsets, items, parts, "files", events.columns)
    tied = np.concatenate([[False], same_user & (events.order[1:] == events.order[:-1])])
    data = data if events.per_second() == 1 else replace(data, per_second=events.per_second())
    data = data.with_columns(seconds=events.seconds(), tied=tied)
    return split(data, events, settings) if events.parts is None else data


def load_log(
    settings: LogSettings,
    progress: Progress = SILENT,
    own_readers: Callable[[AtomicFile], dict[str, Reader]] = lambda file: {},
    names: Sequence[str] = (),
    by_load_col: bool = False,
    earlier: Dataset | None = None,
) -> Dataset:
    """`own_readers` gives a task's own event columns, and `names` are those that the model asks for.

    With `by_load_col`, the data also gets the columns that RecBole would load. An `earlier` run's events come first,
    as far as they are from before the log begins.
    """
    folder, carried = locate(settings, progress), 0
    files = {suffix: file for suffix in ("user", "item") if (file := open_file(folder, suffix, settings))}
    given, domain, domains = _split_files(folder, settings), settings["DOMAIN_FIELD"] or "", Vocabulary()
    if given and (unused := [key for key in FILTER_KEYS if settings.get(key)]):
        progress.unused(
            unused, f"As in RecBole, pre-split files are not filtered, so {', '.join(unused)} has no effect."
        )
    if given and history_column(settings) in given[Split.TRAIN].types:
        named, data = NamedColumns(names, files, settings, by_load_col), read_histories(given, settings)
    else:
        log = files["inter"] = given.get(Split.TRAIN) or AtomicFile(find_file(folder, "inter") or folder, settings)
        named = NamedColumns(names, files, settings, by_load_col)
        readers = own_readers(log) | named.readers
        readers |= {DOMAINS: Reader(domain, "DOMAIN_FIELD", domains.read)} if domain.lower() in log.types else {}
        baskets, basket = Vocabulary(), (settings["BASKET_FIELD"] or "").lower()
        if basket in log.types and settings["tie_order"] == "basket":
            readers[GIVEN] = Reader(basket, "BASKET_FIELD", baskets.read)
        elif basket in log.types:
            progress.note(f"The column {basket} groups no events, because tie_order is {settings['tie_order']}.")
        if given:
            events = read_events([*given.values()], settings | {"val_interval": None}, progress, readers, [*given])
        else:
            events = read_events([log], settings, progress, readers)
        if earlier is not None:
            own = len(events.users)
            events = with_earlier_events(events, earlier, named.vocabularies | {DOMAINS: domains, GIVEN: baskets})
            if carried := len(events.users) - own:
                progress.note(
                    f"{carried:,} events from before {settings['dataset']} begins are taken over from the earlier run."
                )
        events = events if given else apply_filters(events, files, settings, progress)
        if settings["tie_order"] == "basket":
            events = in_basket_order(events, baskets.tokens)
        else:
            events.reorder(_sequence_order(events, settings))
        data = _as_dataset(events, settings, progress)
        del events
        if data.split.startswith("time") and (counted := [key for key in FILTER_KEYS[2:] if settings.get(key)]):
            progress.note(
                f"Held-out events count towards {' and '.join(counted)}, since filters come before the split."
            )
    if (codes := data.domains) is None or not codes.any():
        domains = Vocabulary()
        cells = item_column(files.get("item"), domain, data.item_tokens, settings)
        of_items = domains.encode(earlier_domains(earlier, data.item_tokens, cells) if carried and earlier else cells)
        codes = of_items[data.items] if of_items.any() else of_items
    data = with_domains(data.with_columns(domains=None), codes, domains.tokens)
    titles = item_column(files.get("item"), settings["TITLE_FIELD"], data.item_tokens, settings)
    table = item_table(files.get("item"), data.item_tokens, settings)
    data = named.add_to(
        replace(data, titles=titles, item_table=table, plan=plan_of(conversion_record(folder))), progress
    )
    if not carried or earlier is None:
        return data
    listed = {side: set(files[side].table(files[side].id_column(side), [])) for side in files.keys() - {"inter"}}
    return with_earlier_rows(data, earlier, listed)
