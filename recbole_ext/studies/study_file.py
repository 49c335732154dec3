"""Reads a study's YAML file."""

from pathlib import Path
from typing import Any

from recbole_ext.config import yaml_io
from recbole_ext.config.properties import study_files
from recbole_ext.errors import InputError, quoted, some, suggestion

MOST_RUNS = 10_000
_KEYS = (
    "title",
    "datasets",
    "variants",
    "seeds",
    "settings",
    "metric",
    "protocol",
    "tune",
    "proposed",
    "jobs",
    "advice",
)
_SYNONYMS = {"dataset": "datasets", "models": "variants", "seed": "seeds", "metrics": "metric", "trials": "tune"}


def find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if name.lower() not in (shipped := study_files()):
        raise InputError(f"There is no file or shipped study {quoted(name)}. Those are {some(shipped, 30)}.")
    return shipped[name.lower()]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def named(value: Any, key: str, source: Path) -> dict[str, dict[str, Any]]:
    """Names with their settings, from a mapping, or a list of names, of one-key mappings or of settings with `name`."""
    pairs: list[tuple[Any, Any]] = []
    own_key = "model" if key == "variants" else "dataset"
    for entry in listed(value):
        if isinstance(value, list) and isinstance(entry, dict) and (name := entry.get("name") or entry.get(own_key)):
            pairs.append((name, {setting: given for setting, given in entry.items() if setting != "name"}))
        else:
            pairs += entry.items() if isinstance(entry, dict) else [(entry, None)]
    if not pairs:
        raise InputError(f"{source.name} names no {key}. Give them in the file, or with --{key[:-1]}.")
    seen = set()
    for name, settings in pairs:
        if not isinstance(name, str | int | float) or not str(name).strip() or not isinstance(settings or {}, dict):
            form = "a name, or a name with `key: value` settings under it"
            raise InputError(f"{source}: each of {key} should be {form}.")
        if str(name).lower() in seen:
            raise InputError(
                f"{source} has {quoted(name)} twice among its {key}. Name each, and put `{own_key}:` under it."
            )
        seen.add(str(name).lower())
    return {str(name): settings or {} for name, settings in pairs}


def read(source: Path) -> dict[str, Any]:
    study: dict[str, Any] = {}
    for given, value in yaml_io.read_mapping(source, unique_keys=True).items():
        if (key := _SYNONYMS.get(str(given).lower(), str(given).lower())) in study:
            raise InputError(f"{source} has `{key}` twice, under two spellings. Keep one.")
        study[key] = value
    if unknown := sorted(study.keys() - _KEYS):
        hint = suggestion(unknown[0], _KEYS) or " Settings go under `settings`."
        raise InputError(f"{source}: {quoted(unknown[0])} is not a key of a study.{hint}")
    if not isinstance(study.get("settings") or {}, dict):
        raise InputError(f"{source}: `settings` should have `key: value` lines.")
    for key, least in {"tune": 0, "jobs": 1}.items():
        if type(study.get(key, least)) is not int or not least <= study.get(key, least) <= MOST_RUNS:
            raise InputError(f"{source}: `{key}` should be a whole number from {least} to {MOST_RUNS:,}.")
    if not isinstance(study.get("advice", False), bool):
        raise InputError(f"{source}: `advice` should be true or false.")
    return study
