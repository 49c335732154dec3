"""A log larger than memory, beside one with a tenth of its events and the same items.

    python scripts/benchmark_large_log.py [--events 200000000] [--items 1000000] [--folder DIR]

Each is converted, trained with the defaults, killed with SIGKILL at step 2,000, resumed to step 2,200, and served. The
larger needs about 45 GB of disk in the folder and in RECX_HOME together.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import httpx
from benchmarks.commands import Watched
from benchmarks.logs import generate
from benchmarks.table import HEADER, row

MOST_MB, MOST_GROWTH, LEAST_RATE, LISTS = 4096, 1.3, 0.8, 100
SAVED, BATCH = r"step {:,} .* is saved", 2048  # A large log gets batches of this many targets.


class Cost(NamedTuple):
    seconds: float
    peak_mb: float
    rate: float  # A second: of events, or of lists.


def train(first: int, last: int, *arguments: object) -> Cost:
    """Its rate is that between two saved steps."""
    with Watched("train", *arguments) as command:
        command.until(SAVED.format(first))
        started = time.perf_counter()
        command.until(SAVED.format(last))
        rate = (last - first) * BATCH / (time.perf_counter() - started)
    return Cost(command.seconds, command.peak_mb, rate)


def serve(run: Path, users: list[str]) -> Cost:
    with Watched("serve", run, "--port", 0) as command, httpx.Client(trust_env=False, timeout=600) as client:
        url, started = command.until(r"http://127\.0\.0\.1:\d+")[0], time.perf_counter()
        for user in users:
            assert len(client.post(f"{url}/recommend", json={"user": user}).raise_for_status().json()["items"]) == 10
        rate = len(users) / (time.perf_counter() - started)
    return Cost(command.seconds, command.peak_mb, rate)


def costs(events: int, items: int, parent: Path | None) -> Iterator[tuple[str, Cost]]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        generate(log := Path(folder, "log.csv"), events, items)
        with log.open() as lines:
            users = [next(lines).partition(",")[0] for _ in range(LISTS + 1)][1:]
        with Watched("convert", "table", log, "--name", "log", "--output", folder) as command:
            command.output()
        log.unlink()
        run, data = Path(folder, "run"), ("--dataset", "log", "--data-path", folder)
        yield "Convert", Cost(command.seconds, command.peak_mb, events / command.seconds)
        yield "Load, and train 2,000 steps", train(1000, 2000, "--model", "STARRec", *data, "--output", run)
        yield "Resume for 200 steps", train(2100, 2200, "--resume", run, "--set", "checkpoint_steps=100")
        yield f"Serve {LISTS} lists", serve(run, users)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, default=200_000_000)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="where the files go")
    options = parser.parse_args()
    peers = dict(costs(options.events // 10, options.items, options.folder))
    print(HEADER)
    for work, mine in costs(options.events, options.items, options.folder):
        growth, speed = mine.peak_mb / peers[work].peak_mb, mine.rate / peers[work].rate
        cells = (f"{x.seconds:,.0f} s, {x.peak_mb:,.0f} MB, {x.rate:,.0f}/s" for x in (mine, peers[work]))
        met = mine.peak_mb < MOST_MB and growth <= MOST_GROWTH and speed >= LEAST_RATE
        ratios, target = f"{growth:.2f}x the memory, {speed:.2f}x the rate", f"4 GB, {MOST_GROWTH}x, {LEAST_RATE}x"
        print(row(work, next(cells), next(cells), ratios, target, met), flush=True)


if __name__ == "__main__":
    main()
