"""Item metadata with one record on each line, as Amazon and Google Local publish it."""

import html
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from recbole_ext.converters.json_lines import numbered_lines, parse_record
from recbole_ext.converters.plan import Features
from recbole_ext.converters.request import Request
from recbole_ext.converters.table_base import File, malformed
from recbole_ext.converters.workspace import Workspace

_TAG = re.compile(r"</?[a-zA-Z][^<>]{0,1000}>")


def _texts(value: Any) -> list[str]:
    """All the text in a value or in nested lists, without HTML."""
    if isinstance(value, list):
        return [text for part in value for text in _texts(part)]
    return [] if value is None else [html.unescape(_TAG.sub(" ", str(value)))]


def metadata_features(
    paths: Sequence[Path], ids: Sequence[str], fields: dict[str, list[str]], request: Request, space: Workspace
) -> Features:
    """`ids` and the values of `fields` are keys to try in turn. The field `categories` is a list."""

    def first(record: dict[str, Any], keys: Sequence[str]) -> list[str]:
        return _texts(next((record[key] for key in keys if record.get(key)), None))

    def cell(record: dict[str, Any], name: str) -> object:
        texts = first(record, fields[name])
        return list(dict.fromkeys(texts)) if name == "categories" else " ".join(texts)

    def rows() -> Iterator[tuple[object, ...] | None]:
        for path in paths:
            for number, line in numbered_lines(File(path, request.encoding or "utf-8"), space):
                if (record := parse_record(line.strip())) and (token := first(record, ids)):
                    yield token[0], *(cell(record, name) for name in fields)
                elif request.skip_bad_rows:
                    yield None
                else:
                    raise malformed(f"{path}, line {number}", f"this is not one whole record with {ids[-1]}")

    return Features({name: "token_seq" if name == "categories" else "token" for name in fields}, rows())
