"""Settings in layers: overall, the model's, the data set's, then the user's."""

import copy
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from recbole_ext import registry
from recbole_ext.config import recbole_keys, schema, trust, yaml_io
from recbole_ext.config.properties import dataset_properties, model_defaults, overall, preset, undeclared_keys
from recbole_ext.config.validation import refuse, validate
from recbole_ext.errors import InputError, suggestion
from recbole_ext.progress import SILENT, Progress

Settings = dict[str, Any]
Layer = Mapping[str, Any]
CATALOGUE_KEY = "catalogue"  # In a data set's property file: where it comes from. Not a setting.


def data_folder(given: str | None) -> Path:
    return Path(given or os.environ.get("RECX_DATA_PATH") or "dataset_atomic").expanduser().absolute()


def user_layers(files: Iterable[str | Path] = (), assignments: Iterable[str] = ()) -> list[Layer]:
    """The layers that `--config` and `--set` give, weakest first."""
    return [
        *(yaml_io.read_mapping(Path(file)) for file in files),
        *map(yaml_io.parse_assignment, assignments),
    ]


def _general(model: str | None) -> Settings:
    task = registry.find(model).task if model else None
    if task == "sensing":
        return {key: value for key, value in overall().items() if key in schema.GENERAL_FOR_SENSING}
    return {key: value for key, value in overall().items() if task != "click" or key not in schema.NOT_FEDERATED}


def resolve(layers: Sequence[Layer], progress: Progress = SILENT, *, needs_model: bool = True) -> Settings:
    """Validated settings from the defaults and the user's layers, which name the model and data set."""
    named = {str(key).lower(): value for layer in layers for key, value in layer.items()}
    for key in ("model", "dataset") if needs_model else ("dataset",):
        if named.get(key) is None:
            raise InputError(f"Name a {key} with --{key}, or with `{key}:` in a --config file.")
    dataset = str(named["dataset"])
    model = registry.find(str(named["model"])).name if needs_model else None

    settings = {"model": model, "dataset": dataset} | _general(model)
    if model:
        _merge(settings, _normalised(model_defaults(model, named.get("backbone"))))
    if path := dataset_properties().get(dataset):
        _apply(settings, {k: v for k, v in yaml_io.read_mapping(path).items() if k != CATALOGUE_KEY}, SILENT)
    if model and "preset" in settings and named.get("preset"):
        _apply(settings, preset(str(named["preset"]), registry.find(model).task), SILENT)
    extra = undeclared_keys(model) if model else ()
    problems = [problem for layer in layers for problem in _apply(settings, layer, progress, extra)]
    if model and "engine" not in settings and str(named.get("engine")).lower() == "flower":
        problems.append(f"{model} is not federated, so it cannot use Flower. For several processes, use torchrun")
    settings["model"] = model
    if not model:
        del settings["model"]
    settings = validate(settings, problems)
    for key in ("text_vectors", "text_encoder", "flower_certificates"):  # A run must find them from any working folder.
        if settings.get(key) and Path(settings[key]).expanduser().exists():
            settings[key] = str(Path(settings[key]).expanduser().absolute())
    return settings | {"data_path": str(data_folder(settings["data_path"]))}


def restore(stored: Settings) -> Settings:
    """A run's stored settings, checked. A setting that is newer than the run gets its default."""
    model = str(stored.get("model"))
    trust.require(model)
    settings = _general(model)
    _merge(settings, _normalised(model_defaults(model)))
    _merge(settings, _normalised(stored))
    return validate(settings, [])


def amend(settings: Settings, layers: Sequence[Layer], allowed: Collection[str], progress: Progress) -> Settings:
    """A run's settings with some of the `allowed` keys changed."""
    amended = copy.deepcopy(settings)
    amended = validate(amended, [problem for layer in layers for problem in _apply(amended, layer, progress)])
    amended["model"] = registry.find(amended["model"]).name
    choices = ", ".join(sorted(key for key in allowed if key.partition(".")[0] in settings))
    fixed = _changed(settings, amended, {*allowed, "data_path"})
    refuse([f"{key} is fixed for this run; what can change here is {choices}" for key in fixed])
    return amended


def _changed(old: Settings, new: Settings, ignored: Collection[str], prefix: str = "") -> Iterator[str]:
    for key, value in new.items():
        if prefix + key not in ignored and value != old.get(key):
            if isinstance(value, dict) and isinstance(old.get(key), dict):
                yield from _changed(old[key], value, ignored, f"{prefix}{key}.")
            else:
                yield prefix + key


def _apply(settings: Settings, layer: Layer, progress: Progress, extra: Collection[str] = ()) -> list[str]:
    """Merge a layer's known keys into `settings`. Warn of those with no effect; return the wrong ones."""
    spelling = {key.lower(): key for key in ["model", *extra, *settings]}
    problems, known, unused = [], {}, []
    present = {str(given).lower() for given in layer}
    for given, value in layer.items():
        name = str(given).lower()
        synonym = recbole_keys.SYNONYMS.get(name, "")  # A file for several models may have both.
        if key := spelling.get(name) or (synonym not in present and spelling.get(synonym)):
            known[key] = value
        elif name in recbole_keys.OBSOLETE:
            problems.append(f"{given} is obsolete in RecBole. Write, for example, {recbole_keys.OBSOLETE[name]}")
        elif name in map(str.lower, [*schema.ALL_KEYS, *recbole_keys.all_keys()]):
            unused.append(f"{given} ({recbole_keys.REASONS[name]})" if name in recbole_keys.REASONS else given)
        else:
            hint = suggestion(name, spelling.values()) or suggestion(name, recbole_keys.all_keys())
            problems.append(f"{given} is not a setting.{hint}")
    if unused:
        progress.warn(f"These settings have no effect here: {', '.join(unused)}.")
    _merge(settings, _normalised(known))
    return problems


def _normalised(layer: Layer, kinds: Mapping[str, Any] = schema.GENERAL) -> Settings:
    """A copy with nested keys in the schema's letter case, and RecBole's short forms written out."""
    spelling = {key.lower(): key for key in kinds}
    result: Settings = {}
    for given, value in layer.items():
        key = spelling.get(str(given).lower(), given)
        if value == "None" and key != "dataset":  # RecBole reads this as Python.
            value = None
        if key == "group_by" and value is None:
            value = "none"
        if key == "clip_grad_norm" and not isinstance(value, dict):
            value = {"max_norm": value}
        if isinstance(kinds.get(key), dict):
            if key == "mode" and not isinstance(value, dict):
                value = {"valid": value, "test": value}
            if isinstance(value, dict):
                value = _normalised(value, kinds[key])
        result[key] = copy.deepcopy(value)
    return result


def _merge(base: Settings, layer: Layer) -> None:
    for key, value in layer.items():
        # A split or a threshold is one choice among several, so a new one replaces the old.
        if isinstance(value, dict) and isinstance(base.get(key), dict) and key not in ("split", "threshold"):
            _merge(base[key], value)
        else:
            base[key] = value
