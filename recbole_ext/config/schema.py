"""Which settings a model has, with their defaults, their types and the rules between them.

Property files say which settings exist. The task's `Settings`, and those of the model's classes, give their types.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, ValidationError
from typing_extensions import TypedDict

from recbole_ext import registry
from recbole_ext.config import properties
from recbole_ext.config.kinds import (
    Added,
    CountOrZero,
    Integer,
    Mark,
    Needs,
    Positive,
    Probability,
    Seed,
    Share,
    Size,
    Text,
    Unless,
    accepts,
    adapter,
    fields_of,
    like,
    one_of,
)
from recbole_ext.errors import InputError, quoted, some, suggestion
from recbole_ext.tasks import Task, task_of
from recbole_ext.user_models import importing

COUNTING = tuple(entry.name for entry in registry.COUNTING_MODELS)
BY_GRADIENT = Unless("model", *COUNTING)


class RunSettings(TypedDict):
    """Every run has these, whatever its task."""

    model: Text
    dataset: Text
    seed: Seed
    device: Annotated[str, one_of("auto", "cpu", "cuda", "mps"), Mark.MACHINE, Mark.RESUME, Mark.EVALUATION]
    use_gpu: Annotated[bool, Mark.MACHINE]
    reproducibility: bool
    show_progress: Annotated[bool, Mark.MACHINE, Mark.RESUME]
    tensorboard: Annotated[bool, Mark.MACHINE, Mark.RESUME]
    checkpoint_dir: Annotated[Text, Mark.MACHINE]
    data_path: Annotated[Text | None, Mark.MACHINE]
    offline: Annotated[bool, Mark.MACHINE, Mark.RESUME]
    ignore_unknown_keys: Annotated[bool, Mark.MACHINE, Mark.RESUME, Added(2, False)]
    learning_rate: Annotated[Positive, Mark.TRAINING, Mark.GRADIENT]
    eval_step: Annotated[CountOrZero, Mark.PROTOCOL]
    stopping_step: Annotated[CountOrZero, Mark.RESUME, Needs("eval_step"), BY_GRADIENT]
    eval_seed: Annotated[Seed, Mark.EVALUATION]
    metric_decimal_place: Annotated[Integer, Field(ge=1, le=15), Mark.EVALUATION, Mark.PROTOCOL]


class UsualModelSettings(TypedDict):
    """These mean the same in every model. A model has only those that its property file or its `defaults` name."""

    hidden_size: Size
    embedding_size: Size
    inner_size: Size
    n_layers: Annotated[Size, Mark.DEPTH]
    num_layers: Annotated[Size, Mark.DEPTH]
    n_heads: Size
    dropout_prob: Probability
    hidden_dropout_prob: Probability
    attn_dropout_prob: Probability
    hidden_act: Annotated[str, one_of("gelu", "relu", "swish", "tanh", "sigmoid")]
    layer_norm_eps: Positive
    initializer_range: Positive
    loss_type: Annotated[str, one_of("CE", "BPR")]
    mask_ratio: Annotated[Share, Field(gt=0)]
    ft_ratio: Share


@dataclass(frozen=True)
class Schema:
    """The settings of one model, or of a task where a command needs no model."""

    task: Task
    defaults: dict[str, Any]
    kinds: dict[str, Any]  # The annotation of every key that can be set.
    checks: tuple[Callable[[Any], Iterable[str]], ...]  # Each yields the conflicts between well-typed settings.
    takes_any_key: bool = False  # A class that was written for RecBole declares none, and gets all.

    def marked(self, mark: Mark) -> list[str]:
        """The keys with this mark. A key within a group is dotted."""
        return [key for key, marks in _marks(self.kinds) if mark in marks]

    def obstacles(self, key: str, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings because of which `key` is not read. There are none if it is."""
        needs = (mark for _, marks in _marks({key: self.kinds.get(key)}) for mark in marks if isinstance(mark, Needs))
        return next(filter(None, (need.obstacles(settings) for need in needs)), {})

    def old_behaviour(self, version: int) -> dict[str, Any]:
        """The values under which the settings that were added after `version` behave as that version did."""
        return _old_values(self.kinds, version)


def _old_values(kinds: dict[str, Any], version: int) -> dict[str, Any]:
    values = {key: group for key, kind in kinds.items() if (group := _old_values(fields_of(kind), version))}
    added = ((key, mark) for key, kind in kinds.items() for mark in getattr(kind, "__metadata__", ()))
    return values | {key: mark.old for key, mark in added if isinstance(mark, Added) and mark.version > version}


def _marks(kinds: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, tuple[Any, ...]]]:
    for key, kind in kinds.items():
        yield prefix + key, getattr(kind, "__metadata__", ())
        yield from _marks(fields_of(kind), f"{prefix}{key}.")


def _declared(classes: Iterable[type]) -> dict[str, Any]:
    return {key: kind for owner in classes for key, kind in fields_of(vars(owner).get("Settings")).items()}


def task_schema(task: Task, defaults: dict[str, Any] | None = None, classes: Iterable[type] = ()) -> Schema:
    """With the `defaults` and the `classes` of a model, or else with the settings that all the task's models share."""
    own = properties.task_defaults(task) if defaults is None else defaults
    defaults = {key: value for key, value in properties.overall().items() if key in fields_of(task.Settings)} | own
    kinds = fields_of(task.Settings) | _declared(classes)
    return Schema(task, defaults, {key: kinds.get(key, Any) for key in ["model", "dataset", *defaults]}, (task.check,))


def schema_of(model: str, backbone: object = None, *, quick: bool = False) -> Schema:
    """With `quick`, a built-in model is not imported, and the settings that it declares itself have no types."""
    entry = registry.find(model)
    imported = entry.origin == "user" or (entry.origin == "recx" and not quick)
    classes = entry.load().__mro__[::-1] if imported else ()
    built_in = [owner for owner in classes if owner.__module__.startswith("recbole_ext.")]
    schema = task_schema(task_of(model), properties.model_defaults(model, backbone), built_in)
    for key in schema.marked(Mark.GRADIENT) if entry.counting else ():
        del schema.kinds[key], schema.defaults[key]
    kinds, usual = schema.kinds, fields_of(UsualModelSettings)
    if entry.origin != "recx":  # Its own settings may have any name, and their defaults say what they are.
        inherited = properties.overall() | properties.class_defaults(built_in)
        taken = {key.lower() for key in kinds}
        quoted_in_code = importing.quoted_names(entry.load()) if entry.origin == "user" else ()
        kinds |= {key: usual.get(key, Any) for key in sorted(quoted_in_code) if key.lower() not in taken}
        for key, default in schema.defaults.items():
            if key not in inherited and not (key in usual and accepts(usual[key], default)):
                kinds[key] = like(default)
        kinds |= _declared(owner for owner in classes if owner not in built_in)
    checks = (owner.check_settings for owner in classes if "check_settings" in vars(owner))
    return Schema(
        schema.task, schema.defaults, kinds, (*schema.checks, *checks), entry.origin == "user" and not built_in
    )


def _problem(key: str, value: Any, kind: Any, error: Any) -> str:
    """One of pydantic's errors as a sentence about a setting, which may lie within a group."""
    for part in error["loc"]:
        if not (group := fields_of(kind)):
            break
        if part not in group:
            return f"{key}.{part} is not a setting.{suggestion(str(part), group) or f' It has {some(group)}.'}"
        key, value, kind = f"{key}.{part}", value.get(part), group[part]
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if group := fields_of(kind):
        reason = f"should have keys among {some(group)}"
    return f"{key} is {quoted(value)}: {reason[0].lower()}{reason[1:]}"


def refuse(problems: list[str]) -> None:
    if problems:
        sentences = [problem if problem.endswith((".", "?")) else problem + "." for problem in problems]
        raise InputError("\n  ".join(["Bad settings:", *sentences]) if len(problems) > 1 else sentences[0])


def validate(settings: dict[str, Any], schema: Schema, problems: list[str]) -> dict[str, Any]:
    """The settings in their proper types. Raises if they, or the caller, found any problem."""
    checked = {}
    for key, value in settings.items():
        kind = schema.kinds.get(key, Any)
        try:
            checked[key] = adapter(kind).validate_python(value)
        except ValidationError as error:
            problems.append(_problem(key, value, kind, error.errors()[0]))
    refuse(problems)
    refuse([conflict for check in schema.checks for conflict in check(checked)])
    return checked
