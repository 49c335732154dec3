"""torchrun and Flower between two hosts, with a link that is cut and restored. See scenarios.py."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from recbole_ext.sensing.data.loading import load_samples
from tests.federated.flower.support import write_sensing_sites
from tests.hosts import scenarios
from tests.sensing.support import waves, write_samples
from tests.support import ROOT, settings_for, without_timing

ISOLATED = ["unshare", "--map-root-user", "--net"]
_PROBE = [*ISOLATED, "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "other"]
_HAS_TOOLS = all(map(shutil.which, ("unshare", "nsenter", "ip", "openssl")))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not _HAS_TOOLS or subprocess.run(_PROBE, capture_output=True, check=False).returncode != 0,
        reason="needs Linux's network namespaces, with unshare, nsenter, ip and openssl",
    ),
]


def play(name):
    variables = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    command = [*ISOLATED, sys.executable, "-m", scenarios.__name__, name]
    done = subprocess.run(
        command, env=variables | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=400
    )
    assert not done.returncode, "\n".join([done.stderr, *(log.read_text()[-1500:] for log in Path().glob("*.log"))])


def result_of(run):
    return json.loads(Path(run, "result.json").read_text())


def test_ranks_wait_out_a_short_outage_and_resume_exactly_after_a_long_one(cycle):
    play("torchrun")
    cut_off, whole = result_of("cut off"), result_of("whole")
    assert Path("cut").exists() and cut_off["history"][0]["train_seconds"] > scenarios.OUTAGE
    assert cut_off["ranks"] == 2 and without_timing(cut_off) == without_timing(whole)
    torch.testing.assert_close(*(load_file(f"{run}/last.safetensors") for run in ("cut off", "whole")), atol=0, rtol=0)


def test_a_site_is_missed_while_its_link_is_down_and_rejoins_by_itself():
    write_samples(waves())
    write_sensing_sites(load_samples(settings_for("waves", "FedAvg", **scenarios.SITES)).training_rows())
    play("flower")
    result = result_of("run")
    assert any("'b' is lost" in text for text in json.loads(Path("said.json").read_text()))
    assert result["history"][1]["clients"] < result["history"][0]["clients"]
    assert len(result["sites"]) == 2 and all(site["tested"] for site in result["sites"].values())
