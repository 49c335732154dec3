"""Real servers on loopback, and a client that is light enough to share their cores."""

import asyncio
import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

EMPTY = """
import socket, sys, fastapi, uvicorn
app, listener = fastapi.FastAPI(), socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
@app.post("/recommend")
async def nothing():
    return {}
print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
"""


@contextmanager
def started(*arguments: Any) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """A Python process that serves, in a process group of its own, and its port."""
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            lines = server.stderr or ()
            port = int(next(filter(None, (re.search(r"Serving on .*?:(\d+)", line) for line in lines)))[1])
            threading.Thread(target=sys.stderr.writelines, args=(lines,), daemon=True).start()
            yield server, port
        finally:
            server.terminate()
            server.wait()


def recx_serve(*arguments: Any) -> Any:
    return started("-m", "recbole_ext", "serve", *arguments, "--port", 0)


class Client:
    """One connection. An HTTP library would use more CPU than the server."""

    def __init__(self, port: int) -> None:
        self._port = port

    async def __aenter__(self) -> "Client":
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Any status but 200 is an error."""
        text = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(text)}"
        self._writer.write(f"{head}\r\n\r\n{text}".encode())
        answer = await self._reader.readuntil(b"\r\n\r\n")
        content = await self._reader.readexactly(int(answer.partition(b"content-length: ")[2].split()[0]))
        if not answer.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"{path} failed: {content!r}")
        return json.loads(content)
