"""A study's YAML file: its data sets, and its variants with their settings, files, bases and sweeps."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field, StrictBool, StrictInt, ValidationError

from recbole_ext import registry
from recbole_ext.config import yaml_io
from recbole_ext.config.kinds import ONE_OR_MORE, accepts
from recbole_ext.config.properties import files_in
from recbole_ext.config.settings import Layer, named_in
from recbole_ext.errors import BadFile, BadSetting, NotFound, OverLimit, quoted, some, suggestion
from recbole_ext.runs.folder import read_settings
from recbole_ext.studies.folder import Sweep
from recbole_ext.tasks import schema_of

MOST_RUNS = 10_000
_Names = Annotated[list[Annotated[str, Field(coerce_numbers_to_str=True)]], ONE_OR_MORE]
_Model = TypeVar("_Model", bound=BaseModel)


class StudyFile(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """The keys of the file. `named` reads `datasets` and `variants`."""

    title: str | None = None
    datasets: Any = Field(None, validation_alias=AliasChoices("datasets", "dataset"))
    variants: Any = Field(None, validation_alias=AliasChoices("variants", "models"))
    seeds: Annotated[list[StrictInt], ONE_OR_MORE] = Field([], validation_alias=AliasChoices("seeds", "seed"))
    settings: dict[Any, Any] = {}
    metric: _Names = Field([], validation_alias=AliasChoices("metric", "metrics"))
    protocol: str | None = None
    tune: StrictInt = Field(0, ge=0, le=MOST_RUNS, validation_alias=AliasChoices("tune", "trials"))
    proposed: _Names = []
    jobs: StrictInt = Field(1, ge=1, le=MOST_RUNS)
    advice: StrictBool = False


class _Special(BaseModel):
    """The keys of a variant that are no settings."""

    like: str | None = None
    config: str | None = None
    datasets: dict[Any, dict[Any, Any] | None] = {}
    sweep: dict[Any, Any] = {}
    space: dict[Any, Any] | str | None = None


def _checked(model: type[_Model], given: Layer, where: str = "") -> _Model:
    """Keys count in any letter case, and one without a value counts as absent."""
    try:
        return model.model_validate({str(key).lower(): value for key, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        text, key = problem["msg"].removeprefix("Value error, ").removeprefix("Input "), str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            hint = suggestion(key, model.model_fields) or " Settings go under `settings`."
            text = f"is not a key of a study, or is a second spelling of one.{hint}".removesuffix(".")
        raise BadFile(f"{where}`{key}` {text}{'' if text.endswith('?') else '.'}", key=key) from None


def find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    if name.lower() not in (shipped := files_in("study")):
        raise NotFound(f"There is no file or shipped study {quoted(name)}. Those are {some(shipped, 30)}.", name=name)
    return shipped[name.lower()]


def named(value: Any, key: str, source: Path) -> dict[str, dict[str, Any]]:
    """Names with their settings, from a mapping, or a list of names, of one-key mappings or of settings with `name`."""
    pairs: list[tuple[Any, Any]] = []
    own_key = "model" if key == "variants" else "dataset"
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(value, list) and isinstance(entry, dict) and (name := entry.get("name") or entry.get(own_key)):
            pairs.append((name, {setting: given for setting, given in entry.items() if setting != "name"}))
        else:
            pairs += entry.items() if isinstance(entry, dict) else [(entry, None)]
    if not pairs:
        raise BadFile(f"{source.name} names no {key}. Give them in the file, or with --{key[:-1]}.")
    seen = set()
    for name, settings in pairs:
        if not isinstance(name, str | int | float) or not str(name).strip() or not isinstance(settings or {}, dict):
            form = "a name, or a name with `key: value` settings under it"
            raise BadFile(f"{source}: each of {key} should be {form}.", path=source)
        if str(name).lower() in seen:
            raise BadFile(
                f"{source} has {quoted(name)} twice among its {key}. Name each, and put `{own_key}:` under it.",
                path=source,
            )
        seen.add(str(name).lower())
    return {str(name): settings or {} for name, settings in pairs}


def read(source: Path) -> StudyFile:
    return _checked(StudyFile, yaml_io.read_mapping(source, unique_keys=True), f"{source}: ")


@dataclass(frozen=True)
class Own:
    """Settings that are written in the study, above those of a file."""

    settings: dict[str, Any]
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


def _model(name: str, given: Layer, shared: Layer, base: Variant | None, folder: Path) -> str:
    own, file = given.get("model"), given.get("config")
    in_file = named_in([read_settings(folder / file)]) if isinstance(file, str) and not own else {}
    model = registry.find(str(own or in_file.get("model") or (base and base.model) or shared.get("model") or name)).name
    others = (entry.name.lower() for entry in registry.ALL_MODELS if entry.name != model)
    if not own and (in_file or base) and name.lower() in others:
        raise BadFile(f"It would train {model} under the name of another model. Say which with `model:`.")
    return model


def _apart(given: Layer, model: str, keys: Collection[str], folder: Path) -> tuple[Own, _Special]:
    """The settings, and the keys that mean something to the study. A user's class may have a setting of such a name."""
    found = {key: x for key, x in given.items() if str(key).lower() in keys}
    found = {key: x for key, x in found.items() if key not in schema_of(model, quick=True).defaults}
    settings, special = {key: value for key, value in given.items() if key not in found}, _checked(_Special, found)
    return Own(settings, folder / special.config if special.config else None), special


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
            raise BadSetting(f"The sweep of {key} should be a list of different values, not {quoted(values)}.")
        if str(key).lower() in ("seed", "model", "dataset"):
            raise BadSetting(f"{key} cannot be swept. List its values under `seeds`, `variants` or `datasets`.")
    if (count := math.prod(map(len, lists.values()))) > MOST_RUNS:
        raise OverLimit(
            f"The sweep has {count:,} variants, more than the limit of {MOST_RUNS:,} runs.", limit=MOST_RUNS
        )
    for point in itertools.product(*lists.values()):
        values = dict(zip(map(str, lists), point, strict=True))
        name = ", ".join([variant.name, *(f"{key}={_as_text(value)}" for key, value in values.items())])
        yield replace(variant, name=name, sweep=Sweep(name=variant.name, values=values)) if values else variant


def read_variant(
    name: str, given: Layer, shared: Layer, earlier: dict[str, Variant], datasets: Collection[str], folder: Path
) -> list[Variant]:
    """`shared` are the study's settings, and `folder` is where its paths start."""
    like = str((named := named_in([given])).get("like", ""))
    if point := next((one for one in earlier.values() if one.sweep and one.sweep["name"] == like), None):
        raise BadSetting(f"{quoted(like)} is a sweep. Name one of its variants, such as {quoted(point.name)}.")
    missing = NotFound(f"There is no earlier variant {quoted(like)} to be like.{suggestion(like, earlier)}", name=like)
    if like and like not in earlier and not named.get("model"):
        raise missing
    model = _model(name, named, named_in([shared]), earlier.get(like), folder)
    own, special = _apart(given, model, _Special.model_fields, folder)
    if special.like and like not in earlier:
        raise missing
    if special.like and special.space is not None:
        raise BadSetting(f"It takes the tuned settings of {quoted(like)}, so it cannot have a `space`.")
    if unknown := [one for one in special.datasets if str(one) not in datasets]:
        raise NotFound(f"{quoted(unknown[0])} is not among the data sets {some(datasets, 20)}.")
    by_dataset = {str(one): _apart(x or {}, model, ["config"], folder)[0] for one, x in special.datasets.items()}
    space = yaml_io.read_mapping(folder / special.space) if isinstance(special.space, str) else special.space
    variant = Variant(name, model, own, by_dataset, earlier[like] if special.like else None, space)
    return list(_expanded(variant, special.sweep | _swept(own.settings, model)))
