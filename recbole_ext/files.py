"""Writes that either happen whole or not at all."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from recbole_ext.errors import RecxError


def cache_folder() -> Path:
    """RECX_HOME, else the user's cache folder. Everything in it can be made again."""
    return Path(os.environ.get("RECX_HOME") or platformdirs.user_cache_path("recx"))


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path`. After a crash or a full disk it still has its old content."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RecxError(f"Could not write {path}: {error.strerror}. Earlier files are unchanged.") from error
    finally:
        partial.unlink(missing_ok=True)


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
