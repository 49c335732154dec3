"""Amazon reviews of 2014, 2018 and 2023: reviews or ratings, and metadata."""

import re
from functools import partial
from pathlib import Path

from recbole_ext.converters.json_lines import check_depth, parse_record
from recbole_ext.converters.metadata import metadata_features
from recbole_ext.converters.plan import EventFile, Plan
from recbole_ext.converters.request import Request
from recbole_ext.converters.table_base import File
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError

_ASIN = re.compile(r'"?(B[0-9A-Z]{9}|\d{9}[\dX])"?')
_FIELDS = {
    "title": ["title"],
    "categories": ["categories", "category"],
    "brand": ["brand", "store"],
    "description": ["description"],
}


def _category(path: Path) -> str:
    return re.sub(r"^(reviews|ratings)_|_5$", "", path.name.partition(".")[0])


def _is_metadata(file: File) -> bool:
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
        raise InputError(
            f"{file.path}: cannot tell users from ASINs. Name the columns: --columns user,item,rating,time."
        )
    ids = ("item", "user") if first > second else ("user", "item")
    return File(file.path, file.encoding, (*ids, "rating", "time"), ",")


def plan(paths: list[Path], request: Request, space: Workspace) -> Plan:
    data = [path for path in paths if path in request.sources or {".json", ".jsonl", ".csv"} & set(path.suffixes)]
    files = [File(path, request.encoding or "utf-8", request.header) for path in data]
    metadata = [file.path for file in files if _is_metadata(file)]
    by_category: dict[str, File] = {}
    for file in files:
        if file.path not in metadata and (other := by_category.setdefault(_category(file.path), file)) != file:
            raise InputError(f"{other.path} and {file.path} are the same category, so events would count twice.")
    if not by_category:
        raise InputError("There is no file of reviews or ratings, such as reviews_Beauty_5.json.gz, among the sources.")
    several = len(by_category) > 1
    events = [EventFile(_with_header(file), domain=name if several else None) for name, file in by_category.items()]
    items = partial(metadata_features, metadata, ["parent_asin", "asin"], _FIELDS, request, space)
    return Plan(events, {"item": items} if metadata else {})
