"""Kinds of value that settings take, as pydantic types."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from recbole_ext.config import intervals
from recbole_ext.errors import suggestion


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _interval(value: Any) -> Any:
    if value is not None:
        intervals.parse(value)
    return value


def choice(*options: str) -> Any:
    """One of `options`, in any letter case."""

    def pick(value: Any) -> str:
        for option in options:
            if option.lower() == str(value).lower():
                return option
        raise ValueError(f"should be one of {', '.join(options)}.{suggestion(str(value), options)}")

    return Annotated[str, BeforeValidator(pick)]


def word_or(kind: Any, description: str, *words: str) -> Any:
    """One of `words`, in any letter case, or a value of `kind`."""

    def pick(value: Any) -> Any:
        try:
            return str(value).lower() if str(value).lower() in words else TypeAdapter(kind).validate_python(value)
        except ValidationError:
            raise ValueError(f"should be {', '.join(words)} or {description}") from None

    return Annotated[Any, AfterValidator(pick)]


def several(kind: Any) -> Any:
    """A list that is not empty, or a single value that stands for one."""
    listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
    return Annotated[list[kind], Field(min_length=1), listed]


def integer(low: int, high: int = 2**31 - 1) -> Any:
    return Annotated[int, Field(ge=low, le=high), BeforeValidator(_not_a_switch)]


def number(**limits: float) -> Any:
    return Annotated[float, Field(allow_inf_nan=False, **limits), BeforeValidator(_not_a_switch)]  # type: ignore[call-overload]


COUNT = integer(1)
SEED = integer(0, 2**32 - 1)
POSITIVE = number(gt=0)
NON_NEGATIVE = number(ge=0)
PROBABILITY = number(ge=0, lt=1)
SHARE = number(ge=0, le=1)
TEXT: Any = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
INTERVAL: Any = Annotated[Any, AfterValidator(_interval)]
