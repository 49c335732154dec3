"""Amazon reviews (2014, 2018 and 2023) and Google Local reviews (2021). Both have item metadata as JSON lines."""

import html
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from recbole_ext.convert.request import EventFile, Features, Plan, Request
from recbole_ext.errors import Ambiguous, NoData
from recbole_ext.io.json_lines import check_depth, numbered_lines, parse_record
from recbole_ext.io.table_base import File, malformed
from recbole_ext.io.workspace import Workspace

_TAG = re.compile(r"</?[a-zA-Z][^<>]{0,1000}>")
_ASIN = re.compile(r'"?(B[0-9A-Z]{9}|\d{9}[\dX])"?')
_AMAZON_FIELDS = {
    "title": ["title"],
    "categories": ["categories", "category"],
    "brand": ["brand", "store"],
    "description": ["description"],
}
_GOOGLE_FIELDS = {"title": ["name"], "categories": ["category"], "description": ["description"], "address": ["address"]}


def _texts(value: Any) -> list[str]:
    """All the text in a value or in nested lists, without HTML."""
    if isinstance(value, list):
        return [text for part in value for text in _texts(part)]
    return [] if value is None else [html.unescape(_TAG.sub(" ", str(value)))]


def _metadata_features(
    paths: Sequence[Path], ids: Sequence[str], fields: dict[str, list[str]], request: Request, space: Workspace
) -> Features:
    """`ids` and the values of `fields` are keys to try in turn. All `ids` end like the last. `categories` is a list."""

    def first(record: dict[str, Any], keys: Sequence[str]) -> list[str]:
        return _texts(next((record[key] for key in keys if record.get(key)), None))

    def cell(record: dict[str, Any], name: str) -> object:
        texts = first(record, fields[name])
        return list(dict.fromkeys(texts)) if name == "categories" else " ".join(texts)

    def rows() -> Iterator[tuple[object, ...] | None]:
        used = {item for (item,) in space.stream("SELECT item FROM events GROUP BY 1")}
        # Parsing is slow, and most items have no events. An id that is not plain text matches as "", and is parsed.
        id_pattern = re.compile(rf"""{ids[-1]}["']\s*:\s*(?:["']([\w:.-]+)["'])?""")
        for path in paths:
            for number, line in numbered_lines(File(path, request.encoding), space):
                found = id_pattern.findall(line)
                if found and all(found) and used.isdisjoint(found) and line.rstrip().endswith("}"):
                    yield (found[0],)
                elif (record := parse_record(line.strip())) and (token := first(record, ids)):
                    yield token[0], *(cell(record, name) for name in fields)
                elif request.skip_bad_rows:
                    yield None
                else:
                    raise malformed(f"{path}, line {number}", f"this is not one whole record with {ids[-1]}")

    return Features({name: "token_seq" if name == "categories" else "token" for name in fields}, rows())


def _amazon_category(path: Path) -> str:
    return re.sub(r"^(reviews|ratings)_|_5$", "", path.name.partition(".")[0])


def _is_amazon_metadata(file: File) -> bool:
    line = next(line.strip() for line in file.top() if line.strip())
    check_depth(file.path, 1, line)
    record = parse_record(line)
    return not {"reviewerID", "user_id"} & set(record) if record else file.path.name.lower().startswith("meta")


def _with_header(file: File) -> File:
    """The ratings of 2014 are user,item,rating,time and those of 2018 item,user,rating,time, with no header."""
    rows = [line.split(",") for line in file.top()[:200] if line.count(",") == 3 and not line.startswith("{")]
    if file.header or not rows or not re.search(r"\d", rows[0][3]):
        return file
    first, second = (sum(bool(_ASIN.fullmatch(row[column])) for row in rows) for column in (0, 1))
    if first == second:
        advice = "Name the columns: --columns user,item,rating,time."
        raise Ambiguous(f"{file.path}: cannot tell users from ASINs. {advice}")
    ids = ("item", "user") if first > second else ("user", "item")
    return File(file.path, file.encoding, (*ids, "rating", "time"), ",")


def amazon(paths: list[Path], request: Request, space: Workspace) -> Plan:
    data = [path for path in paths if path in request.sources or {".json", ".jsonl", ".csv"} & set(path.suffixes)]
    files = [File(path, request.encoding, request.header) for path in data]
    metadata = [file.path for file in files if _is_amazon_metadata(file)]
    by_category: dict[str, File] = {}
    for file in files:
        if file.path not in metadata and (other := by_category.setdefault(_amazon_category(file.path), file)) != file:
            raise Ambiguous(f"{other.path} and {file.path} are the same category, so events would count twice.")
    if not by_category:
        raise NoData("There is no file of reviews or ratings, such as reviews_Beauty_5.json.gz, among the sources.")
    several = len(by_category) > 1
    events = [EventFile(_with_header(file), domain=name if several else None) for name, file in by_category.items()]
    items = partial(_metadata_features, metadata, ["parent_asin", "asin"], _AMAZON_FIELDS, request, space)
    return Plan(events, {"item": items} if metadata else {})


def google_local(paths: list[Path], request: Request, space: Workspace) -> Plan:
    metadata = [path for path in paths if path.name.lower().startswith("meta")]
    reviews = [p for p in paths if p not in metadata and (p in request.sources or p.name.lower().startswith("review"))]
    if not reviews:
        raise NoData("There is no file of reviews, such as review-Vermont.json.gz, among the sources.")
    columns = {"item": "gmap_id", "time": "time"}
    events = [EventFile(File(path, request.encoding), columns) for path in reviews]
    items = partial(_metadata_features, metadata, ["gmap_id"], _GOOGLE_FIELDS, request, space)
    return Plan(events, {"item": items} if metadata else {}, time_format="ms")
