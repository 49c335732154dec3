"""Checks a real `recx serve` on loopback: against evaluation, under kills, and under promotions.

    python scripts/check_server.py replay RUN DATASET [--share 0.2]
    python scripts/check_server.py kills RUN [--times 20]
    python scripts/check_server.py promotions RUN OTHER_RUN [--times 10]

`replay` posts the events of DATASET that follow the run's, and asks for a user's list before each of their baskets.
With --share, it does so for that share of the users, and posts the others' events too.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import signal
import tempfile
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from benchmarks.load import Client, recx_serve

import recbole_ext
from recbole_ext.config.settings import data_folder

_CLIENTS, _MOST_REQUESTS = 8, 100_000


async def _replayed(port: int, log: pd.DataFrame, known: set[str], share: float) -> list[float]:
    """Each case's Recall. As in evaluation, a user's first basket is no case."""
    recalls, waiting = [], list[dict[str, Any]]()
    async with Client(port) as client:
        for (when, user), rows in itertools.groupby(log.itertuples(index=False), lambda row: (row.time, row.user)):
            items = [row.item for row in rows]
            if user in known and zlib.crc32(user.encode()) < share * 2**32:
                await client.post("/events", {"events": waiting})
                listed, waiting = (await client.post("/recommend", {"user": user}))["items"], []
                recalls.append(len({entry["item"] for entry in listed} & set(items)) / len(set(items)))
            known.add(user)
            waiting += [{"user": user, "item": item, "time": when} for item in items]
    return recalls


def replay(options: Any, folder: Path) -> None:
    run: Any = recbole_ext.load(options.run)
    path = data_folder(None) / options.other / f"{options.other}.inter"
    log = pd.read_csv(path, sep="\t", usecols=range(3), header=0, names=["user", "item", "time"], dtype=str)
    log["time"] = log["time"].astype(float)
    log = log[log["time"] > run.data.seconds.max()].sort_values(["time", "user"], kind="stable")
    report = run.evaluate(on=options.other)
    print(
        f"Evaluation: Recall@10 {report['test']['recall@10']} on {report['counts']['test_cases']:,} cases", flush=True
    )
    print(report["protocol"], flush=True)
    with recx_serve(options.run, "--events", folder / "events") as (_, port):
        recalls = asyncio.run(_replayed(port, log, set(run.users), options.share))
    error = np.std(recalls) / np.sqrt(len(recalls))
    print(f"The server: Recall@10 {np.mean(recalls):.4f} ± {error:.4f} on {len(recalls):,} cases, {len(log):,} events")


async def _traffic(port: int, item: str, pending: dict[int, str], done: list[str], runs: list[str]) -> None:
    """Each client posts an event and asks for a list, again and again. It first repeats one that had no answer."""

    async def ask(number: int) -> None:
        async with Client(port) as client:
            for _ in range(_MOST_REQUESTS):
                key = pending.setdefault(number, f"{random.getrandbits(64):x}x")
                await client.post("/events", {"events": [{"user": key, "item": item, "id": key}]})
                done.append(pending.pop(number))
                answer = await client.post("/recommend", {"user": key})
                assert not answer["fallback"], "the list does not know of the event"
                runs.append(answer["run"])

    await asyncio.gather(*map(ask, range(_CLIENTS)))


def _an_item(run: Path) -> str:
    return json.loads((run / "vocabulary.json").read_bytes())["item_tokens"][1]


def kills(options: Any, folder: Path) -> None:
    pending, done = dict[int, str](), list[str]()

    async def until_killed(pid: int, port: int) -> None:
        asyncio.get_running_loop().call_later(random.uniform(0.2, 1), os.killpg, pid, signal.SIGKILL)
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            await _traffic(port, _an_item(options.run), pending, done, [])

    for _ in range(options.times or 20):
        with recx_serve(options.run, "--events", folder / "events", "--workers", options.workers) as (server, port):
            asyncio.run(until_killed(server.pid, port))
    stored = Counter(json.loads(line)["id"] for line in (folder / "events").read_text().split("\n")[:-1])
    lost, doubled = len(set(done) - stored.keys()), stored.total() - len(stored)
    print(f"{options.times or 20} kills, {len(done):,} acknowledged events: {lost} lost, {doubled} doubled")


def promotions(options: Any, folder: Path) -> None:
    runs, times = list[str](), options.times or 10

    async def promoted(port: int) -> None:
        load = asyncio.create_task(_traffic(port, _an_item(options.run), {}, [], runs))
        for run in itertools.islice(itertools.cycle([Path(options.other), options.run]), times):
            await asyncio.to_thread(recbole_ext.promote, run, folder / "live", force=True)
            async with asyncio.timeout(300):
                while {name.partition("@")[0] for name in runs[-100:]} != {run.name}:
                    await asyncio.sleep(0.05)
                    if load.done():
                        load.result()
        load.cancel()

    recbole_ext.promote(options.run, folder / "live")
    with recx_serve(folder / "live", "--events", folder / "events", "--workers", options.workers) as (_, port):
        asyncio.run(promoted(port))
    print(f"{times} promotions, {2 * len(runs):,} requests: none failed")


def main() -> None:
    checks = {check.__name__: check for check in (replay, kills, promotions)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("run", type=Path)
    parser.add_argument("other", nargs="?", help="The data set, or the other run.")
    parser.add_argument("--share", type=float, default=1.0)
    parser.add_argument("--times", type=int)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checks[options.check](options, Path(folder))


if __name__ == "__main__":
    main()
