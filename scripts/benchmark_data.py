"""Converting and opening a generated log, beside DuckDB's sorted copy of the same file.

    python scripts/benchmark_data.py [--rows 40000000] [--dates]

The log has a user for every 10 rows and an item for every 40, with 14- and 10-character ids, in random order.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.commands import Watched
from benchmarks.logs import generate, in_duckdb
from benchmarks.table import HEADER, row, share
from benchmarks.timing import seconds

MOST_MB = 700


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=40_000_000)
    parser.add_argument("--dates", action="store_true", help="write times as dates, not as epoch milliseconds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        generate(log := Path(folder, "log.csv"), options.rows, dates=options.dates)
        peer = seconds(lambda: in_duckdb(f"COPY (FROM '{log}' ORDER BY user_id, timestamp) TO '{folder}/sorted.csv'"))
        with Watched("convert", "table", log, "--name", "log", "--output", folder) as converting:
            converting.output()
        print(HEADER, share(f"Convert {options.rows:,} rows", converting.seconds, "DuckDB", peer, 2.5), sep="\n")
        for title in ("Open them for the first time", "Open them again"):
            with Watched("data", "show", "log", "--data-path", folder, "--json") as opening:
                assert json.loads(opening.output())["counts"]["interactions"] == options.rows
            mine = f"{opening.seconds:.0f} s, {opening.peak_mb:,.0f} MB"
            print(row(title, mine, "", "", f"under {MOST_MB} MB", opening.peak_mb < MOST_MB), flush=True)


if __name__ == "__main__":
    main()
