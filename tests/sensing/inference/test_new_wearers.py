"""`recx personalize` adds a client to a copy of a run, and `recx evaluate --on` scores new recordings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from sklearn.metrics import f1_score

import recbole_ext
from recbole_ext import registry
from recbole_ext.data.dataset import Split
from recbole_ext.files import file_digest
from recbole_ext.runs.folder import Run
from recbole_ext.sensing.inference.run_models import repeats
from tests.convert.support import convert, saved
from tests.sensing.support import TINY, waves, write_samples
from tests.support import ROOT, Recorder, recx, recx_json, refused

LEARNS = TINY | {"rounds": 3, "local_epochs": 2, "learning_rate": 0.01, "eval_step": 0, "tensorboard": False}
CLASSES = np.array(["run", "sit", "=walk"])  # Not in the run's order.


def train(model="FedAvg", **settings):
    return recbole_ext.train(model, "waves", "run", LEARNS | settings)


def wearer(turn=1, each=10, seed=1):
    """With `turn`, the sensor is worn another way round, so that each class looks like the next."""
    y = np.repeat(np.arange(3), each)
    level = 2 * np.eye(6)[(np.array([2, 0, 1])[y] + turn) % 3]
    x = np.random.default_rng(seed).normal(size=(len(y), 32, 6)) + level[:, None] + 5
    return {"x": x.astype(np.float32), "y": y, "classes": CLASSES}


def npz(arrays, name="new.npz"):
    np.savez(name, **arrays)
    return name


def personalize(file, *flags, run="run", client="ann", output="mine", status=0):
    result = recx("personalize", run, file, "--client", client, "--output", output, "--json", *flags, status=status)
    assert not list(Path().glob(".*.partial")) and not (status and Path("mine").exists())
    return result.stderr if status else json.loads(result.stdout)


def digests(folder):
    return {path.name: file_digest(path) for path in Path(folder).glob("[!.]*.*")}


def f1(run, arrays, client=None, rows=slice(None)):
    labels = [answer.label for answer in run.predict(arrays["x"][rows], client)]
    return pytest.approx(100 * f1_score(arrays["classes"][arrays["y"][rows]], labels, average="macro"), abs=0.006)


@pytest.mark.slow
@pytest.mark.parametrize("model", [entry.name for entry in registry.SENSING_MODELS if entry.learns])
def test_every_strategy_learns_a_new_wearer_and_changes_no_other_answer(model):
    result, arrays, held = train(model), wearer(), np.arange(30) % 10 >= 7
    files, record = digests("run"), personalize(npz(arrays), "--epochs", 50, "--learning-rate", 0.01)
    assert digests("run") == files
    old, new = recbole_ext.load("run"), recbole_ext.load("mine")
    least = 70 if model == "FedPAC" else 80  # It pulls features to the others' classes, which this wearer has swapped.
    assert record["before"] < 40 and record["after"] > least and record["helped"]
    assert new.clients == [*old.clients, "ann"] and record["after"] == f1(new, arrays, "ann", held)
    has_global = "global" in result["test"]
    for client in ["2/leg", *[None] * has_global]:
        assert new.predict(arrays["x"], client) == old.predict(arrays["x"], client)
    others = [None] if has_global else old.clients
    assert record["before"] == pytest.approx(np.mean([f1(old, arrays, c, held).expected for c in others]), abs=0.006)
    report = new.evaluate()
    assert report["test"] == result["test"] and report["added_clients"] == {"ann": record}


def test_a_client_keeps_the_global_model_if_their_own_is_worse():
    train(rounds=8)
    record, x = personalize(npz(arrays := wearer(turn=0)), "--epochs", 3, "--learning-rate", 5), arrays["x"]
    assert record["kept"] == "global" and record["after"] == record["before"] > record["trained"]
    assert "keeps the global model" in " ".join(record["warnings"])
    assert (run := recbole_ext.load("mine")).predict(x, "ann") == run.predict(x)


def added_weights(folder):
    tensors = safetensors.torch.load_file(Path(folder, "added-clients.safetensors"))
    return torch.cat([value.flatten() for name, value in sorted(tensors.items()) if "/weights/" in name])


@pytest.mark.slow
def test_held_out_samples_never_change_the_model_and_the_strategys_penalty_does():
    train("FedProx", rounds=1)
    personalize(npz(arrays := wearer()), "--epochs", 2)
    arrays["x"][np.arange(30) % 10 >= 7] += 1
    personalize(npz(arrays), "--epochs", 2, output="changed")
    assert torch.equal(added_weights("mine"), added_weights("changed"))
    Path("run/digests.json").unlink()
    text = Path("run/settings.yaml").read_text()
    Path("run/settings.yaml").write_text(text.replace("proximal_weight: 0.2", "proximal_weight: 0.0"))
    personalize("new.npz", "--epochs", 2, output="plain")
    assert not torch.equal(added_weights("mine"), added_weights("plain"))


@pytest.mark.slow
def test_the_new_folder_is_a_whole_run_that_refuses_more_rounds():
    result = train("FedAli", pretrain_epochs=1, rounds=2)
    first = personalize(npz(arrays := wearer()), "--epochs", 2)
    shutil.rmtree("run")
    personalize(npz(wearer(2), "bo.npz"), "--epochs", 2, run="mine", client="bo", output="both")
    files = digests("both")
    recorded = {name: digest for group in Run(Path("both")).digests().values() for name, digest in group.items()}
    assert recorded == {name: digest for name, digest in files.items() if name != "digests.json"}
    assert recx_json("predict", "both", "new.npz", "--client", "ann") == recx_json(
        "predict", "mine", "new.npz", "--client", "ann"
    )
    assert recbole_ext.load("both").predict(arrays["x"], "bo") != recbole_ext.load("both").predict(arrays["x"], "ann")
    assert f"{first['after']:.2f}" in recx("evaluate", "both").stdout.partition("Added clients")[2]
    assert recx_json("train", "--resume", "both")["test"] == result["test"]
    assert "cannot be trained further" in refused("unsupported", "train", "--resume", "both", "--set", "rounds=9")
    comparison = recx_json("compare", "mine", "both")
    assert comparison["comparisons"][0]["difference"] == 0 and "'ann', 'bo'" in comparison["warnings"][-1]
    assert digests("both") == files

    Path("both/added-clients.safetensors").write_bytes(Path("mine/added-clients.safetensors").read_bytes())
    assert "added-clients.safetensors is damaged" in refused("damaged", "predict", "both", "new.npz")
    Path("both/added-clients.safetensors").unlink()
    assert "is missing" in refused("damaged", "evaluate", "both")
    Path("mine/pretrained.safetensors").unlink()
    rejected = recx("personalize", "mine", "new.npz", "--client", "cy", "--output", "third", status=2)
    assert "pretrained.safetensors is missing" in rejected.stderr and not Path("mine/pretrained.safetensors").exists()


@pytest.mark.slow
def test_bad_requests_are_refused_and_doubts_are_stated():
    write_samples(waves() | {"rate": np.array(50.0), "channels": np.array(list("abcdef"))})
    train(clip_update=9, noise_multiplier=1e-3)
    file, arrays = npz(wearer(turn=0)), wearer(turn=0)
    assert "already has a client '1/arm'" in personalize(file, client="1/arm", status=2)
    assert "printable" in personalize(file, client="", status=2)
    assert "never changed" in personalize(file, output="run/inner", status=2)
    assert "already in use" in personalize(file, output="dataset_atomic", status=2)
    assert "Cannot make" in personalize(file, output="new.npz/run", status=2)
    assert "--epochs" in personalize(file, "--epochs", 0, status=2)
    assert "--learning-rate" in personalize(file, "--learning-rate", "nan", status=2)
    assert "do not apply" in personalize(file, "--label", "y", status=2)
    misspelt = {"classes": np.array(["Run", "sit", "=walk"])}
    for change, message in (
        (wearer(each=2), "too short"),
        ({"y": np.zeros(30, int)}, "too few classes"),
        ({"x": arrays["x"][::10].repeat(10, 0)}, "do not overlap"),
        ({"x": arrays["x"][:, :16]}, "takes (32, 6)"),
        ({"rate": 25}, "has the rate 25"),
        ({"channels": list("fedcba")}, "has the channels f, e"),
        ({"subject": np.arange(30) % 2}, "2 wearers"),
        ({"classes": np.arange(3)}, "matched by name"),
        (misspelt, "Did you mean run?"),
    ):
        assert message in personalize(npz(arrays | change, "bad.npz"), status=2)

    record = personalize("bad.npz", "--unknown", "skip", "--epochs", 1, "--learning-rate", 1e-9)
    assert record["missing_classes"] == ["run"] and record["counts"]["samples"] == 20 and record["helped"] is False
    for text in ("lacks the classes 'run'", "Only 6 samples", "did not help", "No privacy guarantee covers"):
        assert text in " ".join(record["warnings"])
    known = {name: values[:36] if len(values) == 216 else values for name, values in waves().items()}
    assert "that the run trained on" in " ".join(personalize(npz(known), "--epochs", 1, output="known")["warnings"])
    with pytest.warns(UserWarning, match="scale is far"):
        recbole_ext.load("run").personalize(npz(arrays | {"x": arrays["x"] / 9.8}), "g", "in-g", epochs=1)
    Path("run/result.json").unlink()
    assert "not finished" in refused("no_data", "personalize", "run", file, "--client", "a", "--output", "b")


@pytest.mark.parametrize("says_where", [True, False])
def test_no_held_out_window_overlaps_a_training_window(says_where):
    train(rounds=1)
    signal, starts = np.random.default_rng(1).normal(5, 1, (3, 200, 6)), np.tile(np.arange(20) * 8, 3)
    y = np.repeat(np.arange(3), 20)
    arrays = {"x": np.stack([signal[k, s : s + 32] for k, s in zip(y, starts, strict=True)]), "y": CLASSES[y]}
    personalize(npz(arrays | ({"recording": y, "start": starts} if says_where else {})), "--epochs", 1)
    parts = safetensors.torch.load_file("mine/added-clients.safetensors")["0/parts"].numpy()
    assert parts.tolist() == ([Split.TRAIN] * 14 + [Split.CONTEXT] * 3 + [Split.TEST] * 3) * 3


def test_repeats_are_found_across_precisions_but_not_in_padding():
    signal = np.random.default_rng(0).normal(size=(200, 6)).astype(np.float32)
    signal[:8] = signal[100:108] = 0
    x = np.stack([signal[start : start + 32] for start in range(160)])
    expected = [start <= 64 for start in range(160)]  # These share at least eight steps with the first or the 40th.
    assert repeats(x, x.astype(np.float16), np.array([0, 40])).tolist() == expected


def table(name, labels, wearers=("ann",), unit="m/s2", hertz=50, rows=160):
    cases = [(who, label) for who in wearers for label in labels for _ in range(rows)]
    x = np.random.default_rng([len(cases), hertz]).normal(size=(len(cases), 2))
    lines = [f"{i / hertz},{who},{x[i, 0] + 4 * len(y):.3f},{x[i, 1]:.3f},{y}" for i, (who, y) in enumerate(cases)]
    return saved(name, "\n".join([f"time_s,member,ax ({unit}),ay ({unit}),doing", *lines]))


@pytest.mark.slow
def test_a_table_is_read_as_the_training_data_was():
    flags = ["--subject", "member", "--label", "doing", "--window", 16, "--where", "doing!=x"]
    convert("sensors", table("old.csv", ["sit", "walk", "x"], ["p", "q"]), *flags)
    recbole_ext.train("FedAvg", "toy", "run", LEARNS)
    assert "different units" in personalize(table("g.csv", ["sit", "walk"], unit="g"), status=2)
    assert "unbroken stretch" in personalize(table("short.csv", ["sit", "walk"], rows=9), status=2)
    renamed = saved("renamed.csv", table("new.csv", ["sit", "walk"]).read_text().replace("doing", "what"))
    assert "--label" in personalize(renamed, status=2)
    both = table("both.csv", ["sit", "walk", "x"], ["ann", "bo"], hertz=100)
    assert "--where" in personalize(both, status=2)
    record = personalize(both, "--where", "member=ann", "--unknown", "skip")
    assert record["counts"] == {"samples": 10, "train_targets": 8, "test_cases": 2, "unused": 0}
    assert (record["epochs"], record["learning_rate"]) == (50, 0.001)
    assert personalize(renamed, "--label", "what", "--epochs", 1, output="second")["counts"]["samples"] == 20
    assert personalize(table("x.csv", ["sit", "walk", "x"]), "--epochs", 1, output="third")["counts"]["samples"] == 20
    assert [row["label"] for row in recx_json("predict", "mine", "new.csv", "--client", "ann")][9:11] == ["sit", "walk"]

    convert("sensors", both, *flags, "--rate", 50)
    assert recx_json("evaluate", "mine", "--on", "toy")["own_models"] == {"ann": "ann"}
    convert("sensors", "g.csv", *flags)
    assert "different units" in refused("mismatch", "evaluate", "mine", "--on", "toy")


@pytest.mark.slow
def test_images_come_in_a_folder_for_each_class():
    recbole_ext.train("FedPer", "digits", "run", TINY | {"rounds": 1, "n_clients": 2, "eval_step": 0})
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 128, (12, 8, 8), np.uint8)):
        Path("new", str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels + index % 2 * 127).save(f"new/{index % 2}/{index}.png")
    saved("new/0/broken.png", "")
    assert "--skip-bad-rows" in personalize("new", status=2)
    record = personalize("new", "--skip-bad-rows")
    assert record["missing_classes"] == list("23456789") and record["counts"]["test_cases"] == 4
    assert recx_json("predict", "mine", "new/1/11.png", "--client", "ann")[0]["label"] in "01"


def test_a_run_of_the_first_release_gets_a_client_and_other_tasks_do_not():
    stored = ROOT / "tests" / "stored" / "format-1"
    shutil.copytree(stored / "FedAli", "run")
    length = recbole_ext.load("run")._trained.shape[0]
    arrays = wearer() | {"x": wearer()["x"][:, :length]}
    record = personalize(npz(arrays), "--epochs", 2)
    report = recbole_ext.load("mine", progress=(progress := Recorder())).evaluate()
    assert report["test"] == json.loads(Path("run/result.json").read_text())["test"] and len(progress.warnings) == 1
    assert report["added_clients"]["ann"] == record and digests("run") == digests(stored / "FedAli")
    shutil.rmtree("mine")
    assert "windows or images" in personalize("new.npz", run=stored / "STARRec", status=2)


@pytest.mark.slow
def test_new_recordings_are_scored_with_the_runs_classes_statistics_and_clients():
    train("FedAli", holdout_subjects="3", matching="cosine")
    personalize(npz(wearer()), "--epochs", 5)
    arrays = wearer(turn=0, each=16, seed=2)
    arrays["x"][..., 0] += 1.2  # Statistics of the new data would take this shift out.
    arrays |= {"subject": np.arange(48) % 4 + 1, "subjects": np.array(["2", "3", "ann", "new"])}
    write_samples(arrays | {"position": np.array(["leg"] * 48)}, "later")
    run = recbole_ext.load("mine", progress=(progress := Recorder()))
    report = run.evaluate(on="later")
    assert report["test"]["global"] == f1(run, arrays) and not progress.warnings
    assert report["own_models"] == {"2/leg": "2/leg", "ann/leg": "ann"}
    own = [f1(run, arrays, client, arrays["subject"] == subject) for subject, client in ((1, "2/leg"), (3, "ann"))]
    assert [report["test_by_client"][name]["personalization"] for name in report["own_models"]] == own
    assert report["test"]["personalization"] == pytest.approx(np.mean([one.expected for one in own]), abs=0.006)
    assert report["test_by_client"]["new/leg"] == {"global": f1(run, arrays, None, arrays["subject"] == 4)}
    shown = recx("evaluate", "mine", "--on", "later", "--set", "matching=sinkhorn").stdout
    assert all(text in shown for text in ("the data set is later", "2 of 4 clients", "new/leg", "Sinkhorn matching"))

    again = run.evaluate(on="waves")
    assert again["protocol"]["trained_on"] == run._trained.counts()["train_targets"]
    assert "are left out, because they repeat or overlap" in progress.warnings[0]
    write_samples(arrays | {"classes": np.array(["run", "swim", "fly"])}, "other")
    assert run.evaluate(on="other")["counts"]["unknown_labels"] == 32 and "'swim'" in progress.warnings[-1]
    write_samples(arrays | {"x": arrays["x"][..., :3]}, "other")
    for name, message in (("other", "takes (32, 6)"), ("digits", "takes (32, 6)"), ("ml-100k", "interaction log")):
        assert message in recx("evaluate", "mine", "--on", name, status=2).stderr


def test_without_a_global_model_each_clients_model_is_scored_on_new_wearers():
    train("FedPer", partition="dirichlet", n_clients=2, dirichlet_alpha=1, rounds=1)
    write_samples((arrays := wearer(turn=0)) | {"subject": np.ones(30, int)}, "later")
    report = (run := recbole_ext.load("run")).evaluate(on="later")
    expected = np.mean([f1(run, arrays, client).expected for client in run.clients])
    assert report["test"] == {"generalization": pytest.approx(expected, abs=0.006)}
    assert not report["own_models"]  # The partition's client 1 is not the subject 1.
