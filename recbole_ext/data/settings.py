"""The settings that say how an interaction log is read, filtered and split."""

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime
from numbers import Real
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from recbole_ext.config.kinds import AUTO, OR_AUTO, Mark, Needs, Seed, Shorthand, Size, Text, Texts, one_of
from recbole_ext.config.schema import RunSettings
from recbole_ext.io import filters

DAY = 86_400
_SECONDS = {"m": 60, "h": 3600, "d": DAY, "w": 7 * DAY}


def _mode(value: Any) -> str:
    if not re.fullmatch(r"full|(uni|pop)[1-9]\d{0,3}", mode := str(value).lower()):
        raise ValueError("should be full, uniN or popN with N below 10,000, such as pop100")
    return mode


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("should be an encoding such as utf-8, cp1252 or utf-16") from None
    return name


def _shares(values: list[Any]) -> list[float]:
    numbers = len(values) == 3 and all(
        isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < 1e12 for value in values
    )
    if not numbers or not values[0]:
        raise ValueError("should be three shares, such as [0.8, 0.1, 0.1]")
    return [value if type(value) is int else float(value) for value in values]


def duration(value: Any) -> float | None:
    """The seconds in a text such as 10m, 12h, 7d or 2w. None for any other value."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([mhdw])", str(value).lower())
    return float(match[1]) * _SECONDS[match[2]] if match else None


def _duration(value: Any) -> str:
    if (duration(value) or 0) < _SECONDS["m"]:
        raise ValueError("should be a duration of at least a minute, in m, h, d or w, such as 10m or 1d")
    return value.lower()


def _time_cuts(values: list[Any]) -> list[Any]:
    if len(values) != 2:
        return _shares(values)
    values = [str(value) if isinstance(value, date) or hasattr(value, "dtype") else value for value in values]
    if None not in map(duration, values):
        return [value.lower() for value in values]
    try:
        valid, test = (moment.replace(tzinfo=moment.tzinfo or UTC) for moment in map(datetime.fromisoformat, values))
    except (TypeError, ValueError):
        raise ValueError(
            "should be three shares, two dates such as [2024-01-01, 2024-02-01], or two durations in m, h, d or w, "
            "such as [7d, 0d]"
        ) from None
    if valid > test:
        raise ValueError("should have the start of validation first, then the start of test")
    return values


def _interval(value: Any) -> Any:
    if value is not None:
        filters.parse_intervals(value)
    return value


Duration = Annotated[Any, AfterValidator(_duration)]
_Separator = Annotated[Text, AfterValidator(lambda text: text.replace("\\t", "\t"))]
_GROUP = with_config(ConfigDict(extra="forbid"))


@_GROUP
class _SplitRule(TypedDict, total=False):
    LS: Annotated[str, one_of("valid_and_test", "valid_only", "test_only")]
    RS: Annotated[list[Any], AfterValidator(_shares)]
    TS: Annotated[list[Any], AfterValidator(_time_cuts)]
    US: Text


@_GROUP
class _Modes(TypedDict):
    valid: Annotated[str, BeforeValidator(_mode), Mark.EVALUATION]
    test: Annotated[str, BeforeValidator(_mode), Mark.EVALUATION]


@_GROUP
class _EvalArgs(TypedDict):
    split: Annotated[_SplitRule, OR_AUTO, Mark.CHOICE]
    group_by: Annotated[str, one_of("user", "none")]
    order: Annotated[str, one_of("TO")]
    mode: Annotated[_Modes, Shorthand(("valid", "test"))]


class LogSettings(RunSettings):
    """The next-item and click tasks have these."""

    encoding: Annotated[Text, AfterValidator(known_encoding)]
    field_separator: _Separator | None
    seq_separator: _Separator
    USER_ID_FIELD: Text
    ITEM_ID_FIELD: Text
    TIME_FIELD: Text
    TITLE_FIELD: Text
    DOMAIN_FIELD: Text | None
    BASKET_FIELD: Annotated[Text | None, Needs("tie_order", "basket")]
    LIST_SUFFIX: Text
    benchmark_filename: Annotated[list[Text], Field(min_length=2, max_length=3)] | None
    tie_order: Annotated[str, one_of("basket", "file", "shuffle", "recbole")]
    tie_seed: Annotated[Seed, Needs("tie_order", "shuffle")]
    control_seed: Seed
    normalize_all: bool | None
    load_col: dict[Text, Texts | None] | None
    rm_dup_inter: Annotated[str, one_of("first", "last")] | None
    val_interval: dict[Text, Text | list[Text]] | None
    filter_inter_by_user_or_item: bool
    user_inter_num_interval: Annotated[Any, AfterValidator(_interval)]
    item_inter_num_interval: Annotated[Any, AfterValidator(_interval)]
    MAX_ITEM_LIST_LENGTH: Annotated[Size, Field(le=100_000), Mark.TRAINING]
    eval_args: _EvalArgs


def log_conflicts(settings: LogSettings) -> Iterator[str]:
    split = settings["eval_args"]["split"]
    if split != AUTO and len(split) != 1:
        yield "eval_args.split takes exactly one of LS, RS, TS and US"
    by_global_time = split == AUTO or "TS" in split or ("RS" in split and settings["eval_args"]["group_by"] == "none")
    if settings["tie_order"] == "recbole" and by_global_time:
        yield "tie_order recbole rounds times, which would mix the parts of a split by global time"
    if settings["USER_ID_FIELD"].lower() == settings["ITEM_ID_FIELD"].lower():
        yield "USER_ID_FIELD and ITEM_ID_FIELD name the same column"
