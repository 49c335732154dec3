"""`train --from`: rows follow their ids, the new run stands alone, and leaks are reported."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import recbole_ext
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.errors import Damaged, Mismatch
from recbole_ext.next_item.training import loop
from recbole_ext.runs.folder import Run
from tests.daily_logs import COLUMNS, days, write_items, write_log
from tests.support import SMALL, Recorder, assignments, recx, recx_json, refused, without_timing

WEEKS = {"eval_args": {"split": {"TS": ["3d", "3d"]}}, "tensorboard": False, "epochs": 1, "learning_rate": 0.01}
FROZEN = {"learner": "sgd", "learning_rate": 1e-12}
MINE = """
import torch
from torch import nn
from recbole.model.sequential_recommender.bert4rec import BERT4Rec
from recbole_ext import PackedRecommender

class Masked(BERT4Rec):
    pass

class Sides(PackedRecommender):
    defaults = {"hidden_size": 8}

    @classmethod
    def required_columns(cls, config):
        return ["brand"]

    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.register_buffer("brands", self.item_columns["brand"].clone())
        self.by_brand = nn.Parameter(torch.randn(8, dataset.num("brand")))
        self.by_domain = nn.Embedding(len(dataset.data.domain_tokens), 8)

    def encode(self, batch):
        x = self.embed_batch(batch) + self.by_brand.T[self.brands[batch.items]] + self.by_domain(batch.domains)
        return x[batch.at]

class Doubled(Sides):
    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.twice = nn.Parameter(torch.zeros(2 * self.n_items))
"""


@pytest.fixture(autouse=True)
def logs():
    """The new log is written backwards, so that its users, items and tokens are all numbered differently."""
    write_log("old", days(0, 24))
    write_log("new", days(0, 27)[::-1])


def first(model="SASRec", **settings):
    return recbole_ext.train(model, "old", "first", (SMALL if model == "SASRec" else {}) | WEEKS | settings)


def warm(output="second", dataset="new", start="first", progress=None, **settings):
    own = {"warm_start_from": start, "epochs": 1, "tensorboard": False} | settings
    return recbole_ext.train(
        Run(Path(start)).settings()["model"], dataset, output, own, progress=progress or Recorder()
    )


def scores_of(run, **options):
    if options:
        return {entry.item: entry.score for entry in recbole_ext.load(run).recommend(keep_seen=True, k=99, **options)}
    return {
        entry.item: entry.score for entry in next(recbole_ext.load(run).recommend_users(["u3"], 99, keep_seen=True))[1]
    }


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("SASRec", {"use_events": True, "refit": True}),
        ("SASRec", {"fit_validation": True, "use_text": True, "text_vectors": "text.npz", "text_components": 4}),
        ("BERT4Rec", SMALL),
        ("FPMC", {}),
        ("GRU4RecF", {"selected_features": ["brand", "tags", "shelf"], "embedding_size": 8, "hidden_size": 8}),
        ("mine:Masked", {"hidden_size": 8, "inner_size": 8, "n_layers": 1, "MAX_ITEM_LIST_LENGTH": 8}),
        ("mine:Sides", {"use_events": True}),
    ],
)
def test_without_learning_the_known_items_keep_their_scores(model, settings, module):
    module(MINE)
    np.savez("text.npz", ids=[f"i{i}" for i in range(30)], vectors=np.random.default_rng(0).normal(size=(30, 8)))
    rows = days(0, 24) + [row for row in days(24, 30) if row[0] != "u3"]
    write_log("new", [("early", "i29", rows[0][2], "wish", 1), *rows[::-1]])
    for name in ("old", "new"):
        write_items(name, domains=True)
    first(model, **settings)
    assert warm(**FROZEN)["warm_start"]["new_items"] > 0
    options = {"history": ["i1", "i4", "i2"], "events": ["buy", "view", "view"]} if settings.get("use_events") else {}
    before, after = scores_of("first", **options), scores_of("second", **options)
    assert len(after) > len(before)
    assert {item: after[item] for item in before} == pytest.approx(before, abs=1e-5)


def test_a_table_that_cannot_be_matched_is_refused(module):
    module(MINE)
    for name in ("old", "new"):
        write_items(name, domains=True)
    first("mine:Doubled")
    with pytest.raises(Mismatch, match="twice does not have one row for each id"):
        warm()
    assert not Path("second").exists()


def test_settings_come_from_the_earlier_run_and_conflicts_are_named():
    first(seed=7, lr_schedule="cosine", show_progress=False)
    command = ["train", "--from", "first", "--dataset", "new"]
    settings = recx_json(*command, "--dry-run", "--set", "epochs=4")
    expected = {"model": "SASRec", "hidden_size": 16, "seed": 7, "lr_schedule": "cosine", "show_progress": True}
    assert {key: settings[key] for key in expected} == expected
    assert recx_json(*command, "--dry-run", "--preset", "tuned", *assignments(seed=1))["blend"] == "learned"
    conflicts = {
        "need hidden_size 16, not 32; n_heads 2, not 4.": assignments(hidden_size=32, n_heads=4),
        "MAX_ITEM_LIST_LENGTH 12, not 20.": assignments(MAX_ITEM_LIST_LENGTH=20),
        "seen_offset False, not True.": assignments(seen_offset=True),
        "weights of SASRec, which GRU4Rec cannot": ["--model", "GRU4Rec"],
        "is not a run folder": ["--from", "absent"],
        "does not go with --resume": ["--resume", "first"],
    }
    for message, flags in conflicts.items():
        assert message in recx(*command, *flags, status=2).stderr
    assert not list(Path().glob("runs/*"))
    recbole_ext.train("PCTM", "old", "counted", {"tensorboard": False})
    assert "only counts events" in refused("unsupported", "train", "--from", "counted", "--dataset", "new")
    assert "warm_start_from" in recx(*command, *assignments(epochs=1, tensorboard=False)).stdout


def test_an_interrupted_warm_start_resumes_without_the_earlier_run():
    class Interrupt(Recorder):
        def step(self, entry):
            raise KeyboardInterrupt

    first(refit=True, blend="PCTM")
    whole = warm("whole", epochs=2)
    with pytest.raises(KeyboardInterrupt):
        warm(epochs=2, progress=Interrupt())
    shutil.rmtree("first")
    assert without_timing(recbole_ext.resume("second")) == without_timing(whole)
    torch.testing.assert_close(load_file("second/refit.safetensors"), load_file("whole/refit.safetensors"))
    Path("second/initial.safetensors").unlink()
    with pytest.raises(Damaged, match=r"initial\.safetensors is missing"):
        recbole_ext.resume("second", {"epochs": 3})


def test_an_epoch_has_every_new_target_and_a_share_of_the_others(monkeypatch):
    first(train_mode="prefix")
    targets, make_batch = [], loop.make_batch

    def recording(data, windows, *arguments, **options):
        targets.extend(windows.end.tolist())
        return make_batch(data, windows, *arguments, **options)

    monkeypatch.setattr(loop, "make_batch", recording)
    result, data = warm(warm_start_replay=0.25), Run(Path("second")).data(Dataset)
    every = data.targets(Split.TRAIN)
    new = {*every[data.seconds[every] > days(0, 18)[-1][2]]}
    assert result["warm_start"]["new_training_events"] == len(days(18, 21))
    assert new <= {*targets} and 0.15 < (len(targets) - len(new)) / (len(every) - len(new)) < 0.35


def test_a_sliding_split_leaks_nothing_even_with_a_refit():
    first(refit=True, fit_validation=True)
    record = warm(progress=(progress := Recorder()))["warm_start"]
    assert (record["leaked_valid_cases"], record["leaked_test_cases"]) == (0, 0)
    assert not [text for text in progress.warnings if "left out" in text]


@pytest.mark.parametrize("header", [COLUMNS, COLUMNS.replace("timestamp", "position")])
def test_leaked_cases_are_left_out_and_counted_and_pass_on_to_later_runs(header):
    write_log("old", days(0, 24), header)
    write_log("new", days(0, 24)[::-1], header)
    first(eval_args={"split": {"LS": "test_only"}})
    result = warm(progress=(progress := Recorder()), eval_args={"split": {"LS": "valid_and_test"}})
    cases = result["warm_start"]["leaked_valid_cases"]
    assert (cases, result["counts"]["valid_cases"], result["warm_start"]["leaked_test_cases"]) == (17, 0, 0)
    assert f"trained on {cases} validation cases, so they are left out" in " ".join(progress.warnings)
    assert warm("third", start="second")["warm_start"]["leaked_valid_cases"] == cases


def test_other_text_vectors_are_noticed():
    for name, (seed, width) in {"text": (0, 8), "other": (1, 8), "narrow": (0, 6)}.items():
        np.savez(name, ids=[f"i{i}" for i in range(30)], vectors=np.random.default_rng(seed).normal(size=(30, width)))
    first(use_text=True, text_vectors="text.npz")
    warm(text_vectors="other.npz", progress=(progress := Recorder()))
    assert "another text vector" in progress.warnings[0]
    with pytest.raises(Mismatch, match="have 6 numbers"):
        warm("third", text_vectors="narrow.npz")
