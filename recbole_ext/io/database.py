"""DuckDB as recx runs it: with no extension from outside, and spilling to disk above a memory limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_ext.errors import raise_if_interrupted

if TYPE_CHECKING:
    import duckdb


def literal(text: object) -> str:
    """Text as an SQL string. Users' text reaches SQL only through this, or as a parameter."""
    return "'" + str(text).replace("'", "''") + "'"


def threads_of(database: "duckdb.DuckDBPyConnection") -> int:
    return int(database.sql("SELECT current_setting('threads')").fetchall()[0][0])


@contextmanager
def open_database(spilled: Path, most_threads: int) -> Iterator["duckdb.DuckDBPyConnection"]:
    """It is held in memory, because in a file DuckDB would compress each table, slowly."""
    import duckdb  # Training on a small log and --help do without it.

    options: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    try:
        with duckdb.connect(config=options | {"temp_directory": str(spilled)}) as database:
            database.execute(f"SET threads = {min(most_threads, threads_of(database))}")
            database.execute("SET enable_progress_bar = false")
            yield database
    except RuntimeError as error:
        raise_if_interrupted(error)
        raise
