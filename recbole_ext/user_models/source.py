"""Digests of the source of a user's own model class. Files are only read, never imported."""

import ast
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from recbole_ext.files import file_digest
from recbole_ext.user_models import importing

_OF = " of "  # Between a file and its class, where that is not the model.
_LIBRARIES = {"recbole_ext", "recbole", "site-packages", "dist-packages"}


def _imports(path: Path, root: Path) -> Iterator[str]:
    """Every name in the file's import statements that could be a module, wherever the statement stands."""
    package = path.relative_to(root).parts[:-1]
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else ()
                yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def _files(module: str, root: Path, own_package: str) -> Iterator[Path]:
    """The user's own files under `root` that importing the module runs."""
    parts = module.split(".")
    if parts[0] != own_package and root.name in _LIBRARIES:  # An installed package's neighbours are not the user's.
        return
    for end in range(1, len(parts) + 1):
        stem, loaded = root.joinpath(*parts[:end]), getattr(sys.modules.get(".".join(parts[:end])), "__file__", None)
        for path in [Path(loaded).absolute()] if loaded else [stem / "__init__.py", Path(f"{stem}.py")]:
            inside = path.is_relative_to(root) and not _LIBRARIES & set(path.relative_to(root).parts)
            if inside and path.suffix == ".py" and path.is_file():
                yield path


def _digests_of(model: str) -> dict[str, str]:
    """By file: the class's module, and the modules beside it that it imports or inherits from."""
    module = model.partition(":")[0]
    waiting = [module, *(base.__module__ for base in importing.import_class(model).__mro__)]
    root, found = importing.folder_of(model), {}
    while root and waiting:
        for path in _files(waiting.pop(), root, module.partition(".")[0]):
            if (name := path.relative_to(root).as_posix()) not in found:
                found[name] = file_digest(path)
                waiting += _imports(path, root)
    return dict(sorted(found.items()))


def source_digests(classes: Mapping[str, str]) -> dict[str, str]:
    """Of the user's classes, which are given by their settings."""
    return {
        file + ("" if key == "model" else _OF + name): digest
        for key, name in classes.items()
        for file, digest in _digests_of(name).items()
    }


def edited_files(model: str, recorded: Mapping[str, str]) -> dict[str, list[str]]:
    """By class, the recorded files that now differ. There are none of a class that this user has never named."""
    edited: dict[str, list[str]] = {}
    for key, then in recorded.items():
        file, _, name = key.partition(_OF)
        root = importing.folder_of(name or model)
        if root and (not (root / file).is_file() or file_digest(root / file) != then):
            edited.setdefault(name or model, []).append(file)
    return edited
