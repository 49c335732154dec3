"""The errors that recx raises on purpose. Their text is written for the user."""

import difflib
from collections.abc import Iterable


class RecxError(Exception):
    """Work could not be finished. The command line exits with status 1."""


class InputError(RecxError):
    """A file, setting or argument is wrong. The command line exits with status 2."""


class DiskFullError(InputError):
    """The input may be sound, but the disk has no room for what would be written."""


def suggestion(name: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `name`, with a leading space; or nothing."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""


def quoted(value: object, limit: int = 60) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def some(values: Iterable[object], limit: int = 5) -> str:
    """The first few of many values."""
    texts = [str(value) for value in values]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def raise_if_interrupted(error: RuntimeError) -> None:
    """DuckDB reports Ctrl-C as a RuntimeError."""
    if isinstance(error.__cause__, KeyboardInterrupt) or str(error) == "Query interrupted":
        raise KeyboardInterrupt from error
