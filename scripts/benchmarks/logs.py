"""Generated logs in random order, and the time to load one."""

import tempfile
from pathlib import Path

import duckdb
import pandas as pd

from benchmarks.timing import seconds
from recbole_ext.data.loading import load_log
from recbole_ext.tasks import resolve

_TYPES = {"user_id": "token", "item_id": "token", "rating": "float", "timestamp": "float"}


def in_duckdb(sql: str) -> None:
    with duckdb.connect() as database:
        database.execute(f"SET enable_progress_bar = false; {sql}")


def generate(path: Path, rows: int, items: int | None = None, *, dates: bool = False) -> None:
    """A CSV file or, by its suffix, an atomic one. Ids have 14 and 10 characters, and times are in milliseconds.

    It has a user for every 10 rows, and by default an item for every 40.
    """
    moment, atomic = "1500000000000 + (hash(i, 3) % 100000000000)::BIGINT", path.suffix == ".inter"
    ids = (
        f"'U' || (1000000000000 + hash(i, 1) % {rows // 10})",
        f"'B' || (100000000 + hash(i, 2) % {items or rows // 40})",
    )
    values = zip((*ids, "1 + i % 5", f"epoch_ms({moment})" if dates else moment), _TYPES.items(), strict=True)
    columns = ", ".join(
        f'{value} AS "{name}:{kind}"' if atomic else f"{value} AS {name}" for value, (name, kind) in values
    )
    separator = "\t" if atomic else ","
    in_duckdb(f"COPY (SELECT {columns} FROM range({rows}) t(i)) TO '{path}' (FORMAT csv, DELIMITER '{separator}')")


def load_and_read_csv(rows: int) -> tuple[float, float]:
    """The fastest of three turns each."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "log", "log.inter")).parent.mkdir()
        generate(path, rows)
        settings = resolve([{"model": "Pop", "dataset": "log", "data_path": folder}])
        ids = {f"{name}:token": str for name in ("user_id", "item_id")}
        works = lambda: load_log(settings), lambda: pd.read_csv(path, sep="\t", dtype=ids)
        ours, theirs = zip(*[[seconds(work) for work in works] for _ in range(3)], strict=True)
    return min(ours), min(theirs)
