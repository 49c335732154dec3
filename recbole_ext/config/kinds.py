"""What a setting's annotation is made of: a type that pydantic checks, and marks that say what else is true of it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, get_type_hints

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError, WrapValidator
from typing_extensions import is_typeddict

from recbole_ext.errors import suggestion

AUTO = "auto"


class Mark(Enum):
    """A property of a setting. Code that needs all settings with a property asks `Schema.marked` for them."""

    RESUME = auto()  # It changes no step that is already trained, so a resumed run may change it.
    EVALUATION = auto()  # It changes no weight, so a finished run can be scored again with another value.
    MACHINE = auto()  # It describes the machine, so a study or a search may go on with another value.
    CONTROL = auto()  # It is an experimental control, and is printed beside every score when it is on.
    TRAINING = auto()  # `tune` may search it, although it is in no model's property file.
    GRADIENT = auto()  # It is about training by gradient, so a counting model does not have it.
    PROTOCOL = auto()  # `tune` may not search it, because it changes what a score means or is not the model's.
    SIZE = auto()  # Memory grows with it.
    DEPTH = auto()  # The number of weights grows linearly with it.
    CHOICE = auto()  # It is one choice among several, so a later layer replaces it and does not merge with it.
    PATH = auto()  # If it names a file, it is stored as an absolute path.


@dataclass(frozen=True)
class Shorthand:
    """Marks a group of settings that may be given as one value, which then goes to these keys."""

    keys: tuple[str, ...]


class Needs:
    """Marks a setting that is read only while another one is on or, given `values`, has one of them.

    With several `keys`, one is enough. Those that a model does not have are left out.
    """

    wanted = True

    def __init__(self, keys: str | tuple[str, ...], *values: Any) -> None:
        self.keys, self.values = (keys,) if isinstance(keys, str) else keys, values

    def obstacles(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings because of which the marked one is not read."""
        found = {key: settings[key] for key in self.keys if key in settings}
        matches = (value in self.values if self.values else bool(value) for value in found.values())
        return {} if self.wanted in matches else found


class Unless(Needs):
    """Marks a setting that is not read while another one is on or, given `values`, has one of them."""

    wanted = False


def marks_of(kind: Any) -> tuple[Any, ...]:
    return getattr(kind, "__metadata__", ())


@functools.cache
def fields_of(kind: Any) -> dict[str, Any]:
    """The annotations of a group of settings, which is a TypedDict. Any other type has none."""
    kind = kind.__origin__ if marks_of(kind) else kind
    return get_type_hints(kind, include_extras=True) if is_typeddict(kind) else {}


@functools.cache
def adapter(kind: Any) -> TypeAdapter:
    return TypeAdapter(kind)


def accepts(kind: Any, value: Any) -> bool:
    try:
        adapter(kind).validate_python(value)
    except ValidationError:
        return False
    return True


def one_of(*options: str) -> BeforeValidator:
    """Accepts one of `options`, in any letter case."""

    def pick(value: Any) -> str:
        for option in options:
            if option.lower() == str(value).lower():
                return option
        raise ValueError(f"should be one of {', '.join(options)}.{suggestion(str(value), options)}")

    return BeforeValidator(pick)


def word_or(kind: Any, description: str, *words: str) -> AfterValidator:
    """Accepts one of `words`, in any letter case, or a value of `kind`."""

    def pick(value: Any) -> Any:
        if str(value).lower() in words:
            return str(value).lower()
        if not accepts(kind, value):
            raise ValueError(f"should be {', '.join(words)} or {description}")
        return adapter(kind).validate_python(value)

    return AfterValidator(pick)


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_list(value: Any) -> Any:
    if isinstance(value, list | tuple) and not value:
        raise ValueError("should have at least one value")
    return value if isinstance(value, list | tuple) else [value]


def _or_auto(value: Any, check: Any) -> Any:
    return AUTO if str(value).lower() == AUTO else check(value)


OR_AUTO = WrapValidator(_or_auto)  # A new run replaces `auto` by a value that suits its data: see `Task.settled`.
ONE_OR_MORE = BeforeValidator(_as_list)  # For a list: a single value stands for a list of one.
Integer = Annotated[int, BeforeValidator(_not_a_boolean)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_boolean)]
Count = Annotated[Integer, Field(ge=1, lt=2**31)]
CountOrZero = Annotated[Integer, Field(ge=0, lt=2**31)]
Size = Annotated[Count, Mark.SIZE]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Probability = Annotated[Number, Field(ge=0, lt=1)]
Share = Annotated[Number, Field(ge=0, le=1)]
_AS_TYPED = BeforeValidator(lambda value: getattr(value, "spelling", value))  # See `yaml_io`.
Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True), _AS_TYPED]
Texts = Annotated[list[Text], ONE_OR_MORE]


def like(default: Any) -> Any:
    """The type of a setting that has a default and no annotation. Text and null defaults say nothing of it."""
    kinds = {bool: bool, int: Integer | Number, float: Number, list: list, tuple: list, dict: dict}
    return kinds[type(default)] | None if type(default) in kinds else Any
