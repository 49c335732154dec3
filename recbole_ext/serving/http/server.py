"""The HTTP application around the routes: its key, its limits, its errors and its log."""

import asyncio
import hmac
import json
import multiprocessing
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable, Collection
from importlib import metadata
from io import FileIO
from pathlib import Path
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from recbole_ext import machine
from recbole_ext.ctr.predictor import ClickPredictor
from recbole_ext.display import printable
from recbole_ext.errors import InputError, RecxError, WriteFailed, some
from recbole_ext.files import open_private, writing
from recbole_ext.progress import Progress
from recbole_ext.serving.http import routes
from recbole_ext.serving.http.messages import MAX_BODY, MAX_SECONDS
from recbole_ext.serving.http.service import Options, Service, sweep
from recbole_ext.serving.lists import ListingRun

_TOO_LARGE = f"The request is larger than the limit of {MAX_BODY:,} bytes."
_TOO_SLOW = f"The request did not arrive within {MAX_SECONDS} seconds."


class _BodyLimit:
    """Refuses a long body by its declared length or, where it has none, as soon as too much has arrived.

    It also refuses a body that stalls, because the server would wait for it for ever, even when told to stop.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared, arrived = int(dict(scope.get("headers", ())).get(b"content-length", 0)), 0
        deadline = asyncio.get_running_loop().time() + MAX_SECONDS

        async def in_time() -> Message:
            try:
                async with asyncio.timeout_at(deadline):
                    return await receive()
            except TimeoutError:
                raise HTTPException(408, _TOO_SLOW, {"Connection": "close"}) from None

        async def counted() -> Message:
            nonlocal arrived
            if declared <= MAX_BODY:
                arrived += len((message := await in_time()).get("body", b""))
                if arrived <= MAX_BODY:
                    return message
            raise HTTPException(413, _TOO_LARGE)

        await self._app(scope, counted, send)


class _Timely(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """uvicorn would wait for ever for a request's headers."""

    _timer: asyncio.TimerHandle | None = None

    def _watch(self, waiting: bool) -> None:
        if waiting and not self._timer:
            self._timer = self.loop.call_later(MAX_SECONDS, self._give_up)
        elif not waiting and self._timer:
            self._timer.cancel()
            self._timer = None

    def _give_up(self) -> None:
        body = bytes(_refusal(408, _TOO_SLOW).body)
        head = b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-type: application/json\r\n"
        self.transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        self.transport.close()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch(self.cycle is None or self.cycle.response_complete)

    def connection_lost(self, error: Exception | None) -> None:
        self._watch(False)
        super().connection_lost(error)


def _refusal(status: int, text: str) -> JSONResponse:
    return JSONResponse({"detail": printable(text)}, status)


async def _invalid(_: Request, error: Any) -> JSONResponse:
    """FastAPI's own answer repeats the input, which may be long, or no valid JSON."""
    if isinstance(error.body, bytes):
        return _refusal(422, "Send JSON, with the header Content-Type: application/json.")
    if (first := error.errors()[0])["type"] == "json_invalid":
        return _refusal(422, f"The body is not JSON: {first['ctx']['error']} (character {first['loc'][1]}).")
    problems = (f"{'.'.join(map(str, one['loc'][1:]))[:100] or 'body'}: {one['msg']}" for one in error.errors())
    return _refusal(422, some(problems))


async def _failed(_: Request, error: Exception) -> JSONResponse:
    return _refusal(
        400 if isinstance(error, InputError) else 507 if isinstance(error, WriteFailed) else 500, str(error)
    )


class _Front:
    """Checks the key, names the run in a header, and counts and logs each request."""

    def __init__(self, app: ASGIApp, service: Service, paths: Collection[str], log: FileIO | None) -> None:
        self._app, self._service, self._paths, self._log, self._log_fails = app, service, paths, log, False
        self._key = service.options.key and service.options.key.encode(errors="surrogateescape")

    def _is_allowed(self, scope: Scope) -> bool:
        if not self._key or scope["path"] == "/health":
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        path, metrics = scope["path"] if scope["path"] in self._paths else "other", self._service.metrics
        metrics.requests.labels(path, status).inc()
        metrics.seconds.labels(path).observe(seconds)
        if self._log:
            entry = {"time": round(time.time(), 3), "path": path, "status": status, "seconds": round(seconds, 5)}
            try:
                self._log.write(json.dumps(entry | scope[routes.ABOUT]).encode() + b"\n")
                self._log_fails = False
            except OSError as error:
                if not self._log_fails:
                    self._service.progress.warn(f"Requests are answered, but not logged: {error.strerror}.")
                self._log_fails = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, scope[routes.ABOUT] = time.perf_counter(), 500, {"run": self._service.current.name}

        async def with_run(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                name = urllib.parse.quote(scope[routes.ABOUT]["run"], safe="@").encode()
                status, message["headers"] = message["status"], [*message["headers"], (b"x-recx-run", name)]
            await send(message)

        try:
            if self._is_allowed(scope):
                await self._app(scope, receive, with_run)
            else:
                refusal = _refusal(401, "Send the server's key in the header Authorization: Bearer KEY.")
                refusal.headers["WWW-Authenticate"] = "Bearer"
                await refusal(scope, receive, with_run)
        finally:
            self._record(scope, status, time.perf_counter() - started)


def _opened_log(path: Path) -> FileIO:
    with writing(path):
        return open_private(path, "a")


def build_app(service: Service) -> FastAPI:
    about = "Send the key as a bearer token." if service.options.key else "This server has no authentication."
    about += f" A request may have {MAX_BODY:,} bytes."
    app = FastAPI(title="recx", version=metadata.version("recbole-ext"), description=about, redoc_url=None)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(RecxError, _failed)
    (routes.add_lists if isinstance(service.current.opened, ListingRun) else routes.add_samples)(app, service)
    if isinstance(service.current.opened, ClickPredictor):
        routes.add_clicks(app, service)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """The server listens only once it is warmed up, so any answer means that it is ready."""
        return {"status": "ok", **service.current.opened.about()}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        service.current.catch_up()
        return Response(service.metrics.text(), media_type="text/plain; version=0.0.4; charset=utf-8")

    log = _opened_log(service.options.request_log) if service.options.request_log else None
    app.add_middleware(_BodyLimit)
    app.add_middleware(_Front, service=service, paths={getattr(route, "path", "") for route in app.routes}, log=log)
    return app


class _Server(uvicorn.Server):
    """Between requests too, it takes in the other workers' events. A worker stops when its parent is gone."""

    service: Service

    async def on_tick(self, counter: int) -> bool:
        self.service.current.catch_up()
        parent = multiprocessing.parent_process()
        return await super().on_tick(counter) or bool(parent and not parent.is_alive())


def work(
    load: Callable[[Path], Any], options: Options, progress: Progress, listen: Callable[[], socket.socket]
) -> None:
    """Warms up, calls `listen`, and answers until the process is interrupted or terminated."""
    torch.set_num_threads(options.threads)
    machine.prepare_for_training()
    app = build_app(service := Service(load, options, progress))
    config = uvicorn.Config(app, http=_Timely, ws="none", log_level="warning", access_log=False, lifespan="off")
    server, stopped = _Server(config), threading.Event()
    server.service, follower = service, threading.Thread(target=service.follow, args=(stopped,), daemon=True)
    sweep()
    with listen() as listener:
        follower.start()
        try:
            server.run([listener])
        finally:
            stopped.set()
            follower.join()
