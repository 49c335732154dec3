"""A real `recx serve` on loopback under load, with its clients on the same machine.

    python scripts/benchmark_server.py RUN [--clients 16] [--requests 50000]

Half the requests name a known user, and half give a history with some blocked items. The peer is `GET /health` on the
same server, which costs only the HTTP.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

_MEMORY_SAMPLES = 5


def _posts(run: Path, count: int) -> Iterator[bytes]:
    vocabulary, generator = json.loads((run / "vocabulary.json").read_bytes()), random.Random(0)
    users, items = vocabulary["user_tokens"][1:], vocabulary["item_tokens"][1:]
    for number in range(count):
        new = {
            "history": generator.choices(items, k=generator.randint(1, 20)),
            "exclude": generator.choices(items, k=5),
        }
        body = json.dumps(new if number % 2 else {"user": generator.choice(users)})
        head = f"POST /recommend HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        yield f"{head}\r\n\r\n{body}".encode()


async def _load(port: int, requests: Iterator[bytes], clients: int) -> tuple[float, list[float], int]:
    """Seconds in all, each request's seconds, and the errors. An HTTP library would use more CPU than the server."""
    latencies, errors = [], 0

    async def client() -> None:
        nonlocal errors
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for request in requests:
            started = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            answer = json.loads(await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0])))
            latencies.append(time.perf_counter() - started)
            errors += not head.startswith(b"HTTP/1.1 200") or len(answer.get("items", range(10))) != 10
        writer.close()

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return time.perf_counter() - started, latencies, errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=50_000)
    options = parser.parse_args()
    command = [sys.executable, "-m", "recbole_ext", "serve", str(options.run), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(next(filter(None, (re.search(r"Serving on .*?:(\d+)", x) for x in server.stderr or ())))[1])
            health = iter([b"GET /health HTTP/1.1\r\nHost: recx\r\n\r\n"] * 5000)
            peer = 5000 / asyncio.run(_load(port, health, options.clients))[0]
            posts, parts, memory = list(_posts(options.run, options.requests)), [], []
            for part in range(_MEMORY_SAMPLES):
                parts.append(asyncio.run(_load(port, iter(posts[part::_MEMORY_SAMPLES]), options.clients)))
                memory.append(f"{psutil.Process(server.pid).memory_info().rss / 2**20:.0f}")
        finally:
            server.terminate()
    seconds, latencies, errors = zip(*parts, strict=True)
    rate, (median, slow) = len(posts) / sum(seconds), 1000 * np.quantile(np.concatenate(latencies), [0.5, 0.99])
    print(f"{rate:,.0f} requests a second, {rate / peer:.2f} of the rate of /health ({peer:,.0f})")
    print(f"Median {median:.1f} ms, 99th percentile {slow:.1f} ms, {sum(errors)} errors in {len(posts):,} requests")
    print(f"Memory after each fifth of the requests: {', '.join(memory)} MB")


if __name__ == "__main__":
    main()
