"""A conversion's scratch folder, row counts and DuckDB database, which spills to disk above a memory limit."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_ext.errors import InputError, NoData, ProcessFailed, first_line
from recbole_ext.io.database import open_database
from recbole_ext.progress import SILENT, Progress

if TYPE_CHECKING:
    import duckdb

_MEMORY_LIMIT = "1GB"
_WITHOUT_FLAG = {
    "--skip-bad-rows": "Fix or remove such rows.",
    "--time-format": "Write times as in 2024-01-31 15:30:00.",
    "--guest": "If so, make that id None. Otherwise save the table, and use `recx convert table --keep-all-ids`.",
    "--columns": "Give it one, such as user,item,time.",
}
_MAX_THREADS = 4  # Each thread needs its own buffers within that limit.


@dataclass
class Summary:
    """How many rows (events, sensor readings or images) were kept, and why the others were dropped."""

    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    sources: list[str] = field(default_factory=list)
    encodings: set[str] = field(default_factory=set)
    columns: dict[str, str] = field(default_factory=dict)  # From each role that was found to its column.
    plan: dict[str, Any] = field(default_factory=dict)  # What else was decided, such as how times were read.
    decided: dict[str, Any] = field(default_factory=dict)  # Options that would repeat what was found.
    spellings: dict[tuple[str, str], str] = field(default_factory=dict)  # Of sensors' labels and wearers, by role.

    def nothing_left(self, what: str) -> NoData:
        reasons = "; ".join(f"{count:,} dropped: {reason}" for reason, count in (+self.dropped).items())
        return NoData(f"{what} ({reasons})." if reasons else "The sources have no data rows.", dropped=+self.dropped)

    def row_counts(self) -> dict[str, Any]:
        return {"rows": self.kept + self.dropped.total(), "kept": self.kept, "dropped": dict(+self.dropped)}


@dataclass
class Workspace:
    """The state of one conversion: its temporary files, database, progress reporter and row counts."""

    folder: Path
    database: "duckdb.DuckDBPyConnection"
    progress: Progress
    summary: Summary = field(default_factory=Summary)
    partitions: dict[Path, dict[str, str | None]] = field(default_factory=dict)  # The Hive columns of each file.
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _noted: set[str] = field(default_factory=set)

    def note_once(self, text: str) -> None:
        """For a note that each of many files would repeat."""
        if text not in self._noted:
            self._noted.add(text)
            self.progress.note(text)

    def new_path(self) -> Path:
        return self.folder / str(next(self._numbers))

    def rows(self, sql: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return self.database.execute(sql, parameters).fetchall()

    def row(self, sql: str, *parameters: Any) -> tuple[Any, ...]:
        return self.rows(sql, *parameters)[0]

    def stream(self, sql: str) -> Iterator[tuple[Any, ...]]:
        with self.database.cursor() as cursor:
            cursor.execute(sql)
            while rows := cursor.fetchmany(10_000):
                yield from rows


@contextmanager
def workspace(folder: Path, progress: Progress, naming: str | None = None) -> Iterator[Workspace]:
    """A caller that has no flags gives `naming`: its advice on how to name the column of a {role}."""
    import duckdb  # Training and --help do without it.

    folder.mkdir()
    try:
        with open_database(folder / "spilled", _MAX_THREADS) as database:
            database.execute(f"SET memory_limit = '{_MEMORY_LIMIT}'; SET TimeZone = 'UTC'")
            database.execute("SET disabled_optimizers = 'in_clause'")  # It makes a join, which reorders the rows.
            yield Workspace(folder, database, progress)
    except InputError as error:
        if naming and (flag := error.fields.get("flag")):
            error.advice = naming.format(**error.fields) if "role" in error.fields else _WITHOUT_FLAG.get(flag, "")
        raise
    except duckdb.Error as error:
        raise ProcessFailed(f"The conversion failed: {first_line(error)}") from error


@contextmanager
def temporary_workspace(progress: Progress, naming: str | None = None) -> Iterator[Workspace]:
    """For work that makes no data set, and so has no staging folder to put its scratch files in."""
    with tempfile.TemporaryDirectory() as folder, workspace(Path(folder, "scratch"), progress, naming) as space:
        yield space


def quiet(space: Workspace) -> Workspace:
    """For a trial, whose warnings are not about the result."""
    return replace(space, progress=SILENT)
