"""ONNX Runtime gives what `recx predict` gives."""

import json
from pathlib import Path

import duckdb
import numpy as np
import onnxruntime
import pandas as pd
import pytest

import recbole_ext
from tests.federated.flower.support import CLICKS, write_clicks
from tests.sensing.support import AS_PUBLISHED, TINY, waves, write_samples
from tests.support import recx, recx_json, refused

pytestmark = pytest.mark.slow


def exported(folder, *flags):
    record = recx_json("export", "run", "--onnx", "--output", folder, *flags)
    assert record == json.loads(Path(folder, "export.json").read_text())
    return record, onnxruntime.InferenceSession(Path(folder, "model.onnx"))


@pytest.mark.parametrize(
    ("model", "dataset", "options"),
    [
        ("FedAli", "waves", {}),
        ("FedAli", "waves", AS_PUBLISHED),
        ("FedRidge", "waves", {}),
        ("FedAvg", "images", {}),
        ("FedAvg", "images", AS_PUBLISHED),
        ("FedRidge", "images", {}),
    ],
)
def test_a_classifier_takes_samples_in_their_own_units(model, dataset, options):
    arrays = waves()
    if dataset == "images":
        arrays["x"] = (arrays["x"][:, :30].reshape(-1, 9, 10, 2) * 20).clip(0, 255).astype(np.uint8)
        del arrays["recording"], arrays["start"]
    write_samples(arrays, dataset)
    recbole_ext.train(model, dataset, "run", TINY | options)
    samples, answers = arrays["x"][::7], {}
    for client in (None, "2/leg"):
        record, session = exported(f"{client}".replace("/", "-"), *(["--client", client] if client else []))
        [answers[client]] = session.run(None, {"samples": samples.astype(np.float32)})
        labels, chances = zip(*recbole_ext.load("run").predict(samples, client), strict=True)
        assert tuple(record["classes"][index] for index in answers[client].argmax(1)) == labels
        np.testing.assert_allclose(answers[client].max(1), chances, atol=2e-3)
    assert not np.allclose(*answers.values(), atol=1e-6)


@pytest.mark.parametrize("model", ["MRFF", "FedHSTU", "FedLLaMA", "FedNCF"])
def test_a_click_model_gives_a_users_probabilities_from_their_history(model):
    write_clicks()
    recbole_ext.train(model, "clicks", "run", CLICKS | {"private_learning_rate": 0.05})
    log = pd.read_csv("dataset_atomic/clicks/clicks.inter", sep="\t").rename(columns=lambda name: name.split(":")[0])
    _, session = exported("own", "--client", "7")
    items, history = [row[0] for row in duckdb.read_parquet("own/items.parquet").fetchall()], log[log["user_id"] == 7]
    request = {
        "items": np.array([items.index(str(item)) for item in history["item_id"]]),
        "candidates": np.arange(len(items)),
    }
    request["clicks"] = history["label"].to_numpy(np.float32)

    def answer(session):
        return session.run(None, request)[0]

    np.testing.assert_allclose(answer(session), recbole_ext.load("run").predict(["7"] * len(items), items), atol=1e-5)
    assert not np.allclose(answer(exported("new")[1]), answer(session), atol=1e-5)


def test_refusals_leave_no_folder():
    write_samples(waves())
    recbole_ext.train("FedPer", "waves", "run", TINY)
    assert "no global model" in refused("unsupported", "export", "run", "--onnx", "--output", "out")
    assert "Add --onnx" in refused("unsupported", "export", "run", "--client", "1/arm", "--output", "out")
    assert not Path("out").exists()
    assert "takes samples" in recx("export", "run", "--onnx", "--client", "1/arm", "--output", "out").stdout
