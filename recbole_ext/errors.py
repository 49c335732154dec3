"""The errors that recx raises on purpose."""

import difflib
import re
from collections.abc import Iterable
from typing import Any


class RecxError(Exception):
    """Work could not be finished. The command line exits with status 1.

    The message is for people. Programs read `code`, which names the kind of error, and `fields`, which say what it is
    about. `advice` ends the message, and is kept apart so that a caller who has other flags can replace it.
    """

    def __init__(self, message: str, advice: str = "", **fields: Any) -> None:
        super().__init__(message)
        self.message, self.advice, self.fields = message, advice, fields

    def __str__(self) -> str:
        gap = "" if self.message.endswith("\n") else " "
        return f"{self.message}{gap}{self.advice}" if self.advice else self.message.rstrip()

    @property
    def code(self) -> str:
        """The class's name, as in `bad_row`."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()


class NotFinite(RecxError):
    """Training or scoring gave NaN or infinite numbers."""


class WriteFailed(RecxError):
    """A file could not be written, as on a full disk."""


class DownloadFailed(RecxError):
    """A public data set could not be fetched or converted."""


class ProcessFailed(RecxError):
    """A site, one of Flower's programs or a study's run has failed."""


class InputError(RecxError):
    """A file, setting or argument is wrong. The command line exits with status 2."""


class BadSetting(InputError):
    """Settings have wrong values, do not exist, or conflict with each other or with the data."""


class BadArgument(InputError):
    """A flag or an argument has a wrong value, or does not go with another."""


class NotFound(InputError):
    """Nothing has this name: no file, data set, model, metric, variant, user or item."""


class BadFile(InputError):
    """A file cannot be read, or does not have the form that it should have."""


class BadRow(BadFile):
    """One row of a table is malformed."""


class MissingColumn(InputError):
    """A table has no column for a role, or none of the given name."""


class Ambiguous(InputError):
    """A file can be read in two ways, and only the user knows which is right."""


class Mismatch(InputError):
    """Two things that must agree do not: two files, two runs, or new data and a run."""


class NoData(InputError):
    """There are no events, samples or cases to work on."""


class Unsupported(InputError):
    """This model, run or installation cannot do what was asked."""


class BadModel(InputError):
    """A user's own class cannot be imported or built, or would give wrong results."""


class Damaged(InputError):
    """A file that recx wrote is missing or has changed."""


class Stale(InputError):
    """A stored run or search was made with other settings, data or code than are now given."""


class BadOutput(InputError):
    """The output is in use, or cannot be made."""


class OverLimit(InputError):
    """The input is past a stated limit."""


class OutOfMemory(OverLimit):
    """The settings do not fit in memory."""


class DiskFull(OverLimit):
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


def first_line(error: BaseException) -> str:
    """Of a library's error, whose message may be long or empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
