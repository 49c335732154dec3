"""Two gloo ranks on loopback against one process."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import recbole_ext
from recbole_ext.ops.cpu.matmul import bf16_instructions
from tests.next_item.training import ranks_script
from tests.next_item.training.ranks_script import EQUAL, PLAIN, WARM
from tests.support import HEADER, ROOT, cycles, recx, without_timing, write_file


def write_data():
    rows = [
        f"u{user}\ti{item}\t{1000 + time}\td{item % 3 % 2}"
        for user, items in enumerate(cycles(users=24))
        for time, item in enumerate(items)
    ]
    write_file("two", "\n".join([f"{HEADER}\tdomain:token", *rows]) + "\n")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder of one launch, and what each rank saw in it."""
    folder = tmp_path_factory.mktemp("torchrun")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.delenv("RECX_DATA_PATH", raising=False)
        patch.delenv("RECX_DEBUG", raising=False)
        patch.setenv("RECX_OFFLINE", "1")
        patch.setenv("RECX_HOME", str(folder / "recx-home"))
        write_data()
        recbole_ext.train("SASRec", "two", "begun_alone", PLAIN | {"epochs": 1})
        options = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m {ranks_script.__name__}"
        loopback = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        command = [sys.executable, "-m", "torch.distributed.run", *options.split()]
        with subprocess.Popen(command, env=os.environ | loopback) as torchrun:
            try:
                assert torchrun.wait(timeout=240) == 0
            finally:
                torchrun.terminate()  # It then ends its ranks, which a kill would leave behind.
    return folder, *(json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1))


def assert_close(got, expected):
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            assert_close(got[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_close(*pair)
    else:
        assert got == (pytest.approx(expected, abs=2e-4) if isinstance(expected, float) else expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", EQUAL)
def test_two_ranks_give_the_losses_and_metrics_of_one_process(launch, name):
    """Where the ranks exchange touched rows, this process steps the whole table."""
    (folder, first, second), (model, settings) = launch, EQUAL[name]
    write_data()
    alone = recbole_ext.train(model, "two", "alone", settings)
    assert (alone["ranks"], first[name]["ranks"]) == (1, 2)
    assert first[name] == second[name] == json.loads((folder / "ranks" / name / "result.json").read_text())
    assert_close(without_timing(first[name]) | {"ranks": 1}, without_timing(alone))
    assert (folder / "ranks" / name / "ranks.csv").read_text() == Path("alone/ranks.csv").read_text()
    # Adam turns rounding errors into steps where the true gradient is zero, as for the bias of attention's keys.
    tolerance = 1e-5 if settings.get("learner") == "sgd" else 2e-2
    for file in ["best.safetensors", *["refit.safetensors"] * alone["refit"]]:
        ours, theirs = (load_file(run / file) for run in (folder / "ranks" / name, Path("alone")))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.slow
def test_the_cases_reach_what_they_are_for(launch):
    _, first, _ = launch
    assert len(first["early_stop"]["history"]) == 2
    assert first["pareto"]["history"][-1]["penalty_weight"] > 0
    assert ["gradient_cosine" in entry for entry in first["warmup"]["history"]] == [False, True]


def test_each_rank_trains_on_its_own_shards_of_a_large_log(launch):
    first, second = (rank["shards"] for rank in launch[1:])
    assert first["result"] == second["result"] and not {*first["users"]} & {*second["users"]}
    assert first["targets"] + second["targets"] == first["result"]["counts"]["train_targets"]
    assert first["result"]["history"][1]["loss"] < first["result"]["history"][0]["loss"]


def test_a_run_resumes_with_another_number_of_ranks(launch):
    folder, first, _ = launch
    alone = recbole_ext.resume(folder / "begun_together", {"epochs": 2})
    assert_close(first["resumed"]["history"][0]["loss"], first["sasrec"]["history"][0]["loss"])
    assert all(one["history"][1]["loss"] < one["history"][0]["loss"] for one in (alone, first["resumed"]))
    assert (alone["ranks"], first["resumed"]["ranks"]) == (1, 2)


def test_two_ranks_start_from_an_earlier_run_as_one_process_does(launch):
    folder, first, _ = launch
    write_data()
    alone = recbole_ext.train("STARRec", "two", "alone", WARM | {"warm_start_from": str(folder / "ranks" / "starrec")})
    assert alone["warm_start"]["new_training_events"] == first["warm"]["warm_start"]["new_training_events"] > 0
    assert_close(without_timing(first["warm"])["history"], without_timing(alone)["history"])


def test_one_rank_prints_and_one_folder_is_made(launch):
    folder, first, second = launch
    [run] = (folder / "runs").iterdir()
    result = json.loads(first["json"]["out"])
    assert result == json.loads((run / "result.json").read_text()) and result["precision"] == "bf16"
    assert json.loads(first["finished"]["out"]) == first["sasrec"]
    assert second["json"] == second["finished"] == {"status": 0, "out": "", "err": ""}


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("used_folder", 2, "already holds a run"),
        ("no_data", 2, "absent"),
        ("usage", 2, "--no-such-flag"),
        ("federated", 2, "torchrun trains only centralised models"),
        ("diverged", 1, "became NaN or infinite in epoch 1"),
        ("one_rank_fails", 1, "scores hold NaN"),
    ],
)
def test_an_error_stops_every_rank_with_one_message(launch, name, status, words):
    folder, first, second = launch
    assert first[name]["status"] == second[name]["status"] == status
    said = first[name]["err"] + second[name]["err"]
    assert said.count("Error:") == 1 and words in said.partition("Error:")[2]
    assert not (folder / "refused").exists() and not (folder / "diverged" / "last.safetensors").exists()


def test_ranks_draw_different_masks(launch):
    _, first, second = launch
    assert first["masks"] and all(a != b for a, b in zip(first["masks"], second["masks"], strict=True))


def test_one_rank_can_score_a_run_alone(launch):
    _, first, _ = launch
    assert first["served"]["test"] == first["sasrec"]["test"]


@pytest.mark.skipif(not bf16_instructions(), reason="needs a processor with bf16 instructions")
@pytest.mark.parametrize("model", ["STARRec", "AutoCDSR"])
def test_bf16_stays_near_float32_and_keeps_float32_weights(model):
    write_data()
    settings = PLAIN | {"epochs": 1}
    full, half = (recbole_ext.train(model, "two", name, settings | {"precision": name}) for name in ("float32", "bf16"))
    assert 0 < abs(full["history"][0]["loss"] - half["history"][0]["loss"]) < 0.1
    assert {weight.dtype for weight in load_file("bf16/best.safetensors").values()} == {torch.float32}


def test_without_bf16_instructions_training_is_in_float32_and_says_so(monkeypatch):
    for module in ("next_item.job", "ops.precision"):
        monkeypatch.setattr(f"recbole_ext.{module}.bf16_instructions", lambda: None)
    write_data()
    for name in ("float32", "bf16"):
        options = ("--output", name, "--device", "cpu", "--set", "epochs=1", "--set", f"precision={name}")
        said = recx("train", "--model", "STARRec", "--dataset", "two", *options).stderr
        assert ("precision bf16 has no effect" in said) == (name == "bf16")
    torch.testing.assert_close(*(load_file(f"{name}/best.safetensors") for name in ("float32", "bf16")), rtol=0, atol=0)
