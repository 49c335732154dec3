"""A user's class is either run as it is written, or refused with the reason."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation

import recbole_ext
from recbole_ext import models
from recbole_ext.data.dataset import Split
from recbole_ext.next_item.batches import make_batch, prefixes
from recbole_ext.next_item.loading import load_dataset
from recbole_ext.next_item.models.interface import build_model
from tests.support import CPU, HEADER, ROOT, assignments, recx, recx_json, refused, settings_for, write_file

pytestmark = pytest.mark.filterwarnings("ignore:::recbole")
PACKED = """
import torch
from recbole_ext import Loss, PackedRecommender, models

class Base(PackedRecommender):
    defaults = {"hidden_size": 8}

    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.gate = torch.nn.Parameter(torch.zeros(()))
        self.initialise(0.02)

    def encode(self, batch):
        return self.embed(batch.items)[batch.at]

class ExtraLoss(Base):
    def calculate_loss(self, interaction):
        return super().calculate_loss(interaction) + 1

class OwnScore(Base):
    def full_sort_predict(self, interaction):
        return -super().full_sort_predict(interaction)

class ReadsAhead(Base):
    def encode(self, batch):
        x = batch.layout.pad(self.embed(batch.items), self.max_seq_length)
        return batch.layout.unpad(x + self.gate * x.roll(-1, 1))[batch.at]

class SaysSo(ReadsAhead):
    causal = False

class ReadsLaterTimes(Base):
    def encode(self, batch):
        return super().encode(batch) * torch.tensor(batch.seconds[-1] - batch.seconds[0]).float().log1p()

class BareLoss(Base):
    def batch_loss(self, batch):
        return super().batch_loss(batch).total

class LogsLoss(Base):
    def batch_loss(self, batch):
        return Loss(super().batch_loss(batch).total, {"loss": 1.0})

class Negated:
    def encode(self, batch):
        return -super().encode(batch)

class Star(Negated, models.STARRec): pass
class Sas(Negated, models.SASRec): pass

class Faulty(Base):
    def encode(self, batch):
        return 1 / 0

class Late(Base):
    def start_epoch(self, epoch):
        [0, 1][epoch]
"""
FOR_RECBOLE = """
import torch
from recbole.model.abstract_recommender import SequentialRecommender
import parts

class Mine(SequentialRecommender):
    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.table = torch.nn.Embedding(self.n_items, 8, padding_idx=0)
        self.extra = {}

    def full_sort_predict(self, batch):
        return {} * self.table(batch[self.ITEM_SEQ]).sum(1) @ self.table.weight.T

    def calculate_loss(self, batch):
        return torch.nn.functional.cross_entropy(self.full_sort_predict(batch), batch[self.POS_ITEM_ID])
"""


@pytest.fixture(autouse=True)
def toy():
    rows = [f"u{u}\ti{(u + t) % 12}\t{1.7e12 + 6e6 * t:.0f}\t{t % 5}\te{t % 2}" for u in range(8) for t in range(6)]
    write_file("toy", "\n".join([HEADER + "\trating:float\tevent:token", *rows]) + "\n")
    items = (f"i{i}\tb{i % 3}\t{i}\n" for i in range(12))
    write_file("toy", "item_id:token\tbrand:token\tprice:float\n" + "".join(items), "item")
    Path("parts.py").write_text("def bands(config, kind):\n    return int(config[kind + '_count'])")


def train(name, *more):
    return ["train", "--model", f"mine:{name}", "--dataset", "toy", "--set", "epochs=2", "--output", "run", *more]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ExtraLoss", "overrides calculate_loss.*Override batch_loss"),
        ("OwnScore", "overrides full_sort_predict.*Override scorer"),
        ("ReadsAhead", "is declared causal"),
        ("ReadsLaterTimes", "is declared causal"),
        ("BareLoss", "should return recbole_ext.Loss"),
        ("LogsLoss", "Rename it"),
        ("Star", "overrides encode.*Override states_and_gates"),
        ("Faulty", r"ZeroDivisionError.*mine.py, line 53\)"),
    ],
)
def test_a_class_that_would_mislead_is_refused_before_training(module, name, message):
    module(PACKED)
    assert re.search(message, refused("bad_model", *train(name)))
    assert not Path("run").exists()


def test_honest_classes_train_and_a_late_error_names_its_line(module):
    module(PACKED)
    assert recbole_ext.train("mine:SaysSo", "toy", "a", {"epochs": 1})["train_mode"] == "prefix"
    losses = [
        recbole_ext.train(name, "toy", name[-3:], {"epochs": 1})["history"][0]["loss"]
        for name in ("mine:Sas", "SASRec")
    ]
    assert losses[0] != losses[1]
    assert "mine.py, line 57" in recx(*train("Late"), status=1).stderr


@pytest.mark.parametrize("name", ["STARRec", "M2Rec", "AutoCDSRPlus", "LinRec", "BERT4Rec", "GRU4Rec", "SIGMA"])
def test_the_exported_models_pass_the_checks_as_base_classes(module, name):
    module(f"from recbole_ext.models import {name}\nclass Mine({name}): pass")
    settings = {"epochs": 1, "use_text": False, "DOMAIN_FIELD": "event"}
    results = [recbole_ext.train(model, "toy", model[:4], settings) for model in ("mine:Mine", name)]
    assert name in models.__all__ and results[0]["history"][0]["loss"] == results[1]["history"][0]["loss"]


def test_the_documented_extra_loss_counts_and_is_logged(module):
    text = (ROOT / "docs" / "own-model.md").read_text().split("## Extra losses")[1]
    module(text.split("```python")[1].split("```")[0])
    first = [
        recbole_ext.train("mine:SmallVectors", "toy", f"run{weight}", {"epochs": 1, "size_weight": weight})["history"][
            0
        ]
        for weight in (0, 1000)
    ]
    assert first[1]["loss"] == pytest.approx(first[0]["loss"] + 1000 * first[1]["vector_size"], rel=1e-4)


@pytest.mark.parametrize(
    ("extra", "factor", "flags"),
    [
        ("config['span'] if 'span' in config.final_config_dict else 4", "1", []),
        ("dataset.inter_matrix(form='coo'), dataset.history_item_matrix(), dataset.token2id('item_id', 'i3')", "1", []),
        ("parts.bands(config, 'band')", "1", ["--set", "band_count=3"]),
        ("config['RATING_FIELD'].upper()", "batch['timestamp_list'].gt(0).sum(1, keepdim=True)", []),
        ("dataset.get_item_feature()['brand']", "batch['rating_list'].mean() * batch['event_list'].max()", []),
    ],
)
def test_a_class_written_for_recbole_gets_what_recbole_gives(module, extra, factor, flags):
    module(FOR_RECBOLE.format(extra, factor))
    result = recx(*train("Mine", *flags))
    assert "8 users, 12 items, 48 interactions: 24 training targets, 8 validation cases, 8 test" in result.stderr
    assert "Warning: mine" not in result.stderr and len(recx_json("recommend", "run", "--user", "u0", "-k", 2)) == 2


@pytest.mark.parametrize(
    ("extra", "factor", "message"),
    [
        ("0", "batch['colour_list']", "needs the field colour_list, and the data has only user_id"),
        ("dataset.num('colour')", "1", "colour"),
        ("dataset.get_preload_weight('ent_id')", "1", "needs preload_weight"),
        ("0", "batch['timestamp'].mean()", "the next event's timestamp"),
        ("parts.bands(config, 'band')", "1", "parts.py, line 2.*no value: band_count"),
    ],
)
def test_what_cannot_be_given_is_one_sentence(module, extra, factor, message):
    module(FOR_RECBOLE.format(extra, factor))
    assert re.search(message, recx(*train("Mine"), status=2).stderr)
    assert not Path("run").exists()


@pytest.mark.parametrize("options", [{}, {"normalize_all": True, "numerical_features": ["price", "rating"]}])
def test_samples_and_batches_equal_recboles(module, monkeypatch, options):
    module(FOR_RECBOLE.format("dataset", "1"))
    settings = settings_for(model="mine:Mine", MAX_ITEM_LIST_LENGTH=3, **options)
    model = build_model(settings, data := load_dataset(settings), CPU)
    recbole_ext.register()
    monkeypatch.setattr(sys, "argv", ["script"])
    given = {"data_path": "dataset_atomic", "load_col": None, "MAX_ITEM_LIST_LENGTH": 3, "train_neg_sample_args": None}
    config = Config("GRU4Rec", "toy", config_dict=given | options)
    theirs, ours = data_preparation(config, create_dataset(config))[0].dataset, model.inner.extra
    order = np.lexsort([theirs.inter_feat[name].view(24, -1)[:, 0] for name in ("timestamp", "user_id")])
    batch = model._interaction(make_batch(data, prefixes(data, data.targets(Split.TRAIN), 3), CPU))
    assert ours.field2type == theirs.field2type and set(batch) == set(theirs[:])
    for name in batch:
        for found in (ours[:][name], batch[name]):
            torch.testing.assert_close(found, theirs[:][name][order].to(found.dtype))
    assert (ours.inter_matrix("csr") != theirs.inter_matrix("csr")).nnz == 0


def test_a_new_history_needs_only_what_the_class_reads(module):
    module(FOR_RECBOLE.format("0", "batch['timestamp_list'].gt(0).sum(1, keepdim=True)"))
    recx(*train("Mine"))
    assert "--times" in refused("bad_argument", "recommend", "run", "--history", "i1 i2")
    assert len(recx_json("recommend", "run", "--history", "i1 i2", "--times", "5 6")) == 10


def test_a_numerical_feature_reaches_recboles_model_or_is_refused():
    command = [
        "train",
        "--model",
        "SASRecF",
        "--dataset",
        "toy",
        *assignments(epochs=1, selected_features=["brand", "price"]),
    ]
    assert "numerical_features" in refused("bad_setting", *command)
    assert recx_json(*command, "--set", "numerical_features=[price]")["counts"]["test_cases"] == 8


@pytest.mark.parametrize("model", ["SASRec", "mine:Mine"])
def test_unknown_keys_are_refused_unless_the_flag_lets_them_through(module, model):
    module(FOR_RECBOLE.format("0", "1"))
    Path("lab.yaml").write_text("epochs: 1\ntopk: [10]\nmylab_transform: ~\neta: 0.5\ndevice: cpu")
    command = ["train", "--model", model, "--dataset", "toy", "--config", "lab.yaml"]
    assert "--ignore-unknown-keys" in refused("bad_setting", *command)
    assert re.search("Warning: .*mylab_transform", recx(*command, "--ignore-unknown-keys").stderr)


def test_privacy_settings_are_refused_for_a_centralised_model():
    command = ["train", "--model", "SASRec", "--dataset", "toy", "--set", "noise_multiplier=1", "--ignore-unknown-keys"]
    refused("bad_setting", *command, unknown=["noise_multiplier"])
