"""Settings in layers: overall, the model's, the data set's, then the user's."""

import copy
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from recbole_ext import registry
from recbole_ext.config import kinds, properties, yaml_io
from recbole_ext.config.kinds import Mark, fields_of
from recbole_ext.config.properties import all_keys, dataset_properties, overall, preset
from recbole_ext.config.schema import Schema, refuse, schema_of, validate
from recbole_ext.errors import InputError, suggestion
from recbole_ext.progress import SILENT, Progress
from recbole_ext.user_models import trust

Settings = dict[str, Any]  # Of any model. Code for one task reads them through that task's TypedDict.
Layer = Mapping[str, Any]
_PRIVACY_KEYS = ("noise_multiplier", "clip_update", "laplace_noise", "privacy_delta")


def data_folder(given: str | None) -> Path:
    return Path(given or os.environ.get("RECX_DATA_PATH") or "dataset_atomic").expanduser().absolute()


def user_layers(files: Iterable[str | Path] = (), assignments: Iterable[str] = ()) -> list[Layer]:
    """The layers that `--config` and `--set` give, weakest first."""
    return [*(yaml_io.read_mapping(Path(file)) for file in files), *map(yaml_io.parse_assignment, assignments)]


def resolve(layers: Sequence[Layer], progress: Progress = SILENT, schema: Schema | None = None) -> Any:
    """Validated settings from the defaults and the user's layers, which name the data set and the model.

    A command that needs no model gives its task's `schema` instead.
    """
    named = {str(key).lower(): value for layer in layers for key, value in layer.items()}
    for key in ("dataset",) if schema else ("model", "dataset"):
        if named.get(key) is None:
            raise InputError(f"Name a {key} with --{key}, or with `{key}:` in a --config file.")
    model = None if schema else registry.find(str(named["model"])).name
    schema = schema or schema_of(str(model), named.get("backbone"), quick=True)
    settings = {"model": model, "dataset": str(named["dataset"])} | _defaults(schema)
    if path := dataset_properties().get(str(named["dataset"])):
        _apply(settings, yaml_io.read_mapping(path), replace(schema, takes_any_key=False), SILENT)
    if named.get("preset") and "preset" in schema.marked(Mark.PROTOCOL):  # A user's class may have its own.
        chosen = preset(str(named["preset"]), schema.task, 1 if model == "Pop" else named.get("preset_version"))
        if model == "Pop":  # It stays a plain baseline, also under a preset that has no first version.
            chosen = {key: value for key, value in chosen.items() if key not in ("blend", "seen_offset")}
        _apply(settings, chosen, schema, SILENT)
    before, lenient = copy.deepcopy(settings), named.get("ignore_unknown_keys") is True
    problems = [problem for layer in layers for problem in _apply(settings, layer, schema, progress, lenient)]
    if model and "engine" not in schema.kinds and str(named.get("engine")).lower() == "flower":
        problems.append(f"{model} is not federated, so it cannot use Flower. For several processes, use torchrun")
    del settings["model"]
    if model:
        settings = {"model": model} | settings
        # Importing a model takes seconds, and its own defaults are valid.
        if any(kind is Any and settings.get(key) != schema.defaults.get(key) for key, kind in schema.kinds.items()):
            schema = schema_of(model, named.get("backbone"))
    changed = [key for key in settings if model and settings[key] != before.get(key)]
    settings = validate(settings, schema, problems)
    _warn_of_unused(_unread(changed, settings, schema), progress)
    for key in schema.marked(Mark.PATH):  # A run must find them from any working folder.
        if settings[key] and Path(settings[key]).expanduser().exists():
            settings[key] = str(Path(settings[key]).expanduser().absolute())
    return settings | {"data_path": str(data_folder(settings["data_path"]))}


def resolve_as_of(version: int, layers: Sequence[Layer], progress: Progress = SILENT) -> Any:
    """For a study or a search that began under an earlier `SETTINGS_VERSION`. Its runs must all behave alike."""
    settings = resolve(layers, progress)
    old = schema_of(settings["model"]).old_behaviour(version) if version < kinds.SETTINGS_VERSION else {}
    return resolve([old, *layers]) if old else settings


def restore(stored: Settings) -> Any:
    """A run's stored settings, checked. A setting that is newer than the run gets its old behaviour."""
    trust.require(model := str(stored.get("model")))
    schema = schema_of(model)
    settings = _defaults(schema)
    _merge(settings, schema.old_behaviour(0))
    _merge(settings, _normalised(stored, schema.kinds))
    return validate(settings, schema, [])


def amend(settings: Layer, layers: Sequence[Layer], changeable: Mark, progress: Progress) -> Any:
    """A run's settings, with changes to keys that have the mark `changeable`."""
    amended, schema = copy.deepcopy(dict(settings)), schema_of(settings["model"])
    lenient = any(layer.get("ignore_unknown_keys") is True for layer in [settings, *layers])
    problems = [problem for layer in layers for problem in _apply(amended, layer, schema, progress, lenient)]
    amended, allowed = validate(amended, schema, problems), schema.marked(changeable)
    amended["model"] = registry.find(amended["model"]).name
    fixed = _changed(settings, amended, {*allowed, "data_path"})
    refuse([f"{key} is fixed for this run; what can change here is {', '.join(sorted(allowed))}" for key in fixed])
    return amended


def _defaults(schema: Schema) -> Settings:
    settings = _normalised({key: value for key, value in overall().items() if key in schema.defaults}, schema.kinds)
    _merge(settings, _normalised(schema.defaults, schema.kinds))
    return settings


def _changed(old: Layer, new: Settings, ignored: Collection[str], prefix: str = "") -> Iterator[str]:
    for key, value in new.items():
        if prefix + key not in ignored and value != old.get(key):
            if isinstance(value, dict) and isinstance(old.get(key), dict):
                yield from _changed(old[key], value, ignored, f"{prefix}{key}.")
            else:
                yield prefix + key


def _unread(keys: Iterable[str], settings: Settings, schema: Schema) -> list[str]:
    """Those of the keys that another setting turns off, each with the reason."""
    reasons = {
        key: " and ".join(f"{other} is {json.dumps(value)}".replace('"', "") for other, value in obstacles.items())
        for key in keys
        if (obstacles := schema.obstacles(key, settings))
    }
    return [f"{key} ({reason})" for key, reason in reasons.items()]


def _warn_of_unused(keys: Sequence[str], progress: Progress) -> None:
    if keys:
        progress.warn(f"These settings have no effect here: {', '.join(keys)}.")


def _apply(settings: Settings, layer: Layer, schema: Schema, progress: Progress, lenient: bool = False) -> list[str]:
    """Merge a layer's known keys into `settings`. Warn of those with no effect; return the wrong ones."""
    spelling = {key.lower(): key for key in [*schema.kinds, *settings]}
    problems, known, unused, unknown = [], {}, [], []
    present = {str(given).lower() for given in layer}
    for given, value in layer.items():
        name, value = str(given).lower(), str(value) if isinstance(value, Path) else value
        synonym = properties.SYNONYMS.get(name, "")  # A file for several models may have both.
        if given in schema.kinds:
            known[given] = value
        elif key := spelling.get(name) or (synonym not in present and spelling.get(synonym)):
            known[key] = value
        elif name in properties.OBSOLETE:
            problems.append(f"{given} is obsolete in RecBole. Write, for example, {properties.OBSOLETE[name]}")
        elif name in _PRIVACY_KEYS and value:
            problems.append(f"{given} cannot be honoured: this model does not clip its updates or add noise")
        elif schema.takes_any_key:
            known[str(given)] = value
        elif name in all_keys():
            unused.append(f"{given} ({properties.REASONS[name]})" if name in properties.REASONS else given)
        elif lenient:
            unknown.append(str(given))
        else:
            hint = suggestion(name, spelling.values()) or suggestion(name, all_keys())
            problems.append(f"{given} is not a setting.{hint} --ignore-unknown-keys goes on without it")
    if unknown:
        progress.warn(f"These keys are not settings, and are ignored: {', '.join(unknown)}.")
    _warn_of_unused(unused, progress)
    _merge(settings, _normalised(known, schema.kinds))
    return problems


def _normalised(layer: Layer, fields: Mapping[str, Any]) -> Settings:
    """A copy with nested keys in the schema's letter case, and RecBole's short forms written out."""
    spelling = {key.lower(): key for key in fields}
    result: Settings = {}
    for given, value in layer.items():
        key = spelling.get(str(given).lower(), given)
        if value == "None" and key != "dataset":  # RecBole reads this as Python.
            value = None
        if key == "device" and str(value).lower() == "cuda:0":
            value = "cuda"
        if key == "group_by" and value is None:
            value = "none"
        if key == "clip_grad_norm" and not isinstance(value, dict):
            value = {"max_norm": value}
        if group := fields_of(fields.get(key)):
            if key == "mode" and not isinstance(value, dict):
                value = {"valid": value, "test": value}
            if isinstance(value, dict):
                value = _normalised(value, group)
        result[key] = copy.deepcopy(value)
    return result


def _merge(base: Settings, layer: Layer) -> None:
    for key, value in layer.items():
        # A split or a threshold is one choice among several, so a new one replaces the old.
        if isinstance(value, dict) and isinstance(base.get(key), dict) and key not in ("split", "threshold"):
            _merge(base[key], value)
        else:
            base[key] = value
