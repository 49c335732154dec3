"""Items that have text and no interactions, added to a trained run's data."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.converters.names import simplified
from recbole_ext.data.atomic import AtomicFile
from recbole_ext.data.dataset import Dataset
from recbole_ext.data.loading import item_column
from recbole_ext.errors import InputError, some
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.text.encoder import TextEncoder
from recbole_ext.next_item.text.fields import item_texts
from recbole_ext.next_item.text.vectors import prepared, read_matrix
from recbole_ext.progress import Progress


def _described(path: Path, settings: NextItemSettings, progress: Progress) -> tuple[dict[str, str], list[str]]:
    """Texts by id, and their titles, from an .item file or any table."""
    if ".item" in path.suffixes:
        file = AtomicFile(path, settings)
        texts = item_texts(file, settings)
        return texts, item_column(file, settings["TITLE_FIELD"], list(texts), settings)
    from recbole_ext.converters.features import TITLES, table_as_item_file  # Imports DuckDB.

    with tempfile.TemporaryDirectory() as folder:
        converted = table_as_item_file(path, Path(folder), progress)
        # The conversion calls the first title-like column `title`, whatever the run calls its own.
        present = AtomicFile(converted, settings | {"encoding": "utf-8", "field_separator": None}).types
        likely = {
            name for name in settings["text_fields"] if name == settings["TITLE_FIELD"] or simplified(name) in TITLES
        }
        fields = list(
            dict.fromkeys("title" if name in likely - present.keys() else name for name in settings["text_fields"])
        )
        plain: Any = {"ITEM_ID_FIELD": "item_id", "TITLE_FIELD": "title", "encoding": "utf-8", "field_separator": None}
        return _described(converted, settings | plain | {"text_fields": fields}, progress)


def with_new_items(data: Dataset, path: Path, settings: NextItemSettings, progress: Progress) -> Dataset:
    """The file's items that the run does not know yet come after the others."""
    if data.text is None or not settings.get("text_in_items", True):
        raise InputError("New items need a run whose candidates have text. Train with --set use_text=true.")
    known, report = set(data.item_tokens), data.text_report
    titles: dict[str, str] = {}
    if settings["text_vectors"] or path.suffix.lower() == ".npz":
        vectors = {item: row for item, row in read_matrix(path, settings).items() if item not in known}
    else:
        texts, names = _described(path, settings, progress)
        titles = dict(zip(texts, names, strict=True))
        texts = {item: text for item, text in texts.items() if item not in known}
        encoder = TextEncoder(settings["text_encoder"], settings["device"])
        vectors = dict(zip(texts, encoder.encode(list(texts.values()), progress), strict=True)) if texts else {}
        if texts and encoder.revision() != report["revision"]:
            progress.warn(f"{encoder.name} has changed since this run was trained, so new items may rank badly.")
    if not vectors:
        raise InputError(f"{path} has no item that is new to this run and has text in {some(settings['text_fields'])}.")
    rows = np.stack(list(vectors.values()))
    if rows.shape[1] != report["width"]:
        raise InputError(f"The vectors in {path} have {rows.shape[1]} numbers, and this run's {report['width']}.")
    progress.note(f"Added {len(vectors):,} new items.")
    return replace(
        data,
        item_tokens=[*data.item_tokens, *vectors],
        titles=[*data.titles, *(titles.get(item, "") for item in vectors)],
        text=np.vstack([data.text, prepared(rows, data.text_whitening)]),
    )
