"""What recx needs to know about the code of a user's own model."""

import sys
import sysconfig
import traceback
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType

packages: set[str] = set()  # The top-level packages of the classes that the user has named.
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def _is_users(name: str, file: str | None) -> bool:
    top = name.partition(".")[0]
    if top in ("recbole", "recbole_ext") or not file:
        return False
    return top in packages or not (file.startswith(("<", *_LIBRARIES)) or "-packages" in file or top == "__main__")


def modules_of(model_class: type) -> list[ModuleType]:
    """The user's modules that define the class and its bases, and the user's modules that those import from."""
    found: dict[str, ModuleType] = {}
    waiting: list[object] = [base.__module__ for base in model_class.__mro__]
    while waiting:
        name = waiting.pop()
        module = sys.modules.get(name) if isinstance(name, str) and name not in found else None
        if module and _is_users(module.__name__, getattr(module, "__file__", None)):
            found[str(name)], values = module, vars(module).values()
            waiting += [x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None) for x in values]
    return [found[name] for name in sorted(found)]


def _texts(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple | frozenset):
        for part in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _texts(part)


def quoted_names(model_class: type) -> set[str]:
    """The names that stand in quotes in the user's compiled code. Any of them may be a setting that it reads."""
    loaders = [module.__loader__ for module in modules_of(model_class)]
    codes = [loader.get_code(loader.name) for loader in loaders if isinstance(loader, SourceFileLoader)]
    return {text for code in codes for text in _texts(code) if text.isidentifier()}


def describe(error: BaseException) -> str:
    """The error, with the last line of the user's own code that it passed through."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__) if packages else ():
        if _is_users(frame.f_globals.get("__name__", ""), frame.f_code.co_filename):
            place = f" ({frame.f_code.co_filename}, line {line})"
    return f"{type(error).__name__}: {error}{place}"
