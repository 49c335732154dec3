"""The public logs of films and short videos: MovieLens, KuaiRand and KuaiSAR."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from recbole_ext.convert.events.side_tables import table_features
from recbole_ext.convert.request import EventFile, Features, Plan, Request
from recbole_ext.errors import Ambiguous, BadFile, NoData, some
from recbole_ext.io.table_base import File
from recbole_ext.io.workspace import Workspace

# The columns of u.item's genre flags.
_GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary", "Drama"),
    *("Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller", "War", "Western"),
)
_RATINGS = ("user_id", "item_id", "rating", "timestamp")
# From file name to what it holds, its separator, and its columns if it has no header.
_FILES: dict[str, tuple[str, str | None, tuple[str, ...]]] = {
    "u.data": ("events", "\t", _RATINGS),
    "u.item": ("item", "|", ("item_id", "title", "", "", "", *_GENRES)),
    "u.user": ("user", "|", ("user_id", "age", "gender", "occupation", "zip_code")),
    "ratings.dat": ("events", "::", _RATINGS),
    "movies.dat": ("item", "::", ("item_id", "title", "genres")),
    "users.dat": ("user", "::", ("user_id", "gender", "age", "occupation", "zip_code")),
    "ratings.csv": ("events", None, ()),
    "movies.csv": ("item", None, ()),
}
# By format, a test of a file's name. Only these are unpacked: KuaiRand-1K also holds 3 GB of statistics.
FILES_READ: dict[str, Callable[[str], object]] = {
    "movielens": lambda name: name.lower().removesuffix(".gz") in (*_FILES, "tags.dat"),
    "kuairand": lambda name: name.lower().startswith(("log_standard", "video_features_basic", "user_features")),
    "kuaisar": lambda name: name.lower().startswith(("rec_inter", "src_inter", "item_features", "user_features")),
}


def _movies(file: File, side: str, request: Request, space: Workspace) -> Features:
    def rows() -> Iterator[tuple[object, ...] | None]:
        row: Any
        for row in table_features(file, side, request, space).rows:
            if row is not None:
                token, title, *rest = row
                flagged = [genre for genre, flag in zip(_GENRES, rest, strict=False) if flag == "1"]
                genres = [g for g in rest[0] if g != "(no genres listed)"] if isinstance(rest[0], list) else flagged
                dated = re.fullmatch(r"(.*) \((\d{4})\)", (title or "").strip())
                row = (token, *(dated.groups() if dated else (title, None)), genres)
            yield row

    return Features({"title": "token", "release_year": "token", "categories": "token_seq"}, rows())


def movielens(paths: list[Path], request: Request, space: Workspace) -> Plan:
    files: dict[str, File] = {}
    # 100k and 1M are Latin-1. 10M, which alone has tags.dat, and the CSV releases are UTF-8.
    tagged = any(path.with_name("tags.dat").exists() for path in paths)
    for path in paths:
        name = path.name.lower().removesuffix(".gz")
        if name in _FILES:
            kind, separator, header = _FILES[name]
            if kind in files:
                raise Ambiguous(f"{files[kind].path} and {path} belong to two releases. Convert one at a time.")
            encoding = request.encoding or ("latin-1" if header and not tagged else "utf-8")
            files[kind] = File(path, encoding, header, separator)
        elif path in request.sources:
            raise BadFile(
                f"{path} is none of MovieLens's files: {some(_FILES, 8)}. Try `recx convert table`.", path=path
            )
    if "events" not in files:
        raise NoData("There is no u.data, ratings.dat or ratings.csv among the sources.")
    sides = {"item": _movies, "user": table_features}
    features = {side: partial(read, files[side], side, request, space) for side, read in sides.items() if side in files}
    return Plan([EventFile(files["events"])], features, time_format="s")


def _starting(prefix: str, paths: list[Path], request: Request) -> list[File]:
    return [File(path, request.encoding) for path in paths if path.name.lower().startswith(prefix)]


def _kuaishou(events: list[EventFile], item_prefix: str, paths: list[Path], request: Request, space: Workspace) -> Plan:
    sides = {"item": _starting(item_prefix, paths, request), "user": _starting("user_features", paths, request)}
    features = {side: partial(table_features, files[0], side, request, space) for side, files in sides.items() if files}
    return Plan(events, features, time_format="ms")


def kuairand(paths: list[Path], request: Request, space: Workspace) -> Plan:
    """The randomly served log is an experiment, not what users were recommended, so it is read only if named."""
    logs = _starting("log_standard", paths, request)
    logs += [file for file in _starting("log_random", paths, request) if file.path in request.sources]
    if not logs:
        raise NoData("There is no log_standard_*.csv among the sources.")
    events = [EventFile(file, {"item": "video_id", "time": "time_ms", "label": "is_click"}) for file in logs]
    return _kuaishou(events, "video_features_basic", paths, request, space)


def kuaisar(paths: list[Path], request: Request, space: Workspace) -> Plan:
    """With both logs, `recommendation` and `search` are two domains."""
    served, searched = _starting("rec_inter", paths, request), _starting("src_inter", paths, request)
    if not served + searched:
        raise NoData("There is no rec_inter.csv or src_inter.csv among the sources.")
    domains = ("recommendation", "search") if served and searched else (None, None)
    search = {"time": "search_session_timestamp", "label": "click_cnt"}
    events = [EventFile(file, {"time": "timestamp", "label": "click"}, domains[0]) for file in served]
    events += [EventFile(file, search, domains[1], label_is_count=True) for file in searched]
    return _kuaishou(events, "item_features", paths, request, space)
