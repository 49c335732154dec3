"""YAML as users of RecBole write it: `1e-6` is a number and `2024-10-12` is text."""

import re
from pathlib import Path
from typing import Any

import yaml

from recbole_ext.errors import InputError, quoted

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # After aliases are expanded.


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    pass


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _check_size(root: yaml.Node, source: str) -> None:
    level, seen = [root], 0
    for _ in range(MAX_DEPTH):
        children: list[yaml.Node] = []
        for node in level:
            if isinstance(node, yaml.MappingNode):
                children += [part for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                children += node.value
            if seen + len(children) > MAX_VALUES:
                raise InputError(f"{source} expands to more than {MAX_VALUES:,} values.")
        if not children:
            return
        level, seen = children, seen + len(children)
    raise RecursionError


def _refuse_repeated_keys(node: yaml.Node, source: str) -> None:
    """YAML keeps the last of them, and says nothing."""
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise InputError(f"{source}, line {key.start_mark.line + 1}, has {quoted(key.value)} twice.")
            seen.add(str(key.value))
    if not isinstance(node, yaml.ScalarNode):
        for child in node.value:
            _refuse_repeated_keys(child[1] if isinstance(child, tuple) else child, source)


def parse(text: str | bytes, source: str, unique_keys: bool = False) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_size(root, source)
        if unique_keys:
            _refuse_repeated_keys(root, source)
        return loader.construct_document(root)
    except RecursionError:
        raise InputError(f"{source} is nested more than {MAX_DEPTH} levels deep.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise InputError(f"{source}{line} is not valid YAML: {error.problem}.") from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"{source} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.") from error
    except ValueError as error:
        raise InputError(f"{source} is not valid YAML: {error}.") from error


def read_mapping(path: Path, unique_keys: bool = False) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES >> 20} MiB that a settings file may be.")
    value = parse(content, str(path), unique_keys)
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{path} must hold `key: value` lines, not {quoted(value)}.")
    return value or {}


def parse_assignment(assignment: str) -> dict[str, Any]:
    """`a.b=1` as {"a": {"b": 1}}."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set takes KEY=VALUE, not {quoted(assignment)}.")
    # An interval such as [5,inf) is not valid YAML, and quoting it twice for the shell is a nuisance.
    is_interval = "interval" in key and text.startswith(("[", "(")) and (";" in text or text.endswith(")"))
    value: Any = text if is_interval else parse(text, f"--set {key}")
    for part in reversed(key.strip().split(".", MAX_DEPTH)):
        value = {part: value}
    return value


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def dump_inline(value: Any) -> str:
    """One value on one line."""
    return yaml.dump([value], Dumper=_Dumper, default_flow_style=True, allow_unicode=True, width=MAX_BYTES)[1:-2]
