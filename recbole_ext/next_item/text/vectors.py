"""A vector of text for each item, from an encoder or from the user's own matrix."""

import io
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data.atomic import AtomicFile
from recbole_ext.data.dataset import Dataset
from recbole_ext.errors import InputError, some
from recbole_ext.files import write_atomically
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.next_item.text.encoder import TextEncoder
from recbole_ext.progress import Progress


def text_columns(file: AtomicFile | None, settings: NextItemSettings) -> list[str]:
    return [name.lower() for name in settings["text_fields"] if file and name.lower() in file.types]


def item_texts(file: AtomicFile | None, settings: NextItemSettings) -> dict[str, str]:
    """By item id, for the items that have any. In atomic files `_` stands for a space within a token."""
    if file is None:
        return {}
    table = file.table(file.id_column("item"), text_columns(file, settings))
    return {item: ". ".join(filter(None, cells)).replace("_", " ") for item, cells in table.items() if any(cells)}


def read_matrix(path: Path, settings: NextItemSettings) -> dict[str, np.ndarray]:
    """Vectors by item id, from an .npz with `ids` and `vectors`, or an atomic file with one float_seq column."""
    try:
        if path.suffix.lower() in (".npz", ".npy"):
            with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as arrays:
                ids, vectors = arrays["ids"].astype(str).tolist(), arrays["vectors"].astype(np.float32)
        else:
            file = AtomicFile(path, settings)
            [column] = [name for name, kind in file.types.items() if kind == "float_seq"]
            table = file.table(next(iter(file.types)), [column])
            cells = [cell.split(settings["seq_separator"]) for (cell,) in table.values()]
            ids, vectors = list(table), np.array(cells, np.float32)
        if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all() or len(set(ids)) != len(vectors):
            raise ValueError("it needs one finite vector for each id, and no id twice")
        return dict(zip(ids, vectors, strict=True))
    except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read item vectors from {path}: {error}. Give an .npz with the arrays `ids` (text or integers, "
            "not objects) and `vectors`, or an atomic file with the id and one float_seq column."
        ) from error


def write_matrix(path: Path, vectors: dict[str, np.ndarray]) -> None:
    content = io.BytesIO()
    np.savez(content, ids=np.array(list(vectors)), vectors=np.stack(list(vectors.values())))
    write_atomically(path, content.getvalue())


def raw_vectors(
    file: AtomicFile | None, tokens: list[str], settings: NextItemSettings, progress: Progress
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Vectors by id for those of the items that have one, and a report of where they came from."""
    report: dict[str, Any]
    if path := settings["text_vectors"]:
        matrix = read_matrix(Path(path), settings)
        vectors = {token: matrix[token] for token in tokens if token in matrix}
        if not vectors:
            raise InputError(
                f"No id in {path} ({some(matrix, 3)}) is an item of {settings['dataset']} ({some(tokens, 3)})."
            )
        report = {"encoder": Path(path).name}
    else:
        known = item_texts(file, settings)
        if not (texts := {token: known[token] for token in tokens if token in known}):
            has = f"Its item file has the columns {some(file.types, 20)}" if file else "It has no item file"
            raise InputError(
                f"{settings['dataset']} has no item text in {', '.join(settings['text_fields'])}. {has}. Name the "
                "columns with --set text_fields=[...], add an item file with `recx convert`, give your own vectors "
                "with --set text_vectors=FILE, or train on ids alone with --set use_text=false."
            )
        encoder = TextEncoder(settings)
        vectors = dict(zip(texts, encoder.encode(list(texts.values()), progress), strict=True))
        progress.note(f"Encoded {encoder.computed:,} texts; the rest were cached.")
        report = {"encoder": encoder.name, "revision": encoder.revision(), "fields": text_columns(file, settings)}
    width, coverage = len(next(iter(vectors.values()))), round(len(vectors) / len(tokens), 4)
    report |= {"width": width, "items": len(vectors), "coverage": coverage}
    progress.note(f"Item text from {report['encoder']}: {len(vectors):,} of {len(tokens):,} items have it.")
    return vectors, report


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def _whitening(rows: np.ndarray, components: int) -> np.ndarray:
    """(width + 1, components) an affine map onto the leading principal axes, each with the same variance.

    Sentence vectors crowd into a narrow cone, in which a linear layer finds differences slowly.
    """
    mean = rows.mean(0, dtype=np.float64)
    variances, axes = np.linalg.eigh((rows.T @ rows).astype(np.float64) / len(rows) - np.outer(mean, mean))
    kept = np.flatnonzero(variances > max(1e-4 * variances[-1], 1e-6))[::-1][:components]
    if not len(kept):
        raise InputError("All items have the same text, so it tells them nothing. Use --set use_text=false.")
    linear = axes[:, kept] / np.sqrt(variances[kept])
    return np.vstack([linear, -mean @ linear]).astype(np.float32)


def prepared(rows: np.ndarray, whitening: np.ndarray | None) -> np.ndarray:
    """Raw vectors as the unit rows that models read."""
    rows = _unit(rows)
    return rows if whitening is None else _unit(rows @ whitening[:-1] + whitening[-1])


def text_matrix(
    file: AtomicFile | None,
    tokens: list[str],
    settings: NextItemSettings,
    progress: Progress,
    earlier: Dataset | None = None,
) -> tuple[np.ndarray, np.ndarray | None, dict[str, Any]]:
    """(items, width) with zeros for padding and for items without text; the whitening; and the report.

    A warm start keeps the whitening of the `earlier` data, because its projection was learned for those axes.
    """
    vectors, report = raw_vectors(file, tokens[1:], settings, progress)
    rows = np.stack(list(vectors.values()))
    if earlier is None:
        whitening = _whitening(_unit(rows), settings["text_components"]) if settings["text_components"] else None
    elif report["width"] == earlier.text_report["width"]:
        whitening = earlier.text_whitening
    else:
        raise InputError(
            f"The text vectors have {report['width']} numbers, and those of {settings['warm_start_from']} have "
            f"{earlier.text_report['width']}. Use the same encoder, or leave out --from."
        )
    rows = prepared(rows, whitening)
    if settings["shuffle_text"]:
        rows = np.random.default_rng(settings["control_seed"]).permutation(rows)
    matrix = np.zeros((len(tokens), rows.shape[1]), np.float32)
    matrix[[index for index, token in enumerate(tokens) if index and token in vectors]] = rows
    return matrix, whitening, report


def with_text(
    data: Dataset,
    file: AtomicFile | None,
    settings: NextItemSettings,
    progress: Progress,
    earlier: Dataset | None = None,
) -> Dataset:
    matrix, whitening, report = text_matrix(file, data.item_tokens, settings, progress, earlier)
    return replace(data, text_whitening=whitening, text_report=report).with_columns(text=matrix)
