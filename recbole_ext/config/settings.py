"""Settings in layers: the model's defaults, the data set's and its kind's, a preset, and then the user's."""

import copy
import functools
import json
import operator
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from recbole_ext.config import properties
from recbole_ext.config.kinds import AUTO, OR_AUTO, Mark, Shorthand, fields_of, marks_of
from recbole_ext.config.schema import Schema, refuse, validate
from recbole_ext.errors import BadSetting, suggestion
from recbole_ext.progress import SILENT, Progress

Settings = dict[str, Any]  # Of any model. Code for one task reads them through that task's TypedDict.
Layer = Mapping[str, Any]


class Pinned(dict[str, Any]):
    """A layer of defaults that a study or a search keeps, so that all its runs behave alike.

    It applies where the settings have the values in `when`, in which "*" stands for any value. If `when` names a
    preset, the layer takes that preset's place.
    """

    def __init__(self, when: Layer, settings: Layer) -> None:
        super().__init__()
        self.when, self.settings = when, settings

    def applies(self, values: Layer) -> bool:
        named = named_in([values])
        return all(key in named and str(x).lower() in ("*", str(named[key]).lower()) for key, x in self.when.items())


class Strict(Progress):
    """Refuses a setting that has no effect, if it is in one of the layers that the user has `typed`.

    A file's unused keys get only a warning, because one file often serves several models.
    """

    def __init__(self, progress: Progress, typed: Iterable[Layer], others: Iterable[Layer] = ()) -> None:
        self.note, self.warn = progress.note, progress.warn  # type: ignore[method-assign]
        self.step, self.task = progress.step, progress.task  # type: ignore[method-assign]
        lenient = named_in([*others, *typed]).get("ignore_unknown_keys") is True
        self._typed = set() if lenient else {*named_in(typed)}
        self._typed |= {properties.read("recbole_keys")["synonyms"].get(key, key) for key in self._typed}

    def unused(self, keys: Collection[str], text: str) -> None:
        if typed := [key for key in keys if key.lower() in self._typed]:
            raise BadSetting(text, f"Leave out {', '.join(typed)}, or give --ignore-unknown-keys.", unused=typed)
        self.warn(text)


def data_folder(given: str | None) -> Path:
    return Path(given or os.environ.get("RECX_DATA_PATH") or "dataset_atomic").expanduser().absolute()


def named_in(layers: Iterable[Layer]) -> Settings:
    """The last value that the layers give to each key, by the key in lower case."""
    return {str(key).lower(): value for layer in layers for key, value in layer.items()}


def required(named: Layer, key: str) -> str:
    if named.get(key) is None:
        raise BadSetting(f"Name a {key} with --{key}, or with `{key}:` in a --config file.", invalid=[key])
    return str(named[key])


def _defaults(schema: Schema) -> Settings:
    settings: Settings = {}
    _merge(settings, {key: x for key, x in properties.read("overall").items() if key in schema.defaults}, schema.kinds)
    _merge(settings, schema.defaults, schema.kinds)
    return settings


def _below_user(schema: Schema, named: Layer, pins: Sequence[Pinned]) -> Settings:
    """What the user's layers are applied to. Of the layers that make it, a model takes only the keys that it has."""
    dataset = required(named, "dataset")
    settings = {"model": schema.model, "dataset": dataset} | _defaults(schema)
    pins = [pin for pin in pins if pin.applies({**settings, **named, "model": schema.model})]
    layers = [properties.read(f"dataset/{dataset}") if dataset in properties.files_in("dataset") else {}]
    layers += [dict(pin.settings) for pin in pins if "preset" not in pin.when]
    layers.append(schema.for_data(named_in([*layers, named])))
    for layer in layers:
        _apply(settings, layer, replace(schema, takes_any_key=False), SILENT)
    if named.get("preset") and "preset" in schema.marked(Mark.PROTOCOL):  # A user's class may have its own.
        presets = [schema.preset(str(named["preset"])), *(pin.settings for pin in pins if "preset" in pin.when)]
        _apply(settings, presets[-1], schema, SILENT)
    return settings


def layered(layers: Sequence[Layer], schema: Schema, progress: Progress) -> Any:
    """Validated settings from the defaults and the user's layers, which name the data set."""
    named, pins = named_in(layers), [layer for layer in layers if isinstance(layer, Pinned)]
    settings = _below_user(schema, named, pins)
    before, lenient = copy.deepcopy(settings), named.get("ignore_unknown_keys") is True
    spent = {key for pin in pins for key in pin.when} - {*named_in([schema.kinds])} - properties.all_keys()
    layers = [{key: value for key, value in layer.items() if key not in spent} for layer in layers]
    unknown = {key: x for layer in layers for key, x in _apply(settings, layer, schema, progress, lenient).items()}
    del settings["model"]
    if schema.model:
        settings = {"model": schema.model} | settings
        # Importing a model takes seconds, and its own defaults are valid.
        untyped = (key for key, kind in schema.kinds.items() if kind is Any)
        if schema.in_full and any(settings.get(key) != schema.defaults.get(key) for key in untyped):
            schema = schema.in_full()
    changed = [key for key in settings if schema.model and settings[key] != before.get(key)]
    changed = [key for key in changed if (before.get(key), settings[key]) != (AUTO, False)]  # As a run stores it.
    settings = validate(settings, schema, unknown)
    _report_unused(_unread(changed, settings, schema), progress)
    for key in schema.marked(Mark.PATH):  # A run must find them from any working folder.
        if settings[key] and Path(settings[key]).expanduser().exists():
            settings[key] = str(Path(settings[key]).expanduser().absolute())
    return settings | {"data_path": str(data_folder(settings["data_path"]))}


def restored(stored: Layer, schema: Schema) -> Any:
    """A run's stored settings, checked. They keep any key that its model no longer declares."""
    settings = _defaults(schema)
    _merge(settings, stored, schema.kinds)
    return validate(settings, schema, {})


def amended(settings: Layer, layers: Sequence[Layer], schema: Schema, changeable: Mark, progress: Progress) -> Any:
    """A run's settings, with changes to keys that have the mark `changeable`."""
    result, allowed = copy.deepcopy(dict(settings)), schema.marked(changeable)
    lenient = any(layer.get("ignore_unknown_keys") is True for layer in [settings, *layers])
    unknown = {key: x for layer in layers for key, x in _apply(result, layer, schema, progress, lenient).items()}
    result = keeping_choices(validate(result, schema, unknown), settings, schema)
    fixed, choices = list(_changed(settings, result, {*allowed, "data_path"})), ", ".join(sorted(allowed))
    refuse([f"{key} is fixed for this run; what can change here is {choices}" for key in fixed], fixed=fixed)
    return result


def _at(settings: Layer, key: str) -> Any:
    return functools.reduce(operator.getitem, key.split("."), settings)


def open_choices(settings: Layer, schema: Schema) -> list[str]:
    """The keys that are `auto`, and that a new run gives a value. A key within a group is dotted."""
    return [key for key in schema.marked(OR_AUTO) if key.partition(".")[0] in settings and _at(settings, key) == AUTO]


def with_values(settings: Layer, values: Layer) -> Any:
    """A copy with these values for some dotted keys."""
    result = copy.deepcopy(dict(settings))
    for key, value in values.items():
        group, _, last = key.rpartition(".")
        (_at(result, group) if group else result)[last] = value
    return result


def keeping_choices(settings: Layer, stored: Layer, schema: Schema) -> Any:
    """For a run that exists, `auto` stands for the value that it has."""
    return with_values(settings, {key: _at(stored, key) for key in open_choices(settings, schema)})


def _changed(old: Layer, new: Settings, ignored: Collection[str], prefix: str = "") -> Iterator[str]:
    for key, value in new.items():
        if prefix + key not in ignored and value != old.get(key):
            if isinstance(value, dict) and isinstance(old.get(key), dict):
                yield from _changed(old[key], value, ignored, f"{prefix}{key}.")
            else:
                yield prefix + key


def _unread(keys: Iterable[str], settings: Settings, schema: Schema) -> dict[str, str]:
    """Those of the keys that another setting turns off, each with the reason."""
    reasons = {
        key: " and ".join(f"{other} is {json.dumps(value)}".replace('"', "") for other, value in obstacles.items())
        for key in keys
        if (obstacles := schema.obstacles(key, settings))
    }
    return reasons


def _report_unused(reasons: Mapping[str, str | None], progress: Progress) -> None:
    if listed := ", ".join(f"{key} ({reason})" if reason else key for key, reason in reasons.items()):
        progress.unused(reasons, f"These settings have no effect here: {listed}.")


def _apply(settings: Settings, layer: Layer, schema: Schema, progress: Progress, lenient: bool = False) -> Settings:
    """Merge a layer's known keys into `settings`. Warn of those with no effect; return a complaint for each other."""
    spelling, theirs = {key.lower(): key for key in [*schema.kinds, *settings]}, properties.read("recbole_keys")
    problems, known, unused, ignored, present = {}, {}, {}, [], named_in([layer])
    for given, value in layer.items():
        name, value = str(given).lower(), str(value) if isinstance(value, Path) else value
        synonym = theirs["synonyms"].get(name, "")  # A file for several models may have both.
        if given in schema.kinds:
            known[given] = value
        elif key := spelling.get(name) or (synonym not in present and spelling.get(synonym)):
            known[key] = value
        elif name in theirs["obsolete"]:
            problems[given] = f"{given} is obsolete in RecBole. Write, for example, {theirs['obsolete'][name]}"
        elif reason := schema.refusal(name, value):
            problems[given] = reason
        elif schema.takes_any_key:
            known[str(given)] = value
        elif name in properties.all_keys():
            unused[str(given)] = theirs["unused"].get(name)
        elif lenient:
            ignored.append(str(given))
        else:
            hint = suggestion(name, spelling.values()) or suggestion(name, properties.all_keys())
            problems[given] = f"{given} is not a setting.{hint} --ignore-unknown-keys goes on without it"
    if ignored:
        progress.warn(f"These keys are not settings, and are ignored: {', '.join(ignored)}.")
    _report_unused(unused, progress)
    _merge(settings, known, schema.kinds)
    return problems


def _merge(base: Settings, layer: Layer, kinds: Mapping[str, Any]) -> None:
    """Keys get the letter case that `kinds` has, and short forms are written out."""
    spelling = {key.lower(): key for key in kinds}
    for given, value in layer.items():
        key = spelling.get(str(given).lower(), given)
        marks = marks_of(kinds.get(key))
        if value == "None" and kinds and key != "dataset":  # RecBole reads this as Python.
            value = None
        for mark in marks:
            if isinstance(mark, Shorthand) and not isinstance(value, dict):
                value = dict.fromkeys(mark.keys, value)
        if isinstance(value, dict):
            if Mark.CHOICE in marks or not isinstance(base.get(key), dict):
                base[key] = {}
            _merge(base[key], value, fields_of(kinds.get(key)))
        else:
            base[key] = copy.deepcopy(value)
