"""Reading a run's files: each must be the one that the run wrote, and a message about one says how to go on."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors

from recbole_ext.errors import InputError
from recbole_ext.files import DIGESTS, file_digest, recorded_digests

ADDED = "added-clients.safetensors"
ORIGINALS = (
    *("settings.yaml", "run.json", "vocabulary.json", "events.safetensors"),
    *("items.json", "sites.json", "initial.safetensors", ADDED),
)
CHECKPOINT = "last.safetensors"
DERIVED = (  # A resumed run makes these again.
    *("best.safetensors", "refit.safetensors", "refit-last.safetensors", "pretrained.safetensors"),
    *("with-valid.safetensors", "with-valid-last.safetensors"),
    *("ranks.csv", "predictions.csv", "confusion.csv", "result.json"),
)


class DamagedFile(InputError):
    """A file is missing, cannot be read, or is not the one that was written."""

    path: Path


def way_out(path: Path) -> str:
    """A sentence, with a leading space, on what to do about a missing or damaged file of a run; or nothing."""
    resume = f"`recx train --resume {shlex.quote(str(path.parent))}`"
    if not any(path.with_name(name).exists() for name in ORIGINALS):
        return ""
    if path.name == ADDED or path.with_name(ADDED).exists():
        return " Restore it from a copy, or make this run again with `recx personalize`."
    if path.name in DERIVED:
        return f" {resume} makes it again."
    if path.name == CHECKPOINT:
        return (
            " Only further training needs it. Restore it from a copy; or, to train again from the start, "
            f"delete it and any result.json, and run {resume}."
        )
    return " Restore it from a copy, or train a new run." if path.name in ORIGINALS else ""


def is_as_written(path: Path) -> bool:
    """Whether the file has its recorded digest. Where the folder records none for it, nothing speaks against it."""
    recorded = recorded_digests(path.parent).get(path.name)
    while recorded is not None and file_digest(path) not in recorded:
        before, recorded = recorded, recorded_digests(path.parent).get(path.name)
        if recorded == before:  # Otherwise a trainer has replaced the file in the meantime.
            return False
    return True


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turns any failure to make sense of a run's file into one message."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        detail = str(error).partition("\n")[0]
        reason = "missing" if isinstance(error, FileNotFoundError) else f"damaged ({detail})"
        damaged = DamagedFile(f"{path} is {reason}.{way_out(path)}")
        damaged.path = path  # Not an argument, so that the error can be pickled and sent to other ranks.
        raise damaged from error


def verify(path: Path) -> None:
    with explaining(path):
        if not is_as_written(path):
            raise ValueError(f"it was changed or replaced after the run wrote it, and does not match {DIGESTS}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Checks the file's digest, and then explains any failure to read it."""
    verify(path)
    with explaining(path):
        yield
