"""Items that have text and no interactions, added to a trained run's data."""

import codecs
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data.append_events import with_items
from recbole_ext.data.atomic import AtomicFile, Vocabulary
from recbole_ext.data.dataset import Columns, Dataset
from recbole_ext.data.features import side_column
from recbole_ext.data.loading import item_column
from recbole_ext.errors import Mismatch, Stale, Unsupported, some
from recbole_ext.io.ids import IdIndex
from recbole_ext.io.names import simplified
from recbole_ext.next_item.loading import optional_columns
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.text import TextEncoder, item_texts, prepared, read_matrix
from recbole_ext.progress import Progress


@contextmanager
def _item_file(
    path: Path, encoding: str | None, plan: dict[str, Any], settings: NextItemSettings, progress: Progress
) -> Iterator[tuple[AtomicFile, Any]]:
    """An .item file or any table as an atomic file, with the settings that read it."""
    if ".item" in path.suffixes:
        yield AtomicFile(path, settings), settings
        return
    from recbole_ext.convert.events.side_tables import TITLES, table_as_item_file  # Imports DuckDB.
    from recbole_ext.io.table_base import File

    with tempfile.TemporaryDirectory() as folder:
        plain: Any = {"ITEM_ID_FIELD": "item_id", "TITLE_FIELD": "title", "encoding": "utf-8", "field_separator": None}
        table = File(path, encoding, usual_encoding=plan.get("usual_encoding"))
        key = plan.get("item_key") or plan.get("columns", {}).get("item")
        file = AtomicFile(table_as_item_file(table, key, Path(folder), progress), settings | plain)
        # The conversion calls the first title-like column `title`, whatever the run calls its own.
        names = settings["text_fields"]
        titles = {name for name in names if name == settings["TITLE_FIELD"] or simplified(name) in TITLES}
        fields = dict.fromkeys("title" if name in titles - file.types.keys() else name for name in names)
        yield file, settings | plain | {"text_fields": list(fields)}


def _longer_columns(data: Dataset, file: AtomicFile, ids: list[str], separator: str, optional: list[str]) -> Columns:
    """The model's item columns with rows for the new items. A token that training did not see is a blank."""
    columns = {}
    for name, old in data.named("item_columns").items():
        tokens = data.column_tokens.get(name)
        if name in optional and name.lower() not in file.types:
            columns[name] = with_items(data, [*data.item_tokens, *ids]).item_columns[name]
            continue
        file.require(name, "model")
        new = side_column(file, "item", name, ids, Vocabulary(tokens or [""]), separator)
        if new.ndim != old.ndim or (new.dtype.kind == "f") != (tokens is None):
            raise Mismatch(f"The column {name} of the new items has another type than it had in training.")
        new = np.where(new < len(tokens), new, 0) if tokens else np.where(np.isnan(new), old[1:].mean(), new)
        new = np.pad(new, [(0, 0), (0, old.shape[1])])[:, : old.shape[1]] if old.ndim > 1 else new
        columns[name] = np.concatenate([old, new.astype(old.dtype)])
    return columns


def _is_blank(path: Path) -> bool:
    """An export of no rows may lack even its header."""
    return path.is_file() and path.stat().st_size < 16 and not path.read_bytes().strip(codecs.BOM_UTF8 + b'"\r\n ')


def with_new_items(
    data: Dataset, path: Path, encoding: str | None, settings: NextItemSettings, progress: Progress
) -> Dataset:
    """The file's items that the run does not know yet come after the others."""
    if data.text is None or not settings.get("text_in_items", True):
        raise Unsupported("New items need a run whose candidates have text. Train with --set use_text=true.")
    known, report = IdIndex(data.item_tokens), data.text_report
    titles, columns = None, {}
    settings = settings | {"encoding": encoding or settings["encoding"]}
    if _is_blank(path):
        vectors = {}
    elif settings["text_vectors"] or path.suffix.lower() == ".npz":
        if names := data.named("item_columns").keys() - optional_columns(settings):
            raise Unsupported(
                f"This model reads {some(sorted(names))} of each item, which a file of vectors does not have."
            )
        vectors = {item: row for item, row in read_matrix(path, settings).items() if item not in known}
    else:
        with _item_file(path, encoding, data.plan or {}, settings, progress) as (file, own):
            texts = {item: text for item, text in item_texts(file, own).items() if item not in known}
            titles = item_column(file, own["TITLE_FIELD"], list(texts), own)
            columns = _longer_columns(data, file, list(texts), own["seq_separator"], optional_columns(settings))
        encoder = TextEncoder(settings)
        vectors = dict(zip(texts, encoder.encode(list(texts.values()), progress), strict=True)) if texts else {}
        if texts and encoder.revision() != report["revision"]:
            advice = "Restore that version of it, or train a new run."
            raise Stale(f"{encoder.name} has changed since this run was trained, so its vectors do not fit.", advice)
    if not vectors:
        progress.note(f"{path} has no item that is new to this run and has text, so none is added.")
        return data
    rows = np.stack(list(vectors.values()))
    if rows.shape[1] != report["width"]:
        raise Mismatch(f"The vectors in {path} have {rows.shape[1]} numbers, and this run's {report['width']}.")
    progress.note(f"Added {len(vectors):,} new items.")
    tokens, titles = [*data.item_tokens, *vectors], [*data.titles, *(titles or [""] * len(vectors))]
    text = np.vstack([data.text, prepared(rows, data.text_whitening)])
    columns = with_items(data, tokens).named("item_columns") | columns
    return replace(data, item_tokens=tokens, titles=titles, item_columns=columns).with_columns(text=text)
