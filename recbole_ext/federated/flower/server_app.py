"""Makes this process the ServerApp of a new Flower run, which gives it a grid of nodes to send messages to."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import httpx
from flwr.cli.build import build_fab_from_files
from flwr.common.serde import fab_to_proto, run_from_proto
from flwr.proto.control_pb2 import StartRunRequest, StopRunRequest
from flwr.proto.runtime_pb2 import AcquireTaskRequest, PullTaskInputRequest
from flwr.serverapp import Grid
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.fab import Fab
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid

from recbole_ext.errors import ProcessFailed
from recbole_ext.federated.flower.connection import Connection

# Flower starts a run only for an app. This one is empty, and nothing ever runs it.
_APP = b"""
[project]
name = "recx"
version = "1.0.0"
[tool.flwr.app]
publisher = "recx"
components = {serverapp = "none:none", clientapp = "none:none"}
"""
_RETRY_SECONDS = 15


class _Bearer:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret.decode()

    def intercept(self, context: Any, call_next: Any) -> httpx.Response:
        context.request.headers["authorization"] = f"Bearer {self._secret}"
        return call_next(context)


def _stop(control: ControlHttpClient, run: int) -> None:
    with suppress(httpx.HTTPError):
        control.StopRun(StopRunRequest(run_id=run))


def _start(link: Connection, secret: bytes, stack: ExitStack) -> HttpGrid:
    reach = link.address, link.insecure, link.certificates()
    control = stack.enter_context(ControlHttpClient.from_server_address(*reach, [_Bearer(secret)]))
    content = build_fab_from_files({"pyproject.toml": _APP})[0]
    run = control.StartRun(
        StartRunRequest(fab=fab_to_proto(Fab(hashlib.sha256(content).hexdigest(), content, {})))
    ).run_id
    stack.callback(_stop, control, run)
    signer = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"})
    runtime = stack.enter_context(RuntimeHttpClient.from_server_address(*reach, [signer]))
    claim = AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
    while (task := runtime.AcquireTask(claim)).task.run_id != run:  # A killed command may have left an older one.
        if not task.token:
            raise ProcessFailed("Another `recx train` started on this SuperLink at the same moment. Try again.")
    grid = HttpGrid(*reach, token=task.token)
    stack.callback(grid.close)
    grid._retry_invoker.max_time = _RETRY_SECONDS
    given = grid._runtime_client.PullTaskInput(PullTaskInputRequest())
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = given.task_id, run, given.context.node_id
    grid.set_run(run_from_proto(given.run))
    (beats := HeartbeatSender(make_task_heartbeat_fn_http(grid._runtime_client))).start()
    stack.callback(lambda: beats.stop() if beats.is_running else None)
    return grid


@contextmanager
def grid_of(link: Connection, secret: bytes) -> Iterator[Grid]:
    try:
        with ExitStack() as stack:
            with link.proxies():
                grid = _start(link, secret, stack)
            yield grid
    except httpx.HTTPError as error:
        reason, advice = str(error).partition("\n")[0], "When it runs again, go on with `recx train --resume`."
        raise ProcessFailed(f"The SuperLink at {link.address} failed or refused: {reason}.", advice) from error
