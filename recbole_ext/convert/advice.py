"""The readers' messages name flags of `recx convert`. Elsewhere those flags do not exist, or mean something else."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from recbole_ext.errors import InputError
from recbole_ext.progress import Progress

_REWORDED = {
    r"Fix it, or drop such rows with --skip-bad-rows\.": "Fix or remove such rows.",
    r"Say which with --time-format.*": "Write times as in 2024-01-31 15:30:00.",
    r"Name its columns, as in --columns (\S+)\.": r"Give it one, such as \1.",
    r" \((see )?--[a-z][^)]*\)": "",
    r"(?<=\.) If (it stands for|an unused column|they are misread).* --[a-z].*": "",
}
_COLUMN_FLAG = r"(?:Name it|Choose) with --(\w+)\.(?: If the rows are already in order.*)?"


def _reworded(text: str, naming: str) -> str:
    for pattern, replacement in (_REWORDED | {_COLUMN_FLAG: naming}).items():
        text = re.sub(pattern, replacement, text)
    return text


class _Reworded(Progress):
    def __init__(self, progress: Progress, naming: str) -> None:
        self._progress, self._naming = progress, naming

    def note(self, text: str) -> None:
        self._progress.note(text)

    def warn(self, text: str) -> None:
        self._progress.warn(_reworded(text, self._naming))

    def task(self, title: str, total: float | None) -> AbstractContextManager[Any]:  # type: ignore[override]
        return self._progress.task(title, total)


@contextmanager
def without_flags(progress: Progress, naming: str = r"Give the table one column named \1.") -> Iterator[Progress]:
    r"""Errors and warnings get advice that applies. `naming` says how to name the column of the role `\1`."""
    try:
        yield _Reworded(progress, naming)
    except InputError as error:
        raise type(error)(_reworded(str(error), naming)) from error
