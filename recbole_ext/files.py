"""Writes that either happen whole or not at all, and the digests that some folders keep of them."""

import functools
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from recbole_ext.errors import InputError, RecxError

DIGESTS = "digests.json"
_LARGE = 2**24  # Bytes. A larger file is hashed once in a process, unless it changes.


def cache_folder() -> Path:
    """RECX_HOME, else the user's cache folder. Everything in it can be made again."""
    return Path(os.environ.get("RECX_HOME") or platformdirs.user_cache_path("recx"))


def is_writable(folder: Path) -> bool:
    """Whether files can be made in it, once it is made itself."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest):
            return True
    except OSError:
        return False


@functools.cache
def _temporary_cache() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="recx-cache-", ignore_cleanup_errors=True)


def writable_cache() -> Path:
    """The cache folder or, if that is read-only, a private folder that lasts as long as the process."""
    return cache_folder() if is_writable(cache_folder()) else Path(_temporary_cache().name)


@functools.lru_cache(maxsize=256)
def _digest(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digest(path: Path) -> str:
    """SHA-256, in hexadecimal."""
    status = path.stat()
    if status.st_size < _LARGE:
        return _digest.__wrapped__(path)
    return _digest(path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def recorded_digests(folder: Path) -> dict[str, list[str]]:
    """The digests that each tracked file may have: none until it is written, and two while it is being replaced."""
    try:
        return {name: list(digests) for name, digests in json.loads((folder / DIGESTS).read_bytes())["sha256"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        advice = "Restore it from a copy, or delete it to use the folder's files unchecked."
        raise InputError(f"{folder / DIGESTS} is damaged ({error}). {advice}") from error


def track(folder: Path, names: Iterable[str]) -> None:
    """From now on, `replacing` records the digests of these files in the folder."""
    digests = {name: [file_digest(folder / name)] if (folder / name).exists() else [] for name in names}
    write_json(folder / DIGESTS, {"sha256": digests})


@contextmanager
def _partial(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _record(folder: Path, digests: dict[str, list[str]]) -> None:
    with _partial(folder / DIGESTS) as partial:
        partial.write_text(json.dumps({"sha256": digests}, indent=2) + "\n", encoding="utf-8")
        _sync(partial)
        partial.replace(folder / DIGESTS)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then replaces `path`. After a crash or a full disk `path` still has its old content.

    A tracked file's new digest is recorded beside the old one first, so no crash leaves the file without its digest.
    """
    try:
        with _partial(path) as partial:
            yield partial
            _sync(partial)
            digests = {} if path.name == DIGESTS else recorded_digests(path.parent)
            if new := [file_digest(partial)] if path.name in digests else []:
                _record(path.parent, digests | {path.name: digests[path.name] + new})
            partial.replace(path)
            if new:
                _record(path.parent, digests | {path.name: new})
    except OSError as error:
        raise RecxError(f"Could not write {path}: {error.strerror or error}. Earlier files are unchanged.") from error


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_atomically(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


@contextmanager
def staging_folder(beside: Path) -> Iterator[Path]:
    """A hidden folder to fill and then rename to `beside`. Whatever is left of it is removed."""
    beside.parent.mkdir(parents=True, exist_ok=True)
    folder = beside.with_name(f".{beside.name}.{secrets.token_hex(4)}.partial")
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
