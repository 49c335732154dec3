"""Sentence vectors from sentence-transformers, cached by the content of each text and of the encoder."""

import hashlib
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.errors import InputError, RecxError
from recbole_ext.files import writable_cache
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
            raise InputError(
                f"Item text needs sentence-transformers. Add it with: pip install 'recbole-ext[text]'\n{_OTHER_WAYS}"
            ) from error
        from recbole_ext.runs.environment import choose_device  # Imports PyTorch.

        transformers.logging.disable_progress_bar()
        device = str(choose_device(self._settings))
        try:
            return SentenceTransformer(self.name, device=device, trust_remote_code=False)
        except Exception as error:  # The hub's client, the tokenizer and the model each have errors of their own.
            raise InputError(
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
            raise RecxError(f"Cannot use the text cache {path}: {error}. It is safe to delete.") from error
        self.computed += len(missing)
        return np.stack([np.frombuffer(found[text], "<f4") for text in texts])
