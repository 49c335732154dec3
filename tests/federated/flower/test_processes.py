"""Real SuperLinks and SuperNodes, on loopback."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

import recbole_ext
from recbole_ext.federated.flower.connection import Connection, secret_file
from recbole_ext.federated.flower.processes import free_port
from recbole_ext.sensing.data.loading import load_samples
from tests.federated.flower.support import CLICKS, UNSEEDED, assert_same_weights, write_click_sites, write_sensing_sites
from tests.sensing.support import TINY
from tests.support import ROOT, Recorder, assignments, recx, recx_json, settings_for


def flower_processes():
    """Those that this test started, found by their folder: an orphan is nobody's child."""
    everyone = psutil.process_iter(["cwd", "cmdline", "status"])
    here = (p for p in everyone if p.info["cwd"] == str(Path.cwd()) and p.info["status"] != psutil.STATUS_ZOMBIE)
    return [
        p
        for p in here
        if any("flower" in word or "spawn_main" in word for word in p.info["cmdline"][1:]) and p.pid != os.getpid()
    ]


class Saboteur(Recorder):
    """Kills a node, and all that it started, after the first round."""

    def note(self, text):
        if text.startswith("Round 1"):
            node = next(p for p in flower_processes() if "node" in p.info["cmdline"])
            for process in [node, *node.children(recursive=True)]:
                process.kill()


@pytest.mark.slow
def test_mrff_gives_the_local_weights_though_a_node_is_killed_and_a_proxy_is_set(monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")  # Nothing listens there.
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    options, progress = CLICKS | {"rounds": 2, "eval_step": 0}, Saboteur()
    local = recbole_ext.train("MRFF", "clicks", "local", options)
    result = recbole_ext.train("MRFF", "clicks", "flower", options | {"engine": "flower"}, progress=progress)
    assert any("started again" in warning for warning in progress.warnings)
    assert_same_weights("flower", "local")
    assert result["test"] == pytest.approx(local["test"], abs=1e-4)
    assert not psutil.wait_procs(flower_processes(), 10)[1]


def test_only_a_link_on_loopback_is_reached_without_the_users_proxies(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks://own.invalid"), monkeypatch.setenv("no_proxy", "[::1]")
    before = dict(os.environ)
    with Connection("127.0.0.2:9092", True).proxies():
        httpx.Client().close()  # It would refuse either variable.
    with Connection("hub.invalid:9092", True).proxies():
        assert os.environ == before


@pytest.mark.slow
def test_ctrl_c_stops_flower():
    class Interrupter(Recorder):
        def note(self, text):
            if text.startswith("Started a SuperLink"):
                assert len(flower_processes()) >= 3
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recbole_ext.train("MRFF", "clicks", "run", CLICKS | {"engine": "flower"}, progress=Interrupter())
    assert not psutil.wait_procs(flower_processes(), 10)[1]


@contextmanager
def running(log, *arguments):
    """`recx flower ...`, from when it is ready."""
    with Path(log).open("w") as file:
        # A shell's background job ignores SIGINT, and so would its children.
        process = subprocess.Popen(
            [sys.executable, "-m", "recbole_ext", "flower", *map(str, arguments)],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            stderr=file,
        )
    try:
        deadline = time.monotonic() + 120
        while not any(text in Path(log).read_text() for text in ("is ready", "is connected")):
            assert process.poll() is None and time.monotonic() < deadline, Path(log).read_text()
            time.sleep(0.1)
        yield process
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(30)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("openssl") and shutil.which("ssh-keygen")), reason="needs openssl and ssh-keygen")
def test_fedali_at_three_sites_with_tls_and_keys_and_a_site_that_is_killed():
    options = TINY | UNSEEDED | {"eval_step": 0}
    write_sensing_sites(load_samples(settings_for("waves", "FedAli", **options)).training_rows())
    for line in (ROOT / "docs" / "flower.md").read_text().replace("\\\n", "").splitlines():
        for name in "acd" if line.startswith("ssh-keygen") else "-" if line.startswith("openssl") else ():
            subprocess.run(line.replace("north", name), shell=True, check=True, capture_output=True)
    port, trust = free_port(), ["--root-certificates", "link.crt"]
    keys = ["--certificate", "link.crt", "--key", "link.key", *(f"--allow={name}.pub" for name in "acd")]
    at_sites = {"engine": "flower", "flower_address": f"127.0.0.1:{port}", "flower_certificates": "link.crt"}
    with ExitStack() as stack:

        def start(site):
            flags = ["--dataset", site, "--output", f"site-{site}", "--key", site, *trust]
            return stack.enter_context(running(f"{site}.log", "node", "--address", f"127.0.0.1:{port}", *flags))

        class Killer(Recorder):
            """Kills a site before the test scores are asked for, and starts it again once it is missed."""

            def note(self, text):
                if text.startswith("Round 2"):
                    nodes[1].kill()
                    self.killed = time.monotonic()

            def warn(self, text):
                if "'c' is lost" in text:
                    self.missed = time.monotonic()
                    start("c")

        stack.enter_context(running("link.log", "link", "--port", port, *keys, *trust))
        nodes, killer = [start(site) for site in "acd"], Killer()
        result = recbole_ext.train("FedAli", "agreed", "run", options | at_sites | {"flower_sites": 3}, progress=killer)
    local = recbole_ext.train("FedAli", "waves", "local", options)
    assert_same_weights("run", "local", "server/")
    assert result["secure_aggregation"] and result["test"]["global"] == local["test"]["global"]
    assert killer.missed > killer.killed and all(site["tested"] for site in result["sites"].values())
    assert json.loads(Path("site-c", result["site_run"], "result.json").read_text())["best_step"] == 2
    assert not psutil.wait_procs(flower_processes(), 10)[1] and not secret_file(port).exists()


FOREIGN = """
[project]
name = "foreign"
version = "1.0.0"
[tool.flwr.app]
publisher = "someone"
components = {serverapp = "foreign:app", clientapp = "foreign:app"}
"""


@pytest.mark.slow
def test_a_foreign_app_is_refused_and_would_run_nowhere():
    from flwr.cli.build import build_fab_from_files
    from flwr.proto.control_pb2 import StartRunRequest
    from flwr.proto.fab_pb2 import Fab
    from flwr.proto.runtime_pb2 import AcquireTaskRequest

    code = f"open({str(Path('ran').absolute())!r}, 'w')"
    content = build_fab_from_files({"pyproject.toml": FOREIGN.encode(), "foreign.py": code.encode()})[0]
    app, port = StartRunRequest(fab=Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)), free_port()

    def post(path, request, **headers):
        headers["content-type"] = "application/protobuf"
        url = f"http://127.0.0.1:{port}/v1/{path}"
        return httpx.post(url, content=request.SerializeToString(), headers=headers, trust_env=False).status_code

    with running("link.log", "link", "--port", port):
        assert post("control/start-run", app) == post("control/start-run", app, authorization="Bearer guess") == 401
        assert post("runtime/acquire-task", AcquireTaskRequest(supported_task_types=["flwr-serverapp"])) == 401
        assert secret_file(port).stat().st_mode & 0o777 == 0o600
        # Not even the coordinator can make an app run. The next run passes it over.
        assert post("control/start-run", app, authorization=f"Bearer {secret_file(port).read_text()}") == 200
        write_click_sites()
        with running("a.log", "node", "--address", f"127.0.0.1:{port}", "--dataset", "a", "--output", "site"):
            flags = ["--engine", "flower", "--address", f"127.0.0.1:{port}", "--sites", 1, *assignments(**CLICKS)]
            assert recx_json("train", "--model", "MRFF", "--dataset", "agreed", *flags)["counts"]["clients"] == 5
    assert not Path("ran").exists()
    assert "has no SuperLink" in recx("train", "--model", "MRFF", "--dataset", "agreed", *flags, status=1).stderr
