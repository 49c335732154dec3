"""Time and peak memory of converting and of loading a generated log, at two sizes.

    python scripts/benchmark_data.py [--rows 2000000 20000000] [--dates]

The log has a user for every 10 rows and an item for every 40, with 14- and 10-character ids, in random order.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.logs import generate


def measured(*arguments: str) -> tuple[dict, str]:
    """What a recx command prints, and its time and peak memory as table cells."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "recbole_ext", *arguments, "--json"], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        printed = process.stdout.read()
        peak = os.wait4(process.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(printed), f"{time.perf_counter() - started:.1f} s | {peak / 2**20:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--dates", action="store_true", help="write times as dates, not as epoch milliseconds")
    options = parser.parse_args()
    print("| Rows | Convert | Peak memory | Load and split | Peak memory |\n|---|---|---|---|---|")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            generate(Path(folder, "log.csv"), rows, dates=options.dates)
            record, converting = measured("convert", "table", f"{folder}/log.csv", "--name", "log", "--output", folder)
            report, loading = measured("data", "show", "log", "--data-path", folder)
        assert record["kept"] == report["counts"]["interactions"] == rows
        print(f"| {rows:,} | {converting} | {loading} |", flush=True)


if __name__ == "__main__":
    main()
