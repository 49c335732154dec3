"""Finding a public set's files, and reading those that hold only numbers."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from recbole_ext.errors import Ambiguous, BadFile, BadRow, NotFound, quoted
from recbole_ext.io.folders import expand
from recbole_ext.io.lines import read_blocks
from recbole_ext.io.table_base import malformed
from recbole_ext.io.workspace import Summary, Workspace


def find(sources: Iterable[Path], pattern: str, space: Workspace, inner: str | None = None) -> list[Path]:
    """The files whose names match `pattern`, also within archives whose names match `inner`. No others are unpacked."""
    wanted = re.compile(pattern, re.IGNORECASE).fullmatch
    nested = re.compile(inner or "", re.IGNORECASE).fullmatch
    paths = expand(sources, space, lambda name: wanted(name) or nested(name))
    paths += expand([path for path in paths if nested(path.name)], space, wanted)
    return [path for path in paths if wanted(path.name)]


def by_name(paths: Iterable[Path]) -> dict[str, Path]:
    """Index the files by their lower-case names, which must be distinct."""
    found: dict[str, Path] = {}
    for path in paths:
        if found.setdefault(path.name.lower(), path) != path:
            raise Ambiguous(f"The sources hold {path.name} twice. Name only one copy.")
    return found


def require(files: dict[str, Path], names: Sequence[str], dataset: str) -> list[Path]:
    if missing := [name for name in names if name.lower() not in files]:
        raise NotFound(f"The sources lack these files of {dataset}: {', '.join(missing)}.")
    return [files[name.lower()] for name in names]


def _parsed(lines: list[str], width: int, separator: str | None) -> np.ndarray | None:
    try:
        rows = np.loadtxt(lines, delimiter=separator, comments=None, ndmin=2) if lines else np.empty((0, width))
    except ValueError:
        return None
    return rows if rows.shape[1] == width and (np.abs(rows) <= np.finfo(np.float32).max).all() else None


def read_numbers(
    path: Path, width: int, separator: str | None, header: str = "", skip_into: Summary | None = None
) -> np.ndarray:
    """Returns an array [rows, width]. Bad rows are an error, unless there is a summary to count them in."""
    lines = [line for _, block in read_blocks(path) for line in block]
    if header and lines:
        if lines[0].strip() != header:
            raise BadFile(f"{path} starts with {quoted(lines[0])}, not with the header {header}.", path=path)
        lines[0] = ""
    if (rows := _parsed([line for line in lines if line.strip()], width, separator)) is not None:
        return rows
    good = [np.empty((0, width))]
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where, problem = f"{path}, line {number}", f"{quoted(line)} is not {width} numbers"
        if (row := _parsed([line], width, separator)) is not None:
            good.append(row)
        elif skip_into:
            skip_into.dropped["malformed row"] += 1
        else:  # Files with no header have no times either, so there a row cannot be left out.
            raise malformed(where, problem) if header else BadRow(f"{where}: {problem}.", where=where)
    return np.concatenate(good)
