import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import SMALL, assignments, recx, recx_json, refused

TRAIN = ["train", "--model", "starrec", "--dataset", "cycle", *assignments(**SMALL, epochs=2)]


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["models"], [*TRAIN, "--dry-run"]], ids=str)
def test_quick_commands_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "recbole_ext", *arguments]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " click" in imported and " torch" not in imported


def test_an_unknown_flag_points_to_set_where_a_command_has_it():
    assert "--set KEY=VALUE" in refused(None, "train", "--epochs", 3)
    assert "--set" not in refused(None, "models", "--epochs", 3)


@pytest.mark.slow
def test_train_prints_the_result_file(cycle):
    result = recx_json(*TRAIN, "--seed", 7)
    assert (result["format"], result["model"], result["dataset"], result["seed"]) == (2, "STARRec", cycle, 7)
    assert result["protocol"] == {"split": "leave-one-out", "mode": "full", "mask_seen": False}
    assert {"step", "loss", "train_seconds", "valid"} <= set(result["history"][1]) and result["peak_memory_mb"] > 0
    assert result["history"][0]["loss"] != recx_json(*TRAIN)["history"][0]["loss"]
    assert sorted(path.name for path in Path().iterdir()) == ["dataset_atomic", "runs"]
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.slow
def test_train_ends_with_a_table_of_protocols(cycle):
    lines = recx(*TRAIN).stdout.splitlines()
    assert "leave-one-out" in lines[-7] and "ndcg@10" in lines[-7]
    assert [line.split(",")[0] for line in lines[-6:]] == [
        "full",
        "full",
        "uni100",
        "pop100",
        "uni100",
        "pop100",
    ]


def test_evaluate_repeats_each_row_of_the_table(cycle):
    reports = recx_json(*TRAIN, "--output", "run")["protocols"]
    recbole = ["--set", "sampler=recbole"]
    flags = [
        [],
        ["--mask-seen"],
        *(["--mode", mode, *rules] for rules in ([], recbole) for mode in ("uni100", "pop100")),
    ]
    assert [recx_json("evaluate", "run", *row) for row in flags] == reports
    assert recx_json("evaluate", "run", "--valid")["valid"] == json.loads(Path("run/result.json").read_text())["valid"]
    assert "map@3" in recx_json("evaluate", "run", *assignments(topk=[3], metrics=["MAP"]))["test"]
    refused("bad_setting", "evaluate", "run", "--set", "hidden_size=32", fixed=["hidden_size"])


def test_a_dry_runs_output_is_a_config_file():
    Path("all.yaml").write_text(recx(*TRAIN, "--dry-run").stdout)
    assert recx_json("train", "--config", "all.yaml", "--dry-run") == recx_json(*TRAIN, "--dry-run")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--model", "Pop"], "--dataset"),
        (["train", "--dataset", "cycle", "--set", "epoch=3"], "Did you mean epochs"),
        ([*TRAIN, "--config", "absent.yaml"], "absent.yaml"),
        ([*TRAIN, "--dataset", "../x"], "--data-path"),
        (TRAIN, "no data set cycle"),
        (["train", "--resume", "absent"], "not a run folder"),
        (["evaluate", "absent"], "not a run folder"),
    ],
    ids=str,
)
def test_bad_input_exits_with_2_and_one_message(arguments, message):
    result = recx(*arguments, "--json", status=2)
    assert message in result.stderr.splitlines()[-1] and not result.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_gpu_is_named(cycle):
    assert "no CUDA device" in refused("unsupported", *TRAIN, "--device", "cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_run_trained_on_a_gpu_scores_the_same_on_the_cpu(cycle):
    result = recx_json(*TRAIN, "--device", "cuda", "--output", "run")
    assert recx_json("evaluate", "run", "--device", "cpu")["test"] == pytest.approx(result["test"], abs=0.02)


def test_every_listed_model_can_be_named():
    names = [row["name"] for row in recx_json("models")]
    assert {"STARRec", "M2Rec", "AutoCDSR", "MRFF", "FedAli", "PCTM", "NARM"} < {*names}
    assert [recx_json("train", "--model", x.lower(), "--dataset", "any", "--dry-run")["model"] for x in names] == names


def test_the_doctor_finds_a_wrong_kernel(monkeypatch):
    assert all(recx_json("doctor")["checks"].values())
    monkeypatch.setattr("recbole_ext.ops.transport._balance", lambda *_: None)
    assert "sinkhorn kernel WRONG" in " ".join(recx("doctor", status=1).stdout.split())


def test_the_help_has_each_commands_whole_summary():
    assert "..." not in recx("--help").stdout.partition("Commands:")[2]
