"""Checks merged settings, and reports every problem in one message."""

from typing import Any

from pydantic import ValidationError

from recbole_ext.config.kinds import adapter, fields_of
from recbole_ext.config.schema import Schema
from recbole_ext.errors import InputError, quoted, some, suggestion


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
