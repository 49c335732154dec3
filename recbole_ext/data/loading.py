"""From a folder of atomic files to a `Dataset`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext import mapped
from recbole_ext.arrays import stable_order
from recbole_ext.config.schema import RunSettings
from recbole_ext.data.atomic import AtomicFile, Reader, Vocabulary, renumber
from recbole_ext.data.baskets import in_basket_order
from recbole_ext.data.catalogue import has_events, locate
from recbole_ext.data.dataset import DOMAINS, Dataset, Split
from recbole_ext.data.domains import with_domains
from recbole_ext.data.earlier_events import earlier_domains, with_earlier_events, with_earlier_rows
from recbole_ext.data.events import FILTER_KEYS, Events, apply_filters, read_events
from recbole_ext.data.features import NamedColumns, item_table
from recbole_ext.data.prepared import prepared
from recbole_ext.data.settings import LogSettings
from recbole_ext.data.splits import history_column, read_histories, split
from recbole_ext.errors import NotFound, Unsupported
from recbole_ext.io.dataset_files import PARTS, conversion_record, find_file, plan_of
from recbole_ext.progress import SILENT, Progress

_DRAWS = ":draws"
_READ = (LogSettings.__annotations__.keys() - RunSettings.__annotations__.keys()) | {"dataset", "refresh"}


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


def _in_sequence_order(events: Events, settings: LogSettings) -> Events:
    """Every sort here is stable, so what still ties keeps file order."""
    if settings["tie_order"] == "shuffle":
        generator = np.random.default_rng(settings["tie_seed"])
        events.columns[_DRAWS] = mapped.each(lambda users: generator.random(len(users)), events.users)
    times = events.times if settings["tie_order"] == "recbole" else None
    low, span = 0.0, 1.0
    if times is not None and settings["normalize_all"]:
        low, span = float(times.min()), float(times.max()) - float(times.min()) or 1

    def in_order(own: Events) -> Events:
        keys = [own.columns.pop(_DRAWS), own.order] if _DRAWS in own.columns else [own.order]
        if times is not None:
            keys = [((np.asarray(own.times, np.float64) - low) / span).astype(np.float32)]
        return own.reordered(stable_order([*keys, *([] if own.parts is None else [own.parts]), own.users]))

    return events.user_by_user(in_order)


def _warn_of_overlap(events: Events, progress: Progress) -> None:
    def goes_back(user: Any, part: Any, order: Any, earlier_user: Any, earlier_part: Any, earlier: Any) -> Any:
        return (user == earlier_user) & (part != earlier_part) & (order < earlier)

    own: Any = events.users, events.parts, events.order
    rows = mapped.where(goes_back, *(x[1:] for x in own), *(x[:-1] for x in own))
    if count := mapped.count_runs(events.users.__getitem__, rows):
        progress.warn(f"{count:,} users have held-out events that are older than events in an earlier file.")


def _as_dataset(events: Events, user_file: AtomicFile | None, settings: LogSettings, progress: Progress) -> Dataset:
    """`events` are in sequence order."""
    users, user_tokens = renumber(events.users, events.user_tokens)
    items, item_tokens = renumber(events.items, events.item_tokens)
    offsets = mapped.running_sums(mapped.tally(users, len(user_tokens)))
    parts = mapped.full(len(items), Split.TRAIN, np.int8) if events.parts is None else events.parts
    if events.parts is not None and events.times is not None:
        _warn_of_overlap(events, progress)
    owners = mapped.take(users, offsets[:-1])
    data = Dataset(user_tokens, item_tokens, [], owners, offsets, items, parts, "files", events.columns)
    tied = mapped.prepended(False, mapped.each(np.equal, events.order[1:], events.order[:-1]))
    tied[offsets[:-1]] = False
    data = data if events.per_second() == 1 else replace(data, per_second=events.per_second())
    data = data.with_columns(seconds=events.seconds(), tied=tied)
    return split(data, events.order, user_file, settings) if events.parts is None else data


def load_log(
    settings: LogSettings,
    progress: Progress = SILENT,
    own_readers: Callable[[AtomicFile], dict[str, Reader]] | None = None,
    names: Sequence[str] = (),
    by_load_col: bool = False,
    earlier: Dataset | None = None,
) -> Dataset:
    """`own_readers` gives a task's own event columns, and `names` are those that the model asks for.

    With `by_load_col`, the data also gets the columns that RecBole would load. An `earlier` run's events come first,
    as far as they are from before the log begins.
    """
    folder = locate(settings, progress)
    read = partial(_read_log, folder, settings, own_readers, names, by_load_col, earlier)
    if own_readers or earlier:
        return read(progress)
    own: Any = {key: settings.get(key) for key in _READ} | {"eval_args": settings["eval_args"] | {"mode": None}}
    if find_file(folder, "inter") and not settings["benchmark_filename"]:  # Only pre-split histories read the length.
        del own["MAX_ITEM_LIST_LENGTH"]
    return prepared(folder, own | {"names": list(names), "by_load_col": by_load_col}, read, progress)


def _read_log(
    folder: Path,
    settings: LogSettings,
    own_readers: Callable[[AtomicFile], dict[str, Reader]] | None,
    names: Sequence[str],
    by_load_col: bool,
    earlier: Dataset | None,
    progress: Progress,
) -> Dataset:
    carried = 0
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
        readers = (own_readers(log) if own_readers else {}) | named.readers
        readers |= {DOMAINS: Reader(domain, "DOMAIN_FIELD", domains.read)} if domain.lower() in log.types else {}
        column = (settings["BASKET_FIELD"] or "").lower()
        basket = column if column in log.types and settings["tie_order"] == "basket" else None
        if column in log.types and not basket:
            progress.note(f"The column {column} groups no events, because tie_order is {settings['tie_order']}.")
        if given:
            unfiltered = settings | {"val_interval": None}
            events = read_events([*given.values()], unfiltered, progress, readers, basket, [*given])
        else:
            events = read_events([log], settings, progress, readers, basket)
        if earlier is not None:
            own = len(events.users)
            events = with_earlier_events(events, earlier, named.vocabularies | {DOMAINS: domains})
            if carried := len(events.users) - own:
                progress.note(
                    f"{carried:,} events from before {settings['dataset']} begins are taken over from the earlier run."
                )
        events = events if given else apply_filters(events, files, settings, progress)
        events = in_basket_order(events) if settings["tie_order"] == "basket" else _in_sequence_order(events, settings)
        data = _as_dataset(events, files.get("user"), settings, progress)
        del events
        if data.split.startswith("time") and (counted := [key for key in FILTER_KEYS[2:] if settings.get(key)]):
            progress.note(
                f"Held-out events count towards {' and '.join(counted)}, since filters come before the split."
            )
    if (codes := data.domains) is None or not codes.any():
        domains = Vocabulary()
        cells = item_column(files.get("item"), domain, data.item_tokens, settings)
        of_items = domains.encode(earlier_domains(earlier, data.item_tokens, cells) if carried and earlier else cells)
        codes = mapped.take(of_items, data.items) if of_items.any() else of_items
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
