"""Importing a user's own class, and which classes a run may import.

A run's settings can name any `package.module:Class`, and importing that runs code. So a run gets only a class
that this user has named themselves, and from the folder where it was found then.
"""

import hashlib
import importlib
import pkgutil
import re
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Any

from recbole_ext import compat
from recbole_ext.errors import BadModel
from recbole_ext.files import cache_folder, is_writable, write_atomically

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_packages: set[str] = set()  # The top-level packages of the classes that have been imported.
_unrecorded: set[str] = set()  # Named in this process, where the cache folder is read-only.


def is_users(model: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", model))


def _package_of(model: str) -> str:
    return model.partition(":")[0].partition(".")[0]


def describe(error: BaseException) -> str:
    """The error, with the last line of the user's own code that it passed through."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__) if _packages else ():
        package, file = _package_of(frame.f_globals.get("__name__", "")), frame.f_code.co_filename
        installed = file.startswith(("<", *_LIBRARIES)) or "-packages" in file or package == "__main__"
        if package not in ("recbole", "recbole_ext") and (package in _packages or not installed):
            place = f" ({file}, line {line})"
    return f"{type(error).__name__}: {error}{place}"


def import_class(model: str) -> Any:
    compat.import_sequential_models()
    if str(Path.cwd()) not in sys.path:  # Last, so that it shadows nothing.
        sys.path.append(str(Path.cwd()))
    _packages.add(_package_of(model))
    try:
        found = pkgutil.resolve_name(model)
    except Exception as error:  # The user's module can fail in any way.
        raise BadModel(f"Cannot import {model}: {describe(error)}", model=model) from error
    if not isinstance(found, type):
        raise BadModel(f"{model} is not a class.", model=model)
    return found


def _record(model: str) -> Path:
    return cache_folder() / "trusted-models" / hashlib.sha256(model.encode()).hexdigest()


def folder_of(model: str) -> Path | None:
    """The folder that holds a user's module or package, if they have named its class. Nothing is imported."""
    if package := sys.modules.get(_package_of(model)):
        location = next(iter(getattr(package, "__path__", ())), None) or getattr(package, "__file__", None) or "."
        return Path(location).absolute().parent
    return Path(_record(model).read_text(encoding="utf-8")) if _record(model).exists() else None


def trust(*names: str | None) -> None:
    """The user has named these classes. Other names are skipped."""
    for name in (name for name in names if name and is_users(name)):
        import_class(name)
        if is_writable(_record(name).parent):
            _record(name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(_record(name), str(folder_of(name)))
        else:
            _unrecorded.add(name)


def require_trust(model: str, key: str = "model") -> None:
    """A run names this class in the setting `key`."""
    if not is_users(model) or model in _unrecorded:
        return
    flag, package = f"--{key} {model}", _package_of(model)
    if not _record(model).exists():
        raise BadModel(f"This run needs the code in {model}. If you trust it, allow that with {flag}.", model=model)
    if package not in sys.modules:
        importlib.invalidate_caches()
        if not any((folder := folder_of(model) or Path()).glob(f"{package}*")):
            raise BadModel(f"{model} is no longer in {folder}. Allow it from where it is now with {flag}.", model=model)
        sys.path.insert(0, str(folder))
        try:
            import_class(model)
        finally:
            sys.path.remove(str(folder))


def own_attributes(model_class: type) -> dict[str, Any]:
    """What the user's own classes define, among this class and its bases."""
    libraries = "recbole_ext", "recbole", "torch", "builtins"
    own = (base for base in model_class.__mro__[::-1] if base.__module__.partition(".")[0] not in libraries)
    return {name: value for base in own for name, value in vars(base).items()}
