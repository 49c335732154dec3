import csv
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

import recbole_ext
from recbole_ext.errors import BadOutput, BadSetting, Damaged, NotFinite, Unsupported, WriteFailed
from recbole_ext.next_item.models.starrec import STARRec
from recbole_ext.runs.folder import locked
from tests.support import SMALL, assignments, cycles, raises, recx_json, threads, without_timing, write_sequences

SETTINGS = SMALL | {"epochs": 4}


def train(output, **settings):
    return recbole_ext.train("STARRec", "cycle", output, SETTINGS | settings)


def same_weights(name):
    from safetensors.torch import load_file

    a, b = (load_file(Path(run, name)) for run in ("whole", "cut"))
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def fail_at_write(monkeypatch, number, error):
    """Make the given file write fail just before it would take effect. Returns the list of writes."""
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == number:
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    return calls


@pytest.mark.slow
def test_a_run_cut_at_any_write_resumes_to_the_same_result(monkeypatch):
    write_sequences("cycle", cycles(users=10))
    writes = fail_at_write(monkeypatch, 0, None)
    whole = train("whole", epochs=2, refit=True)
    assert len(writes) > 10
    # A file takes three writes with its digests, so a stride of two cuts at each of the three in turn.
    for number in range(2, len(writes) + 1, 2):
        shutil.rmtree("cut", ignore_errors=True)
        fail_at_write(monkeypatch, number, KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            train("cut", epochs=2, refit=True)
        assert without_timing(recbole_ext.resume("cut")) == without_timing(whole)
        assert all(map(same_weights, ["best.safetensors", "last.safetensors", "refit.safetensors"]))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("signal_name", "after"),
    [("SIGKILL", "settings.yaml"), ("SIGKILL", "last.safetensors"), ("SIGINT", "last.safetensors")],
)
def test_a_killed_process_resumes_to_the_same_result(cycle, signal_name, after):
    long = {"epochs": 8, "stopping_step": 0}
    command = [
        "train",
        "--model",
        "STARRec",
        "--dataset",
        cycle,
        "--output",
        "cut",
        *assignments(**SETTINGS | long),
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "recbole_ext", *command],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("cut", after).exists() and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(getattr(signal, signal_name))
        messages = process.communicate()[1]
    assert not Path("cut/result.json").exists() and "Traceback" not in messages
    assert signal_name == "SIGKILL" or (process.returncode == 130 and "--resume cut" in messages)
    assert without_timing(recx_json("train", "--resume", "cut")) == without_timing(train("whole", **long))


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["adam", "adamw", "sgd", "adagrad", "rmsprop"])
def test_a_longer_run_equals_one_that_was_long_from_the_start(cycle, learner):
    options = {"learner": learner, "weight_decay": 0.01, "clip_grad_norm": 1}
    with threads(2):
        whole = train("whole", **options)
        train("cut", epochs=2, **options)
    shutil.rmtree("dataset_atomic")
    assert without_timing(recbole_ext.resume("cut", {"epochs": 4})) == without_timing(whole)


def test_resuming_a_finished_run_changes_nothing(cycle):
    assert train("run") == recbole_ext.resume("run")
    with raises("bad_setting", fixed=["learning_rate"]):
        recbole_ext.resume("run", {"learning_rate": 1})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_refused_resume_changes_nothing(cycle):
    train("run", epochs=1, refit=True)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    with pytest.raises(Unsupported, match="no CUDA"):
        recbole_ext.resume("run", {"epochs": 2, "device": "cuda"})
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == before


def test_a_full_disk_is_one_message_and_keeps_the_checkpoint(cycle, monkeypatch):
    fail_at_write(monkeypatch, 10, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(WriteFailed, match=r"last\.safetensors: No space left"):
        train("cut")
    assert Path("cut/last.safetensors").exists() and not list(Path("cut").glob("*.partial"))
    assert without_timing(recbole_ext.resume("cut")) == without_timing(train("whole"))


def test_a_nan_loss_is_one_message_and_keeps_the_checkpoint(cycle, monkeypatch):
    train("cut", epochs=2), train("whole", epochs=2)
    monkeypatch.setattr(STARRec, "prediction_loss", lambda self, states, *_: states.sum() * torch.nan)
    with pytest.raises(NotFinite, match=r"NaN or infinite in epoch 3.*checkpoint is kept"):
        recbole_ext.resume("cut", {"epochs": 3})
    assert same_weights("last.safetensors") and same_weights("best.safetensors")


def test_early_stopping_keeps_the_best_epoch(cycle):
    result = train("run", epochs=100, stopping_step=2, learning_rate=0.02)
    scores = [entry["valid"]["ndcg@10"] for entry in result["history"]]
    assert len(scores) == result["best_step"] + 2 < 100
    assert result["valid"]["ndcg@10"] == max(scores) == scores[result["best_step"] - 1]


def test_without_validation_the_last_epoch_is_kept(cycle):
    result = train("run", eval_step=0)
    assert (result["best_step"], result["valid"]) == (4, {})
    assert [bool(entry["valid"]) for entry in train("other", eval_step=2)["history"]] == [False, True] * 2


def test_the_folder_has_each_cases_rank(cycle):
    result = train("run")
    assert json.loads(Path("run/result.json").read_text()) == result
    rows = list(csv.DictReader(Path("run/ranks.csv").read_text().splitlines()))
    assert len(rows) == result["counts"]["test_cases"] == 60
    for column, report in zip(list(rows[0])[3:], result["protocols"], strict=True):
        assert sum(int(row[column]) <= 10 for row in rows) / 60 == pytest.approx(report["test"]["hit@10"], abs=1e-6)


def test_no_run_overwrites_anything(cycle):
    train("run")
    with pytest.raises(BadOutput, match="already holds a run"):
        train("run")
    with pytest.raises(BadOutput, match="not empty"):
        train("dataset_atomic")
    with locked(Path("run")), pytest.raises(BadOutput, match="Another process"):
        recbole_ext.resume("run", {"epochs": 5})


def test_a_refused_run_leaves_no_folder(cycle):
    with raises("not_found", name="cycel"):
        recbole_ext.train("SASRec", "cycel", "run")
    with pytest.raises(BadSetting, match="reads later items"):
        train("run", causal_attention=False, train_mode="one_pass")
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["run.json", "vocabulary.json", "events.safetensors", "best.safetensors"])
def test_a_damaged_file_is_named(cycle, name):
    train("run", epochs=1)
    Path("run", name).write_bytes(Path("run", name).read_bytes()[:40])
    with pytest.raises(Damaged, match=f"{name} is damaged"):
        recbole_ext.load("run").evaluate()


def test_a_newer_format_is_refused(cycle):
    train("run", epochs=1)
    Path("run/run.json").write_text('{"format": 3}')
    with pytest.raises(Unsupported, match="format 3"):
        recbole_ext.load("run")


def test_the_kept_weights_are_a_moving_average_that_resumes_exactly_and_leaves_training_alone(cycle):
    options, steps = SMALL | {"train_batch_size": 9999, "eval_step": 0, "stopping_step": 0}, []
    for epochs in (1, 2, 3):  # Of one step each.
        plain = recbole_ext.train("GRU4Rec", cycle, f"plain{epochs}", options | {"epochs": epochs})
        steps.append(safetensors.torch.load_file(f"plain{epochs}/best.safetensors"))
    recbole_ext.train("GRU4Rec", cycle, "mean", options | {"epochs": 2, "weight_average": 0.5})
    assert without_timing(recbole_ext.resume("mean", {"epochs": 3}))["history"] == without_timing(plain)["history"]
    expected = {name: (steps[0][name] + 2 * steps[1][name] + 4 * steps[2][name]) / 7 for name in steps[0]}
    torch.testing.assert_close(safetensors.torch.load_file("mean/best.safetensors"), expected)
