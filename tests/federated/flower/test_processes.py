"""Real SuperLinks and SuperNodes, on loopback."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import recbole_ext
from recbole_ext.federated.flower.processes import _proxy_variables_for, free_port
from recbole_ext.sensing.data.loading import load_samples
from tests.federated.flower.support import CLICKS, UNSEEDED, assert_same_weights, write_sensing_sites
from tests.sensing.support import TINY
from tests.support import ROOT, Recorder, assignments, recx_json, settings_for


def flower_processes():
    """Those that this test started, found by their folder: an orphan is nobody's child."""
    everyone = psutil.process_iter(["cwd", "cmdline", "status"])
    here = (p for p in everyone if p.info["cwd"] == str(Path.cwd()) and p.info["status"] != psutil.STATUS_ZOMBIE)
    return [p for p in here if any(Path(word).name.startswith(("flower-", "flwr-")) for word in p.info["cmdline"])]


class Saboteur(Recorder):
    """Kills a node, and all that it started, once the second round is under way."""

    def note(self, text):
        if text.startswith("Round 1"):
            node = next(p for p in flower_processes() if "flower-supernode" in p.info["cmdline"])
            while len(node.children(recursive=True)) < 2:
                psutil.wait_procs([node], 0.05)
            for process in [node, *node.children(recursive=True)]:
                process.kill()


@pytest.mark.slow
def test_mrff_gives_the_local_weights_though_a_node_is_killed_mid_round_and_a_proxy_is_set(monkeypatch):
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


def test_the_users_own_proxy_exemptions_are_kept_and_a_remote_link_is_not_added(monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False), monkeypatch.setenv("NO_PROXY", "own.invalid")
    exempt = _proxy_variables_for({"address": "hub.invalid:9092"})
    assert exempt["no_proxy"] == exempt["NO_PROXY"] == "own.invalid,127.0.0.1,localhost,::1"
    assert _proxy_variables_for({"address": "127.0.0.2:9092"})["no_proxy"].endswith(",127.0.0.2")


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


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("openssl") and shutil.which("ssh-keygen")), reason="needs openssl and ssh-keygen")
def test_fedali_at_two_sites_with_tls_and_keys_made_as_the_docs_say():
    options = TINY | UNSEEDED | {"eval_step": 0}
    write_sensing_sites(load_samples(settings_for("waves", "FedAli", **options)).training_rows())
    for line in (ROOT / "docs" / "flower.md").read_text().replace("\\\n", "").splitlines():
        if line.startswith(("openssl", "ssh-keygen")):
            subprocess.run(
                line.replace("north", "a").replace("south", "b"), shell=True, check=True, capture_output=True
            )
    port, trust = free_port(), ["--root-certificates", "link.crt"]
    with ExitStack() as stack:

        def start(*arguments, **streams):
            command = [sys.executable, "-m", "recbole_ext", "flower", *arguments, *trust]
            # A shell's background job ignores SIGINT, and so would its children.
            process = subprocess.Popen(
                command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **streams
            )
            stack.callback(process.wait), stack.callback(process.send_signal, signal.SIGINT)
            return process

        keys = ["--certificate", "link.crt", "--key", "link.key", "--allow", "a.pub", "--allow", "b.pub"]
        link = start("link", "--port", str(port), *keys, stderr=stack.enter_context(Path("link.log").open("w")))
        recbole_ext.train("FedAli", "waves", "local", options)
        while "is ready" not in Path("link.log").read_text():
            assert not psutil.wait_procs([psutil.Process(link.pid)], 0.2)[0], Path("link.log").read_text()
        address = ["--address", f"127.0.0.1:{port}"]
        for site in "ab":
            start("node", *address, "--dataset", site, "--output", f"site-{site}", "--key", site)
        flags = ["--engine", "flower", *address, *trust, *assignments(**options, flower_timeout=300)]
        result = recx_json("train", "--model", "FedAli", "--dataset", "agreed", "--output", "run", *flags)
    assert_same_weights("run", "local", "server/")
    assert json.loads(Path("site-a", result["site_run"], "result.json").read_text())["best_step"] == 2
    assert not psutil.wait_procs(flower_processes(), 10)[1]
