import json
from pathlib import Path

import duckdb
import numpy as np
import onnxruntime
import pytest
import torch

import recbole_ext
from recbole_ext.next_item.service import onnx_encoder
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.scan import doubling_scan, reference_scan
from tests.next_item.orders import QUICK, orders
from tests.support import cycles, in_memory, raises, recx, small_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name", ["SASRec", "BERT4Rec", "GRU4Rec", "LinRec", "Mamba4Rec", "M2Rec", "SIGMA", "HSTU", "eSASRec", "BSARec"]
)
def test_each_encoder_gives_its_models_vector(name):
    model = small_model(name, data := in_memory(cycles())).eval()
    inputs = onnx_encoder._history(4, data, onnx_encoder.write(model, data, name, Path("model.onnx"))["inputs"], 99)
    with torch.no_grad():
        expected = onnx_encoder._expected(model, inputs)
    np.testing.assert_allclose(onnxruntime.InferenceSession("model.onnx").run(None, inputs)[0], expected, atol=1e-4)


def test_the_exported_files_alone_give_a_users_vector():
    frame = orders()
    recbole_ext.train("STARRec", frame, "run", QUICK | {"blend": None})
    recx("export", "run", "--output", "files", "--onnx")
    assert json.loads(Path("files/export.json").read_text())["onnx"]["inputs"] == ["items", "baskets"]
    rows = duckdb.read_parquet("files/items.parquet").df().reset_index().set_index("item")["index"]
    users, own = duckdb.read_parquet("files/users.parquet").df().set_index("user"), frame[frame["user"] == "u3"]
    inputs = {"items": rows[own["item"]].to_numpy(), "baskets": own["time"].factorize()[0]}
    [vector] = onnxruntime.InferenceSession("files/model.onnx").run(None, inputs)
    np.testing.assert_allclose(vector, users["vector"]["u3"], atol=1e-4)


def test_an_encoder_that_cannot_be_traced_is_refused():
    model = small_model("M2Rec", data := in_memory(cycles()), filter_mode="time").eval()
    with raises("unsupported"):
        onnx_encoder.write(model, data, "M2Rec", Path("model.onnx"))


def test_the_doubling_scan_agrees_with_the_reference():
    torch.manual_seed(0)
    inputs = torch.randn(37, 5), torch.rand(37, 5), -torch.rand(5, 3), torch.randn(37, 3), torch.randn(37, 3)
    torch.testing.assert_close(doubling_scan(*inputs), reference_scan(*inputs, Layout([37])), atol=1e-4, rtol=1e-4)
