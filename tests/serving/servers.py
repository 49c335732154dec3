"""Servers for tests: an application in this process, or `recx serve` on loopback."""

import asyncio
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

import recbole_ext
from recbole_ext.serving.http.server import build_app
from recbole_ext.serving.http.service import Options, Service
from recbole_ext.serving.http.standing_rules import RuleFlags
from tests.support import Recorder


def service_of(run, progress=None, events=None, key=None, request_log=None, **flags):
    options = Options(Path(run), RuleFlags(**flags), events and Path(events), request_log, key)
    return Service(recbole_ext.load, options, progress or Recorder())


def app_of(*arguments, **options):
    return build_app(service_of(*arguments, **options))


def together(app, path, requests):
    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
            return await asyncio.gather(*(client.request(**{"method": "POST", "url": path} | one) for one in requests))

    return asyncio.run(send())


def post(app, path="/recommend", **body):
    return together(app, path, [{"json": body}])[0]


def get(app, path, **more):
    return together(app, path, [{"method": "GET"} | more])[0]


def listed(answer):
    return [entry["item"] for entry in answer.json()["items"]]


def items(answer):
    return "".join(listed(answer))


@contextmanager
def running(*arguments):
    """Yields the process and a client."""
    command = [sys.executable, "-m", "recbole_ext", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(filter(None, (re.search(r"on (http://127.0.0.1:\d+)", line) for line in server.stderr)))[1]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield server, client
        finally:
            server.terminate()


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)
