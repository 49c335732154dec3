"""A study's YAML file: its data sets, and its variants with their settings, files, bases and sweeps."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recbole_ext import registry
from recbole_ext.config import yaml_io
from recbole_ext.config.kinds import accepts
from recbole_ext.config.properties import model_defaults, study_files
from recbole_ext.config.schema import schema_of
from recbole_ext.config.settings import Layer
from recbole_ext.errors import InputError, quoted, some, suggestion
from recbole_ext.studies.folder import Sweep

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
_VARIANT_KEYS: dict[str, Any] = {"like": str, "config": str, "datasets": dict, "sweep": dict, "space": dict | str}
_EXAMPLES = {
    "like": "the name of an earlier variant",
    "config": "the path of a YAML file",
    "datasets": "names of data sets with settings under them",
    "sweep": "settings with a list of values for each",
    "space": "a search space, or the path of a file with one",
}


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


@dataclass(frozen=True)
class Own:
    """Settings that are written in the study, above those of a file."""

    settings: Layer
    file: Path | None = None


@dataclass(frozen=True)
class Variant:
    """One row of a study's tables."""

    name: str
    model: str
    own: Own
    by_dataset: dict[str, Own]
    base: "Variant | None" = None
    space: Layer | None = None
    sweep: Sweep | None = None

    def parts(self, names: Collection[str]) -> list[Own]:
        """Its own settings on the data set that has these names, weakest first."""
        swept = [Own(self.sweep["values"])] if self.sweep else []
        return [self.own, *(self.by_dataset[name] for name in dict.fromkeys(names) if name in self.by_dataset), *swept]


def _value(settings: Layer, key: str) -> Any:
    return next((value for name, value in settings.items() if str(name).lower() == key), None)


def _model(name: str, given: Layer, shared: Layer, base: Variant | None, folder: Path) -> str:
    file = _value(given, "config")
    in_file = yaml_io.read_mapping(folder / file) if isinstance(file, str) and not _value(given, "model") else {}
    chosen = _value(given, "model") or _value(in_file, "model") or (base and base.model) or _value(shared, "model")
    model = registry.find(str(chosen or name)).name
    if (
        not _value(given, "model")
        and (in_file or base)
        and name.lower() != model.lower()
        and name.lower() in (entry.name.lower() for entry in registry.ALL_MODELS)
    ):
        raise InputError(f"It would train {model} under the name of another model. Say which with `model:`.")
    return model


def _apart(given: Layer, model: str, keys: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, and the keys that mean something to the study. A user's class may have a setting of such a name."""
    special = {str(key).lower(): key for key in given if str(key).lower() in keys and key not in model_defaults(model)}
    for name, key in special.items():
        if not isinstance(given[key], _VARIANT_KEYS[name]):
            raise InputError(f"`{name}` should be {_EXAMPLES[name]}.")
    settings = {key: value for key, value in given.items() if key not in special.values()}
    return settings, {name: given[key] for name, key in special.items()}


def _by_dataset(given: Layer, model: str, datasets: Collection[str], folder: Path) -> Iterator[tuple[str, Own]]:
    for name, own in given.items():
        if str(name) not in datasets:
            raise InputError(f"{quoted(name)} is not among the data sets {some(datasets, 20)}.")
        if not isinstance(own or {}, dict):
            raise InputError(f"`datasets` should be {_EXAMPLES['datasets']}.")
        settings, special = _apart(own or {}, model, ["config"])
        yield str(name), Own(settings, folder / special["config"] if special else None)


def _swept(settings: dict[str, Any], model: str) -> dict[str, Any]:
    """Takes out the lists that were given to settings which cannot be lists."""
    lists = [key for key, value in settings.items() if isinstance(value, list)]
    kinds = {key.lower(): kind for key, kind in schema_of(model).kinds.items()} if lists else {}
    chosen = [key for key in lists if not accepts(kinds.get(str(key).lower(), Any), settings[key])]
    return {key: settings.pop(key) for key in chosen}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else yaml_io.dump_inline(value)


def _expanded(variant: Variant, lists: Layer) -> Iterator[Variant]:
    """One variant for each combination of the values."""
    for key, values in lists.items():
        if not isinstance(values, list) or not values or len(set(map(_as_text, values))) < len(values):
            raise InputError(f"The sweep of {key} should be a list of different values, not {quoted(values)}.")
        if str(key).lower() in ("seed", "model", "dataset"):
            raise InputError(f"{key} cannot be swept. List its values under `seeds`, `variants` or `datasets`.")
    if (count := math.prod(map(len, lists.values()))) > MOST_RUNS:
        raise InputError(f"The sweep has {count:,} variants, more than the limit of {MOST_RUNS:,} runs.")
    for point in itertools.product(*lists.values()):
        values = dict(zip(map(str, lists), point, strict=True))
        name = ", ".join([variant.name, *(f"{key}={_as_text(value)}" for key, value in values.items())])
        yield replace(variant, name=name, sweep=Sweep(name=variant.name, values=values)) if values else variant


def read_variant(
    name: str, given: Layer, shared: Layer, earlier: dict[str, Variant], datasets: Collection[str], folder: Path
) -> list[Variant]:
    """`shared` are the study's settings, and `folder` is where its paths start."""
    like = _value(given, "like")
    base = earlier.get(like) if isinstance(like, str) else None
    if point := next((one for one in earlier.values() if one.sweep and one.sweep["name"] == like), None):
        raise InputError(f"{quoted(like)} is a sweep. Name one of its variants, such as {quoted(point.name)}.")
    if isinstance(like, str) and not base and not _value(given, "model"):
        raise InputError(f"There is no earlier variant {quoted(like)} to be like.{suggestion(like, earlier)}")
    model = _model(name, given, shared, base, folder)
    settings, special = _apart(given, model, _VARIANT_KEYS)
    if "like" in special and not base:
        raise InputError(f"There is no earlier variant {quoted(like)} to be like.{suggestion(like, earlier)}")
    base, space = base if "like" in special else None, special.get("space")
    if base and space is not None:
        raise InputError(f"It takes the tuned settings of {quoted(base.name)}, so it cannot have a `space`.")
    lists = special.get("sweep", {}) | _swept(settings, model)
    by_dataset = dict(_by_dataset(special.get("datasets", {}), model, datasets, folder))
    own = Own(settings, folder / special["config"] if "config" in special else None)
    space = yaml_io.read_mapping(folder / space) if isinstance(space, str) else space
    return list(_expanded(Variant(name, model, own, by_dataset, base, space), lists))
