"""Event, item and user columns reach a model that is one file."""

from pathlib import Path

import numpy as np
import pytest
import torch

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.next_item.batches import make_batch, one_pass_windows, prefixes
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.models.interface import build_model
from tests.support import CPU, HEADER, ROOT, Recorder, recx, recx_json, refused, settings_for, write_file

MODEL = """
from torch import nn
from recbole_ext.models import SASRec
from recbole_ext.models import BERT4Rec

class Reads:
    defaults = {"reads": [], "hidden_size": 8}

    @classmethod
    def required_columns(cls, config):
        return config["reads"]

class Causal(Reads, SASRec): pass
class Masked(Reads, BERT4Rec): pass
"""


@pytest.fixture(autouse=True)
def shop():
    """An event's hint is the next item, and its price is ten times its own item."""
    items = np.random.default_rng(0).integers(1, 7, (60, 9))
    rows = [
        f"u{u}\ti{row[t]}\t{t}\th{row[t + 1]}\t{10 * row[t]}\t{'ab'[row[t] % 2]}"
        for u, row in enumerate(items)
        for t in range(8)
    ]
    write_file("shop", "\n".join([HEADER + "\thint:token\tprice:float\tdomain:token", *rows[::-1]]))
    described = [f"i{i}\tb{i % 3}\t{' '.join('xyz'[: i % 4])}\t{i if i < 6 else ''}\tT{i}" for i in range(1, 7)]
    header = "item_id:token\tbrand:token\ttags:token_seq\tweight:float\ttitle:token"
    write_file("shop", "\n".join([header, *described]), "item")
    write_file("shop", "\n".join(["user_id:token\tage:float", *(f"u{u}\t{u}" for u in range(60))]), "user")
    Path("reads.py").write_text(MODEL)


def loaded(model="Causal", progress=None, **settings):
    names = ["hint", "price", "brand", "tags", "weight", "age"]
    settings = settings_for("shop", f"reads:{model}", reads=names, **settings)
    data = load_dataset(settings, progress or Recorder())
    return data, build_model(settings, data, CPU)


@pytest.mark.parametrize("settings", [{}, {"single_domain": "a"}, {"holdout_items": 0.3}])
def test_columns_stay_with_their_events_items_and_users(settings):
    data, model = loaded(progress=(progress := Recorder()), **settings)
    number = np.array([int(token[1:] or 0) for token in data.item_tokens])
    batch = make_batch(data, one_pass_windows(data, 4), CPU, one_pass=True)
    assert batch.columns["price"].tolist() == (10 * number[batch.items]).tolist()
    assert batch.target_columns["price"].tolist() == (10 * number[batch.targets]).tolist()
    assert [data.column_tokens["brand"][code] for code in model.item_columns["brand"][1:]] == [
        f"b{n % 3}" for n in number[1:]
    ]
    assert model.item_columns["tags"].count_nonzero(1).tolist() == (number % 4).tolist()
    assert model.item_columns["weight"].tolist() == np.where(number == 6, 3, number).tolist()
    assert model.user_columns["age"][1:].tolist() == [int(token[1:]) for token in data.user_tokens[1:]]
    assert progress.warnings == ["1 values of weight are missing, and are replaced by its mean."]


def test_a_masked_event_hides_its_columns():
    data, model = loaded("Masked")
    batch = model.cloze.for_training(make_batch(data, one_pass_windows(data, 4), CPU, one_pass=True))
    prices = torch.tensor([10.0 * int(token[1:] or 0) for token in data.item_tokens])
    assert torch.equal(batch.columns["price"], prices[batch.items].index_fill(0, batch.at, 0))
    assert torch.equal(batch.target_columns["price"], prices[batch.targets])
    asked = model.cloze.for_prediction(make_batch(data, prefixes(data, data.targets(Split.TEST), 4), CPU))
    assert torch.equal(asked.columns["price"], prices[asked.items]) and len(asked.seconds) == len(asked.items)


def test_the_documented_model_learns_from_its_columns_and_serves_without_the_data():
    code = (ROOT / "docs" / "own-model.md").read_text().split("## Columns")[1].split("```python")[1].split("```")[0]
    Path("shopper.py").write_text(code.replace('"event"', '"hint"'))
    settings = {"epochs": 12, "learning_rate": 0.02, "train_batch_size": 64}
    assert recbole_ext.train("shopper:ShopRec", "shop", "run", settings)["test"]["ndcg@10"] > 0.98
    Path("dataset_atomic").rename("gone")
    assert recx_json("evaluate", "run")["test"]["ndcg@10"] > 0.98
    assert len(recx_json("recommend", "run", "--user", "u1", "--keep-seen")) == 6
    assert "known users only" in refused("unsupported", "recommend", "run", "--history", "i1")
    refusal = recx("train", "--model", "shopper:ShopRec", "--dataset", "shop", "--set", "brand_weight=-1", status=2)
    assert "brand_weight is -1" in refusal.stderr


def test_a_missing_column_is_named():
    refusal = recx("train", "--model", "reads:Causal", "--dataset", "shop", "--set", "reads=[bradn]", status=2)
    assert "Did you mean brand?" in refusal.stderr
