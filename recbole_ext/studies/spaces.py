"""Search spaces: a list of choices, or `low` and `high` with an optional `log` or `step`, for each setting."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from recbole_ext import registry
from recbole_ext.config import recbole_keys, yaml_io
from recbole_ext.config.kinds import Mark
from recbole_ext.config.properties import model_defaults, search_spaces
from recbole_ext.config.schema import schema_of
from recbole_ext.config.settings import Layer, Settings, resolve
from recbole_ext.errors import InputError, quoted, suggestion

Space = dict[str, BaseDistribution]


def as_given(trial: Any) -> dict[str, Any]:
    """A trial's settings. A number drawn from a range is rounded to three significant digits, within that range."""
    values = dict(trial.params)
    for key, kind in trial.distributions.items():
        if isinstance(kind, FloatDistribution):
            values[key] = min(max(float(f"{values[key]:.3g}"), kind.low), kind.high)
    return values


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
        raise InputError(f"The search for {key} is {quoted(given)}, and should be {form}.") from None


def search_space(settings: Settings, layers: Sequence[Layer], file: Path | None) -> Space:
    """The file's search space, or else the model's default one without the settings that the user gave."""
    entry, spelling = registry.find(settings["model"]), {key.lower(): key for key in settings}
    if file:
        wanted = yaml_io.read_mapping(file)
    else:
        given = {str(key).lower() for layer in layers for key in layer}
        given |= {recbole_keys.SYNONYMS.get(key, "") for key in given}
        shipped = search_spaces()
        wanted = shipped[entry.task] | shipped.get(entry.name, {})
        wanted = {key: value for key, value in wanted.items() if key in settings and key.lower() not in given}
    if entry.name == "Pop":
        raise InputError("Pop has nothing to tune.")
    schema, space = schema_of(entry.name), {}
    allowed = {*schema.marked(Mark.TRAINING), *model_defaults(entry.name)} - {*schema.marked(Mark.PROTOCOL)}
    for name, values in wanted.items():
        if not (key := spelling.get(str(name).lower())):
            raise InputError(f"{entry.name} has no setting {quoted(name)}.{suggestion(str(name), settings)}")
        if key not in allowed:
            raise InputError(f"{key} cannot be searched: it is not a setting of the model or of its training.")
        space[key], extremes = _distribution(key, values, settings[key], widen=not file)
        problems = []
        for value in extremes:
            try:
                resolve([*layers, {key: value}])
            except InputError as error:
                problems.append(error)
        own = [error for error in problems if str(error).startswith(f"{key} is ") or len(problems) == len(extremes)]
        if own:
            raise own[0]
    if not space:
        raise InputError(f"There is nothing to search for {entry.name}. Give a file with --space.")
    return space


def starting_point(space: Space, settings: Settings) -> dict[str, Any]:
    """The current settings, where the space has them."""

    def within(kind: Any, value: Any) -> bool:
        if isinstance(kind, CategoricalDistribution):
            return value in kind.choices
        return isinstance(value, int | float) and kind.low <= value <= kind.high

    return {key: settings[key] for key, kind in space.items() if within(kind, settings[key])}
