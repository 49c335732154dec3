"""What test_two_hosts.py runs inside a network namespace of its own, which is the first host.

The second host is another namespace. One virtual cable joins the two, and nothing else can be reached from either.
"""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

import recbole_ext
from recbole_ext import mapped
from recbole_ext.progress import Progress
from tests.federated.flower.support import UNSEEDED
from tests.sensing.support import TINY
from tests.support import SMALL, Recorder

FIRST, SECOND, PORT = "192.0.2.1", "192.0.2.2", "9092"
RANKS = SMALL | {"epochs": 2, "train_batch_size": 8, "checkpoint_steps": 3, "device": "cpu", "dropout_prob": 0.2}
SITES = TINY | UNSEEDED | {"eval_step": 0, "rounds": 4}
OUTAGE = 3  # Seconds.


def run(command):
    subprocess.run(command.split(), check=True, capture_output=True)


def cable(state):
    run(f"ip link set first {state}")


@contextmanager
def started(*command, log=None, **variables):
    with Path(log or os.devnull).open("w") as file:
        process = subprocess.Popen(command, env=os.environ | variables, stderr=file, start_new_session=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # torchrun then ends its ranks.
            process.wait(60)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def second_host():
    """Yields the words that run a command there."""
    with started("unshare", "--net", "sleep", "600") as holder:
        wait_until(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
        there = f"nsenter --target {holder.pid} --net"
        run(f"ip link add name first type veth peer name second netns {holder.pid}")
        for prefix, name, address in (("", "first", FIRST), (there, "second", SECOND)):
            for command in ("link set lo up", f"address add {address}/24 dev {name}", f"link set {name} up"):
                run(f"{prefix} ip {command}")
        yield there.split()


class Outages(Progress):
    """A short one in the first epoch, and in the second one that lasts."""

    def note(self, text):
        if text.startswith("Epoch 1, step 3 "):
            cable("down")
            threading.Timer(OUTAGE, cable, ["up"]).start()
        if text.startswith("Epoch 2, step 6 "):
            cable("down")
            Path("cut").touch()


def rank(task):
    mapped.LARGE = 60  # Each host then maps shards of its own.
    if task == "begin":
        recbole_ext.train("STARRec", "cycle", "cut off", RANKS, progress=Outages())
    else:
        recbole_ext.resume("cut off")
        recbole_ext.train("STARRec", "cycle", "whole", RANKS)


def torchrun(there):
    for port, task in enumerate(("begin", "resume"), 29500):
        with ExitStack() as stack:
            options = f"-m torch.distributed.run --nnodes 2 --master-addr {FIRST} --master-port {port}".split()
            hosts = [
                stack.enter_context(
                    started(
                        *(
                            *prefix,
                            sys.executable,
                            *options,
                            f"--node-rank={number}",
                            "-m",
                            __spec__.name,
                            "rank",
                            task,
                        ),
                        log=f"{task}-{name}.log",
                        GLOO_SOCKET_IFNAME=name,
                        OMP_NUM_THREADS="1",
                    )
                )
                for number, (prefix, name) in enumerate((([], "first"), (there, "second")))
            ]
            if task == "begin":
                wait_until(lambda: Path("cut").exists() or hosts[0].poll() is not None)  # noqa: B023
                for host in hosts:
                    for process in (*psutil.Process(host.pid).children(), host):
                        process.kill()
                cable("up")
            else:
                assert [host.wait(120) for host in hosts] == [0, 0]


class Cutter(Recorder):
    """Cuts the cable after the first round, and restores it once the other host's site is missed."""

    def note(self, text):
        super().note(text)
        if text.startswith("Round 1"):
            cable("down")

    def warn(self, text):
        super().warn(text)
        if "is lost" in text:
            cable("up")


def flower(there):
    key = "-newkey rsa:2048 -nodes -keyout link.key -out link.crt"
    run(f"openssl req -x509 {key} -subj /CN=hub -addext subjectAltName=IP:{FIRST},IP:127.0.0.1")
    trust, recx = ["--root-certificates", "link.crt"], [sys.executable, "-m", "recbole_ext", "flower"]
    link = ["link", "--host", "0.0.0.0", "--port", PORT, "--certificate", "link.crt", "--key", "link.key", *trust]
    with ExitStack() as stack:
        stack.enter_context(started(*recx, *link, log="link.log"))
        wait_until(lambda: "is ready" in Path("link.log").read_text())
        for site, prefix in (("a", []), ("b", there)):
            node = ["node", "--address", f"{FIRST}:{PORT}", "--dataset", site, "--output", f"site-{site}", *trust]
            stack.enter_context(started(*prefix, *recx, *node, log=f"{site}.log"))
        at_sites = {"engine": "flower", "flower_address": f"127.0.0.1:{PORT}", "flower_certificates": "link.crt"}
        recbole_ext.train(
            "FedAvg", "agreed", "run", SITES | at_sites | {"flower_sites": 2}, progress=(said := Cutter())
        )
    Path("said.json").write_text(json.dumps(said.warnings))


if __name__ == "__main__":
    if sys.argv[1] == "rank":
        rank(sys.argv[2])
    else:
        with second_host() as words:
            {"torchrun": torchrun, "flower": flower}[sys.argv[1]](words)
