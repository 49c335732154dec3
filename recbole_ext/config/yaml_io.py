"""YAML as users of RecBole write it: `1e-6` is a number and `2024-10-12` is text."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from recbole_ext.errors import BadArgument, BadFile, OverLimit, quoted

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # After aliases are expanded.


class _Loader(yaml.SafeLoader):
    """PyYAML's dialect is RecBole's. In YAML 1.2 `no` would be text, and ruamel's 1.1 reads `y` as true."""


class _Dumper(yaml.SafeDumper):
    pass


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _Whole(int):
    """A number such as 010 or 12:30. A setting that takes text gets its `spelling`."""

    spelling: str


class _Fraction(float):
    """The same for a number such as 1.10."""

    spelling: str


def _number(loader: Any, node: yaml.ScalarNode) -> Any:
    value = yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    if str(value) == node.value:
        return value
    spelt = _Whole(value) if isinstance(value, int) else _Fraction(value)
    spelt.spelling = node.value
    return spelt


for _tag, _spelt in {"tag:yaml.org,2002:int": _Whole, "tag:yaml.org,2002:float": _Fraction}.items():
    _Loader.add_constructor(_tag, _number)
    _Dumper.add_representer(_spelt, lambda dumper, value: dumper.represent_data(value + 0))


def _check(root: yaml.Node, source: str, unique_keys: bool) -> None:
    """Aliases can make a small file expand without bound, and of a repeated key YAML keeps the last in silence."""
    level, seen = [root], 0
    for _ in range(MAX_DEPTH):
        children: list[yaml.Node] = []
        for node in level:
            if isinstance(node, yaml.MappingNode):
                children += [part for pair in node.value for part in pair]
                keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
                if unique_keys and (twice := [key for key, count in keys.items() if count > 1]):
                    line = [key.start_mark.line + 1 for key, _ in node.value if key.value == twice[0]][1]
                    raise BadFile(f"{source}, line {line}, has {quoted(twice[0])} twice.", line=line)
            elif isinstance(node, yaml.SequenceNode):
                children += node.value
            if seen + len(children) > MAX_VALUES:
                raise OverLimit(f"{source} expands to more than {MAX_VALUES:,} values.", limit=MAX_VALUES)
        if not children:
            return
        level, seen = children, seen + len(children)
    raise RecursionError


def parse(text: str | bytes, source: str, unique_keys: bool = False) -> Any:
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check(root, source, unique_keys)
        return loader.construct_document(root)
    except RecursionError:
        raise OverLimit(f"{source} is nested more than {MAX_DEPTH} levels deep.", limit=MAX_DEPTH) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise BadFile(f"{source}{line} is not valid YAML: {error.problem}.", path=source) from error
    except yaml.reader.ReaderError as error:
        raise BadFile(
            f"{source} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.", path=source
        ) from error
    except ValueError as error:
        raise BadFile(f"{source} is not valid YAML: {error}.", path=source) from error


def read_mapping(path: Path, unique_keys: bool = False) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadFile(f"Cannot read {path}: {error.strerror}.", path=path) from error
    if len(content) > MAX_BYTES:
        raise OverLimit(
            f"{path} is larger than the {MAX_BYTES >> 20} MiB that a settings file may be.", limit=MAX_BYTES
        )
    value = parse(content, str(path), unique_keys)
    if value is not None and not isinstance(value, dict):
        raise BadFile(f"{path} must hold `key: value` lines, not {quoted(value)}.", path=path)
    return value or {}


def parse_assignment(assignment: str) -> dict[str, Any]:
    """`a.b=1` as {"a": {"b": 1}}."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise BadArgument(f"--set takes KEY=VALUE, not {quoted(assignment)}.")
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
