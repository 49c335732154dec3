"""Which settings a model has, with their defaults, their types and the rules between them.

Property files say which settings exist. The task's `Settings`, and those of the model's classes, give their types.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError
from typing_extensions import TypedDict

from recbole_ext.config.kinds import (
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
    adapter,
    fields_of,
    marks_of,
    one_of,
)
from recbole_ext.errors import BadSetting, quoted, some, suggestion

_FIRST_GPU = BeforeValidator(lambda name: "cuda" if str(name).lower() == "cuda:0" else name)


class RunSettings(TypedDict):
    """Every run has these, whatever its task."""

    model: Text
    dataset: Text
    seed: Seed
    device: Annotated[str, one_of("auto", "cpu", "cuda", "mps"), _FIRST_GPU, Mark.MACHINE, Mark.RESUME, Mark.EVALUATION]
    use_gpu: Annotated[bool, Mark.MACHINE]
    reproducibility: bool
    kernels: Annotated[str, one_of("auto", "reference"), Mark.MACHINE, Mark.RESUME, Mark.EVALUATION]
    show_progress: Annotated[bool, Mark.MACHINE, Mark.RESUME]
    tensorboard: Annotated[bool, Mark.MACHINE, Mark.RESUME]
    tracker: Annotated[str, one_of("tensorboard", "mlflow", "wandb"), Mark.MACHINE, Mark.RESUME]
    log_wandb: Annotated[bool, Mark.MACHINE, Mark.RESUME]
    wandb_project: Annotated[Text, Mark.MACHINE, Mark.RESUME]
    checkpoint_dir: Annotated[Text, Mark.MACHINE]
    data_path: Annotated[Text | None, Mark.MACHINE]
    offline: Annotated[bool, Mark.MACHINE, Mark.RESUME]
    ignore_unknown_keys: Annotated[bool, Mark.MACHINE, Mark.RESUME]
    learning_rate: Annotated[Positive, Mark.TRAINING, Mark.GRADIENT]
    eval_step: Annotated[CountOrZero, Mark.PROTOCOL]
    stopping_step: Annotated[CountOrZero, Mark.RESUME, Needs("eval_step")]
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

    model: str | None
    defaults: dict[str, Any]
    kinds: dict[str, Any]  # The annotation of every key that can be set.
    checks: tuple[Callable[[Any], Iterable[str]], ...]  # Each yields the conflicts between well-typed settings.
    preset: Callable[[str], dict[str, Any]]  # The settings of a preset, by its name.
    refusal: Callable[[str, Any], str | None]  # Why it would be unsafe to ignore a key that the model does not have.
    for_data: Callable[[dict[str, Any]], dict[str, Any]]  # The defaults that the data set and the given settings imply.
    in_full: Callable[[], "Schema"] | None = None  # If types are missing: the schema after the model is imported.
    takes_any_key: bool = False  # A class that was written for RecBole declares none, and gets all.

    def marked(self, mark: Any) -> list[str]:
        """The keys with this mark. A key within a group is dotted."""
        return [key for key, marks in _marks(self.kinds) if mark in marks]

    def obstacles(self, key: str, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings because of which `key` is not read. There are none if it is."""
        needs = (mark for _, marks in _marks({key: self.kinds.get(key)}) for mark in marks if isinstance(mark, Needs))
        return next(filter(None, (need.obstacles(settings) for need in needs)), {})


def _marks(kinds: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, tuple[Any, ...]]]:
    for key, kind in kinds.items():
        yield prefix + key, marks_of(kind)
        yield from _marks(fields_of(kind), f"{prefix}{key}.")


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


def refuse(problems: Sequence[str], **keys: list[str]) -> None:
    """`keys` are the error's fields: which keys are `invalid`, `unknown` or `fixed`."""
    if problems:
        sentences = [problem if problem.endswith((".", "?")) else problem + "." for problem in problems]
        text = "\n  ".join(["Bad settings:", *sentences]) if len(problems) > 1 else sentences[0]
        raise BadSetting(text, "", **{kind: names for kind, names in keys.items() if names})


def validate(settings: dict[str, Any], schema: Schema, unknown: dict[str, str]) -> dict[str, Any]:
    """The settings in their proper types. `unknown` has the caller's complaints about keys that are no settings."""
    checked, invalid = {}, {}
    for key, value in settings.items():
        kind = schema.kinds.get(key, Any)
        try:
            checked[key] = adapter(kind).validate_python(value)
        except ValidationError as error:
            invalid[key] = _problem(key, value, kind, error.errors()[0])
    refuse([*unknown.values(), *invalid.values()], unknown=list(unknown), invalid=list(invalid))
    refuse([conflict for check in schema.checks for conflict in check(checked)])
    return checked
