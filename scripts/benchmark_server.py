"""A real `recx serve` on loopback under load, with its clients on the same machine.

    python scripts/benchmark_server.py RUN [--workers 2] [--clients 64] [--seconds 15]

Half the requests name a known user, and half give a history with some blocked items. All the while, 100 events arrive
in each second. The server first gets all that it can take, and then half that rate at random times, whether or not it
has answered. The peer is an empty FastAPI endpoint.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import uvloop
from benchmarks.load import EMPTY, Client, recx_serve, started

_EVENTS_PER_SECOND = 100
Body = Callable[[], dict[str, Any]]


async def _load(port: int, path: str, body: Body, clients: int, seconds: float, rate: float | None) -> list[float]:
    """Each request's seconds. With a `rate`, they count from when it was due."""
    latencies, due, generator = list[float](), time.perf_counter(), random.Random(0)
    end = due + seconds

    async def ask() -> None:
        nonlocal due
        async with Client(port) as client:
            while (start := (due := due + generator.expovariate(rate) if rate else time.perf_counter())) < end:
                if (early := start - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                await client.post(path, body())
                latencies.append(time.perf_counter() - start)

    await asyncio.gather(*(ask() for _ in range(clients)))
    return latencies


async def _together(*loads: Coroutine[Any, Any, list[float]]) -> list[list[float]]:
    return await asyncio.gather(*loads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=15)
    options, generator = parser.parse_args(), random.Random(0)
    vocabulary = json.loads((options.run / "vocabulary.json").read_bytes())
    users, items = vocabulary["user_tokens"][1:], vocabulary["item_tokens"][1:]

    def request() -> dict[str, Any]:
        if generator.random() < 0.5:
            return {"user": generator.choice(users)}
        return {
            "history": generator.choices(items, k=generator.randint(1, 20)),
            "exclude": generator.choices(items, k=5),
        }

    def event() -> dict[str, Any]:
        return {"events": [{"user": generator.choice(users), "item": generator.choice(items)}]}

    with started("-c", EMPTY) as (_, port):
        peer = len(uvloop.run(_load(port, "/recommend", request, options.clients, 3, None))) / 3
    with (
        tempfile.TemporaryDirectory() as folder,
        recx_serve(options.run, "--events", Path(folder, "events"), "--workers", options.workers) as (server, port),
    ):
        rate: float | None = None
        for title in ("At full load", "At half of that"):
            lists = _load(port, "/recommend", request, options.clients, options.seconds, rate)
            events = _load(port, "/events", event, 32, options.seconds, _EVENTS_PER_SECOND)
            latencies, taken = uvloop.run(_together(lists, events))
            reached, (median, slow) = len(latencies) / options.seconds, 1000 * np.quantile(latencies, [0.5, 0.99])
            print(f"{title}: {reached:,.0f} lists and {len(taken) / options.seconds:.0f} events a second", end="")
            print(f", median {median:.1f} ms, 99th percentile {slow:.1f} ms, no error")
            if rate is None:
                print(f"That is {reached / peer:.2f} of the rate of an empty endpoint in one process ({peer:,.0f})")
            rate = reached / 2
        processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
        print(f"Memory of its own: {sum(one.memory_full_info().uss for one in processes) / 2**20:,.0f} MB")


if __name__ == "__main__":
    main()
