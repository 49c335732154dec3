"""The HTTP application around the routes: its limit on bodies, its errors, and its socket."""

import asyncio
import ipaddress
import socket
from importlib import metadata
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from recbole_ext.ctr.predictor import ClickPredictor
from recbole_ext.display import printable
from recbole_ext.errors import BadOutput, InputError, RecxError, Unsupported, some
from recbole_ext.progress import Progress
from recbole_ext.serving.http import routes
from recbole_ext.serving.http.messages import MAX_BODY, MAX_SECONDS
from recbole_ext.serving.http.routes import RuleFlags, StandingRules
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
    return _refusal(400 if isinstance(error, InputError) else 500, str(error))


def build_app(opened: Any, flags: RuleFlags, progress: Progress) -> FastAPI:
    """An application that is already warmed up."""
    about = f"This server has no authentication. A request may have {MAX_BODY:,} bytes."
    app = FastAPI(title="recx", version=metadata.version("recbole-ext"), description=about, redoc_url=None)
    app.add_middleware(_BodyLimit)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(RecxError, _failed)
    if isinstance(opened, ListingRun):
        routes.add_lists(app, opened, StandingRules(opened, flags, progress))
    elif flags != RuleFlags():
        raise Unsupported("Rules go with a run that lists items, and this is a sensing run.")
    else:
        routes.add_samples(app, opened)
    if isinstance(opened, ClickPredictor):
        routes.add_clicks(app, opened)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """The server listens only once it is warmed up, so any answer means that it is ready."""
        return {"status": "ok", **opened.about()}

    return app


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise BadOutput(f"Cannot listen on {host}, port {port}: {error}. See --host and --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise each answer is delayed.
    return listener


def serve(opened: Any, flags: RuleFlags, host: str, port: int, threads: int, progress: Progress) -> None:
    """Until the process is interrupted or terminated."""
    torch.set_num_threads(threads)
    progress.note("Warming up.")
    app = build_app(opened, flags, progress)
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            progress.warn(f"There is no authentication: anyone who can reach {address} can ask for any user's list.")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        progress.note(f"Serving on {url} (its OpenAPI page is {url}/docs). Stop with Ctrl-C.")
        config = uvicorn.Config(app, http=_Timely, log_level="warning", access_log=False, lifespan="off")
        uvicorn.Server(config).run([listener])
