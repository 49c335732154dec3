"""Writes that either happen whole or not at all."""

import functools
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from recbole_ext.errors import RecxError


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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then replaces `path`. After a crash or a full disk `path` still has its old content."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RecxError(f"Could not write {path}: {error.strerror or error}. Earlier files are unchanged.") from error
    finally:
        partial.unlink(missing_ok=True)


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
