"""A vector of text for each item: from the user's own matrix, or from sentence-transformers, with a cache."""

import hashlib
import io
import os
import sqlite3
import zipfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data.append_events import places_in
from recbole_ext.data.atomic import AtomicFile
from recbole_ext.data.dataset import Dataset
from recbole_ext.errors import BadFile, Mismatch, NoData, Unsupported, WriteFailed, some
from recbole_ext.files import writable_cache, write_atomically
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.progress import Progress

_CHUNK = 256  # Texts between commits: an interrupted job loses no more than this.
_OTHER_WAYS = "Or give your own vectors with --set text_vectors=FILE, or train on ids alone with --set use_text=false."


def _folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if path.is_file() and not any(part.startswith(".") for part in relative.parts):
            with path.open("rb") as file:
                digest.update(relative.as_posix().encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


class TextEncoder:
    """A model from a local folder or from the Hugging Face Hub. It is loaded only if a text is not cached."""

    def __init__(self, settings: NextItemSettings) -> None:
        self.name, self._settings, self.computed = settings["text_encoder"], settings, 0

    @cached_property
    def _model(self) -> Any:
        try:
            import transformers
            from sentence_transformers import SentenceTransformer
        except ImportError as error:
            raise Unsupported(
                f"Item text needs sentence-transformers. Add it with: pip install 'recbole-ext[text]'\n{_OTHER_WAYS}"
            ) from error
        from recbole_ext.runs.environment import choose_device  # Imports PyTorch.

        transformers.logging.disable_progress_bar()
        device = str(choose_device(self._settings))
        try:
            return SentenceTransformer(self.name, device=device, trust_remote_code=False)
        except Exception as error:  # The hub's client, the tokenizer and the model each have errors of their own.
            raise BadFile(
                f"Cannot load the text encoder {self.name}: {str(error).strip().partition(chr(10))[0]}\n"
                f"Check the name and the connection, or name another model or a local folder with "
                f"--set text_encoder=NAME. {_OTHER_WAYS}"
            ) from error

    def _hub_revision(self) -> str | None:
        try:
            from huggingface_hub import try_to_load_from_cache

            names = (self.name, f"sentence-transformers/{self.name}")[: 1 + ("/" not in self.name)]
            home, files = os.environ.get("SENTENCE_TRANSFORMERS_HOME"), ("modules.json", "config.json")
            paths = [try_to_load_from_cache(name, file, cache_dir=home) for name in names for file in files]
        except (ImportError, ValueError):  # Loading the model will say what is wrong.
            return None
        return next((Path(path).parent.name for path in paths if isinstance(path, str)), None)

    def revision(self) -> str:
        """A hash of a folder's files, or the commit of a hub model."""
        if Path(self.name).is_dir():
            return _folder_digest(Path(self.name))
        if not self._hub_revision():
            _ = self._model
        return self._hub_revision() or self.name

    def encode(self, texts: Sequence[str], progress: Progress) -> np.ndarray:
        """(texts, width) float32."""
        keys = {text: hashlib.sha256(text.encode()).digest() for text in texts}
        path = writable_cache() / "text-1.sqlite"
        path.parent.mkdir(parents=True, exist_ok=True)
        revision = self.revision()
        try:
            with closing(sqlite3.connect(path, timeout=60)) as cache:
                cache.execute("CREATE TABLE IF NOT EXISTS vectors (encoder, text, vector, PRIMARY KEY (encoder, text))")
                query = "SELECT vector FROM vectors WHERE encoder = ? AND text = ?"
                found = {text: row[0] for text, key in keys.items() for row in cache.execute(query, (revision, key))}
                missing = sorted(keys.keys() - found.keys(), key=lambda text: (-len(text), text))
                if missing:
                    model = self._model
                    if self.revision() != revision:  # Loading fetched a newer commit. Do not mix the two.
                        return self.encode(texts, progress)
                with progress.task(f"Encoding item text with {self.name}", len(missing)) as advance:
                    for start in range(0, len(missing), _CHUNK):
                        chunk = missing[start : start + _CHUNK]
                        vectors = model.encode(chunk, show_progress_bar=False).astype("<f4")
                        found |= {text: vector.tobytes() for text, vector in zip(chunk, vectors, strict=True)}
                        rows = [(revision, keys[text], found[text]) for text in chunk]
                        with cache:
                            cache.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
                        advance(len(chunk))
        except sqlite3.Error as error:
            raise WriteFailed(f"Cannot use the text cache {path}: {error}. It is safe to delete.") from error
        self.computed += len(missing)
        return np.stack([np.frombuffer(found[text], "<f4") for text in texts])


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
        raise BadFile(
            f"Cannot read item vectors from {path}: {error}. Give an .npz with the arrays `ids` (text or integers, "
            "not objects) and `vectors`, or an atomic file with the id and one float_seq column.",
            path=path,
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
            raise Mismatch(
                f"No id in {path} ({some(matrix, 3)}) is an item of {settings['dataset']} ({some(tokens, 3)})."
            )
        report = {"encoder": Path(path).name}
    else:
        known = item_texts(file, settings)
        if not (texts := {token: known[token] for token in tokens if token in known}):
            has = f"Its item file has the columns {some(file.types, 20)}" if file else "It has no item file"
            raise NoData(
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
        raise NoData("The text vectors have zero variance: all items are alike. Use --set use_text=false.")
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
        raise Mismatch(
            f"The text vectors have {report['width']} numbers, and those of {settings['warm_start_from']} have "
            f"{earlier.text_report['width']}. Use the same encoder, or leave out --from."
        )
    rows = prepared(rows, whitening)
    if settings["shuffle_text"]:
        rows = np.random.default_rng(settings["control_seed"]).permutation(rows)
    matrix = np.zeros((len(tokens), rows.shape[1]), np.float32)
    matrix[[index for index, token in enumerate(tokens) if index and token in vectors]] = rows
    if earlier is not None and earlier.text is not None:  # An item that has no text now keeps what it had.
        blank = ~matrix.any(1)
        matrix[blank] = earlier.text[places_in(earlier.item_tokens, tokens, 0)[blank]]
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
