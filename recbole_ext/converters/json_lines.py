"""Files with one JSON object, or one Python literal, on each line."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from recbole_ext.data.lines import read_blocks
from recbole_ext.errors import InputError
from recbole_ext.progress import Progress

MAX_DEPTH = 100
_TEXT = re.compile(r""""(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?""")
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{(")], _STEPS[list(b"]})")] = 1, -1


def check_depth(path: Path, number: int, line: str) -> None:
    if len(line) > MAX_DEPTH and line.count("[") + line.count("{") + line.count("(") > MAX_DEPTH:
        brackets = np.frombuffer(_TEXT.sub("", line).encode(), np.uint8)
        if _STEPS[brackets].cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise InputError(f"{path}, line {number} is nested deeper than the limit of {MAX_DEPTH} levels.")


def parse_record(line: str) -> dict[str, Any] | None:
    """None if the line is not one object. Amazon's 2014 metadata is Python literals, not JSON."""
    try:
        if line.startswith("{'"):
            with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes in text.
                record = ast.literal_eval(line)
        else:
            record = json.loads(line)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return record if isinstance(record, dict) else None


def read_records(path: Path, encoding: str, progress: Progress) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Each non-empty line's number and record."""
    for first, lines in read_blocks(path, encoding, "--encoding ", progress):
        for number, line in enumerate(lines, first):
            if line := line.strip():
                check_depth(path, number, line)
                yield number, parse_record(line)
