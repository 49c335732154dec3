"""Search spaces: a list of choices, or `low` and `high` with an optional `log` or `step`, for each setting."""

import itertools
import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from recbole_ext import registry
from recbole_ext.config import properties
from recbole_ext.config.kinds import Mark
from recbole_ext.config.settings import Layer, Settings, named_in
from recbole_ext.errors import BadModel, BadSetting, InputError, quoted, suggestion
from recbole_ext.tasks import resolve, schema_of, task_of, users_classes
from recbole_ext.user_models import importing

Space = dict[str, BaseDistribution]
_MOST_VALUES, _RANDOM_DRAWS = 5000, 100


class NothingToSearch(InputError):
    """The model has no setting left to tune."""


def _rounded(value: Any, kind: BaseDistribution) -> Any:
    return min(max(float(f"{value:.3g}"), kind.low), kind.high) if isinstance(kind, FloatDistribution) else value


def as_given(trial: Any) -> dict[str, Any]:
    """A trial's settings. A number drawn from a range is rounded to three significant digits, within that range."""
    return {key: _rounded(value, trial.distributions[key]) for key, value in trial.params.items()}


def _values(kind: Any) -> list[Any]:
    """One value for each setting that the distribution can give. A wide range is thinned out."""
    if isinstance(kind, CategoricalDistribution):
        return list(kind.choices)
    values = (np.geomspace if kind.log else np.linspace)(kind.low, kind.high, _MOST_VALUES)
    if kind.step:
        values = kind.low + np.round((values - kind.low) / kind.step) * kind.step
    values = values.clip(kind.low, kind.high).astype(int if isinstance(kind, IntDistribution) else float)
    return list({_rounded(value, kind): value for value in values.tolist()}.values())


def untried_point(space: Space, tried: Iterable[dict[str, Any]], seed: int) -> dict[str, Any] | None:
    """A random point whose settings are not among `tried`, or None if the space is used up."""
    taken = {tuple(map(settings.get, space)) for settings in tried}
    values, generator = [_values(kind) for kind in space.values()], random.Random(seed)
    draws = (tuple(map(generator.choice, values)) for _ in range(_RANDOM_DRAWS))
    for point in itertools.chain(draws, itertools.product(*values)):
        if tuple(map(_rounded, point, space.values())) not in taken:
            return dict(zip(space, point, strict=True))
    return None


def _distribution(key: str, given: Any, current: Any, widen: bool) -> tuple[BaseDistribution, list[Any]]:
    """A distribution and its values to validate. `widen` extends it to the current value, for the first trial."""
    if isinstance(given, list) and given and not any(isinstance(value, list | dict) for value in given):
        return CategoricalDistribution([*given, current] if widen and current not in given else given), given
    try:
        if widen and isinstance(current, int | float) and (current > 0 or not given.get("log")):
            given = given | {"low": min(given["low"], current), "high": max(given["high"], current)}
        whole = all(type(given[end]) is int for end in ("low", "high")) and not isinstance(current, float)
        return (IntDistribution if whole else FloatDistribution)(**given), [given["low"], given["high"]]
    except (TypeError, ValueError, LookupError):
        form = "a list of choices, or a range such as {low: 0.001, high: 0.01, log: true}"
        raise BadSetting(f"The search for {key} is {quoted(given)}, and should be {form}.") from None


def searchable(model: str, given: Layer) -> set[str]:
    """The settings of a model and of its training, but none that changes what a score means."""
    schema, own = schema_of(model, given, quick=True), task_of(model).model_defaults(registry.find(model), given)
    return {*schema.marked(Mark.TRAINING), *own} - {*schema.marked(Mark.PROTOCOL)}


def _declared(name: str) -> Layer:
    """The attribute `search_space` of a user's class."""
    declared = getattr(importing.import_class(name), "search_space", {})
    if not isinstance(declared, dict):
        raise BadModel(f"The search_space of {name} should be a dict such as {{'n_layers': [1, 2]}}.")
    return {key: list(value) if isinstance(value, tuple) else value for key, value in declared.items()}


def search_space(settings: Settings, layers: Sequence[Layer], own: Layer | None) -> Space:
    """The user's `own` space, or else the model's default one without the settings that the user gave."""
    entry, spelling = registry.find(settings["model"]), {key.lower(): key for key in settings}
    if own is not None:
        wanted = own
    else:
        given = {*named_in(layers)}
        given |= {properties.read("recbole_keys")["synonyms"].get(key, "") for key in given}
        shipped = properties.read("search")
        wanted, schema = (
            shipped[task_of(entry.name).name] | shipped.get(entry.name, {}),
            schema_of(entry.name, quick=True),
        )
        wanted = {key: x for key, x in wanted.items() if key in settings and not schema.obstacles(key, settings)}
        for name in users_classes(settings).values():
            wanted |= _declared(name)
        wanted = {key: value for key, value in wanted.items() if value is not None and str(key).lower() not in given}
    if not entry.learns and not entry.counting:
        raise NothingToSearch(f"{entry.name} has nothing to tune.")
    allowed, space = searchable(entry.name, settings), {}
    for name, values in wanted.items():
        if not (key := spelling.get(str(name).lower())):
            raise BadSetting(f"{entry.name} has no setting {quoted(name)}.{suggestion(str(name), settings)}")
        if key not in allowed:
            raise BadSetting(f"{key} cannot be searched: it is not a setting of the model or of its training.")
        space[key], extremes = _distribution(key, values, settings[key], widen=own is None)
        problems = []
        for value in extremes:
            try:
                resolve([*layers, {key: value}])
            except InputError as error:
                problems.append(error)
        faults = [one for one in problems if key in one.fields.get("invalid", ()) or len(problems) == len(extremes)]
        if faults:
            raise faults[0]
    if not space:
        raise NothingToSearch(f"There is nothing to search for {entry.name}. Give a file with --space.")
    return space


def starting_point(space: Space, settings: Settings) -> dict[str, Any]:
    """The current settings, where the space has them."""

    def within(kind: Any, value: Any) -> bool:
        if isinstance(kind, CategoricalDistribution):
            return value in kind.choices
        return isinstance(value, int | float) and kind.low <= value <= kind.high

    return {key: settings[key] for key, kind in space.items() if within(kind, settings[key])}
