"""Writes that either happen whole or not at all, digests, and the cache folder."""

import functools
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

import platformdirs

from recbole_ext.errors import BadOutput, WriteFailed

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


def scratch_folder() -> Path:
    """For large temporary files. The system's own folder for those is often held in memory."""
    make_folder(folder := writable_cache() / "scratch")
    return folder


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


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the path in any failure to write it."""
    try:
        yield
    except OSError as error:
        text = f"Could not write {path}: {error.strerror or error}. Earlier files are unchanged."
        raise WriteFailed(text, path=path) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then replaces `path`. After a crash or a full disk `path` still has its old content."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def open_private(path: Path, mode: str) -> FileIO:
    """Unbuffered. Only its owner may read a new file."""
    return FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_atomically(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


@contextmanager
def staging_folder(beside: Path) -> Iterator[Path]:
    """A hidden folder to fill and then rename to `beside`. Whatever is left of it is removed."""
    folder = beside.with_name(f".{beside.name}.{secrets.token_hex(4)}.partial")
    make_folder(folder)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def move_folder(staging: Path, folder: Path) -> None:
    """To a place that is free or an empty folder. Windows renames onto no folder at all."""
    with suppress(FileNotFoundError):
        folder.rmdir()
    staging.replace(folder)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadOutput(f"Cannot make the folder {folder}: {error.strerror}.", path=folder) from error
