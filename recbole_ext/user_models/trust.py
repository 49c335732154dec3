"""Which of the user's own model classes a run may import.

A run's settings can name any `package.module:Class`, and importing that runs code. So a run gets only a class
that this user has named themselves, and from the folder where it was found then.
"""

import hashlib
import importlib
import sys
from pathlib import Path

from recbole_ext import registry
from recbole_ext.errors import InputError
from recbole_ext.files import cache_folder, is_writable, write_atomically

_unrecorded: set[str] = set()  # Named in this process, where the cache folder is read-only.


def _record(entry: registry.Entry) -> Path:
    return cache_folder() / "trusted-models" / hashlib.sha256(entry.target.encode()).hexdigest()


def _imported_from(model: str) -> Path | None:
    if not (top := sys.modules.get(model.partition(":")[0].partition(".")[0])):
        return None
    location = next(iter(getattr(top, "__path__", ())), None) or getattr(top, "__file__", None) or "."
    return Path(location).absolute().parent


def folder_of(model: str) -> Path | None:
    """The folder that holds a user's module or package, if they have named its class. Nothing is imported."""
    record = _record(registry.find(model))
    return _imported_from(model) or (Path(record.read_text(encoding="utf-8")) if record.exists() else None)


def remember(model: str) -> None:
    """The user has named this model."""
    entry = registry.find(model)
    if entry.origin == "user":
        entry.load()
        if is_writable(_record(entry).parent):
            _record(entry).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(_record(entry), str(_imported_from(model)))
        else:
            _unrecorded.add(model)


def require(model: str) -> None:
    """A run names this model."""
    entry = registry.find(model)
    if entry.origin != "user" or model in _unrecorded:
        return
    if not _record(entry).exists():
        raise InputError(f"This run needs the code in {model}. If you trust it, allow that with --model {model}.")
    folder, top = _record(entry).read_text(encoding="utf-8"), model.partition(":")[0].partition(".")[0]
    if top not in sys.modules:
        importlib.invalidate_caches()
        if not any(Path(folder).glob(f"{top}*")):
            raise InputError(f"{model} is no longer in {folder}. Allow it from where it is now with --model {model}.")
        sys.path.insert(0, folder)
        try:
            entry.load()
        finally:
            sys.path.remove(folder)
