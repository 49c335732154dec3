"""KuaiRand and KuaiSAR. Both log every item shown, with `label` 1 where it was clicked."""

from functools import partial
from pathlib import Path

from recbole_ext.converters.features import table_features
from recbole_ext.converters.plan import EventFile, Plan
from recbole_ext.converters.request import Request
from recbole_ext.converters.table_base import File
from recbole_ext.converters.workspace import Workspace
from recbole_ext.errors import InputError


def _starting(prefix: str, paths: list[Path], request: Request) -> list[File]:
    return [File(path, request.encoding or "utf-8") for path in paths if path.name.lower().startswith(prefix)]


def _plan(events: list[EventFile], item_prefix: str, paths: list[Path], request: Request, space: Workspace) -> Plan:
    sides = {"item": _starting(item_prefix, paths, request), "user": _starting("user_features", paths, request)}
    features = {side: partial(table_features, files[0], side, request, space) for side, files in sides.items() if files}
    return Plan(events, features, time_format="ms")


def kuairand(paths: list[Path], request: Request, space: Workspace) -> Plan:
    """The randomly served log is an experiment, not what users were recommended, so it is read only if named."""
    logs = _starting("log_standard", paths, request)
    logs += [file for file in _starting("log_random", paths, request) if file.path in request.sources]
    if not logs:
        raise InputError("There is no log_standard_*.csv among the sources.")
    events = [EventFile(file, {"item": "video_id", "time": "time_ms", "label": "is_click"}) for file in logs]
    return _plan(events, "video_features_basic", paths, request, space)


def kuaisar(paths: list[Path], request: Request, space: Workspace) -> Plan:
    """With both logs, `recommendation` and `search` are two domains."""
    served, searched = _starting("rec_inter", paths, request), _starting("src_inter", paths, request)
    if not served + searched:
        raise InputError("There is no rec_inter.csv or src_inter.csv among the sources.")
    domains = ("recommendation", "search") if served and searched else (None, None)
    search = {"time": "search_session_timestamp", "label": "click_cnt"}
    events = [EventFile(file, {"time": "timestamp", "label": "click"}, domains[0]) for file in served]
    events += [EventFile(file, search, domains[1], label_is_count=True) for file in searched]
    return _plan(events, "item_features", paths, request, space)
