"""Digests of the source of a user's own model class. Files are only read, never imported."""

import ast
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from recbole_ext.files import file_digest
from recbole_ext.user_models import importing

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


def source_digests(model: str) -> dict[str, str]:
    """By file: the class's module, and the modules beside it that it imports or inherits from."""
    if not importing.is_users(model):
        return {}
    module = model.partition(":")[0]
    waiting = [module, *(base.__module__ for base in importing.import_class(model).__mro__)]
    root, found = importing.folder_of(model), {}
    while root and waiting:
        for path in _files(waiting.pop(), root, module.partition(".")[0]):
            if (name := path.relative_to(root).as_posix()) not in found:
                found[name] = file_digest(path)
                waiting += _imports(path, root)
    return dict(sorted(found.items()))


def edited_files(model: str, recorded: Mapping[str, str]) -> list[str]:
    """The recorded files that now differ. There are none if this user has never named the class."""
    if not recorded or not (root := importing.folder_of(model)):
        return []
    return [name for name, then in recorded.items() if not (root / name).is_file() or file_digest(root / name) != then]
