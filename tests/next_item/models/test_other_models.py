"""RecBole's own models, and a user's."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import recbole_ext
from recbole_ext import registry
from tests.support import ROOT, SMALL, assignments, raises, recx_json, refused, write_file, write_sequences

pytestmark = pytest.mark.filterwarnings("ignore:::recbole")
OPTIONS = SMALL | {"embedding_size": 16, "learning_rate": 0.01, "epochs": 3, "block_num": 1}
PLAIN = """
import torch
from recbole.model.abstract_recommender import SequentialRecommender

class Plain(SequentialRecommender):
    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.table = torch.nn.Parameter(config["start"] * torch.ones(self.n_items, self.n_items))

    def last(self, interaction):
        return interaction[self.ITEM_SEQ].gather(1, interaction[self.ITEM_SEQ_LEN][:, None] - 1)[:, 0]

    def calculate_loss(self, interaction):
        return torch.nn.functional.cross_entropy(self.table[self.last(interaction)], interaction[self.POS_ITEM_ID])

    def predict(self, interaction):
        return self.table[self.last(interaction), interaction[self.ITEM_ID]]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [entry.name for entry in registry.RECBOLE_MODELS] + ["recbole.model.sequential_recommender:SASRec"]
)
def test_recboles_models_train_evaluate_and_reload(name, cycle):
    write_file(
        cycle, "item_id:token\tclass:token_seq\n" + "".join(f"i{i}\ta{i % 3} b{i % 2}\n" for i in range(1, 21)), "item"
    )
    result = recbole_ext.train(name, cycle, "run", OPTIONS)
    assert result["train_mode"] == "prefix" and result["history"][-1]["loss"] < result["history"][0]["loss"]
    run = recbole_ext.load("run")
    assert run.evaluate()["test"] == result["test"]
    assert len(dict(run.recommend_users(["u0"], k=3))["u0"]) == 3


def test_fearec_ends_on_equal_histories_and_keeps_out_of_standard_output():
    write_sequences("toy", [[1, 2, 3, 4, 5]] * 3)
    assert len(recx_json("train", "--model", "FEARec", "--dataset", "toy", *assignments(**OPTIONS))["history"]) == 3


def test_what_recboles_models_cannot_do_is_said(cycle):
    with raises("unsupported", name="KSR"):
        recbole_ext.train("KSR", cycle, "run")
    recbole_ext.train("FPMC", cycle, "run", {"epochs": 1})
    assert "weights for each user" in refused("unsupported", "recommend", "run", "--history", "i1")


def test_the_example_in_the_docs(module, cycle):
    module(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "own-model.md").read_text(), re.DOTALL)[1])
    settings = assignments(epochs=15, learning_rate=0.05, train_batch_size=128, decay=0.1, topk=1)
    result = recx_json("train", "--model", "mine:DecayedMean", "--dataset", cycle, *settings)
    assert result["test"]["recall@1"] > 0.8 and result["train_mode"] == "one_pass"


def test_a_plain_recbole_class_with_undeclared_settings(module, cycle):
    module(PLAIN)
    train = ["train", "--model", "mine:Plain", "--dataset", cycle, *assignments(epochs=2, topk=1)]
    assert "have no value: start" in refused("bad_model", *train)
    assert "Did you mean start" in refused("bad_setting", *train, *assignments(start=0, strat=0))
    assert recx_json(*train, "--set", "start=0")["test"]["recall@1"] == 1


@pytest.mark.parametrize(("name", "message"), [("absent:X", "Cannot import"), ("json:JSONDecoder", "not a subclass")])
def test_a_class_that_is_no_model(name, message):
    assert message in refused("bad_model", "train", "--model", name, "--dataset", "x")


def test_a_run_imports_only_a_class_that_this_user_has_named(module, cycle, monkeypatch):
    module(PLAIN + "\nopen(__file__ + '.ran', 'w').close()")
    expected = recbole_ext.train("mine:Plain", cycle, "run", {"epochs": 1, "start": 0})["test"]
    home, marker = Path.cwd(), Path("mine.py.ran").absolute()

    def forget():
        del sys.modules["mine"]
        marker.unlink()

    forget()
    sys.path.remove(str(home))
    Path("run/mine.py").write_text("raise SystemExit('a namesake in the run folder ran')")
    monkeypatch.chdir("run")
    assert recx_json("evaluate", ".")["test"] == expected

    forget()
    monkeypatch.chdir(home)
    sys.path.remove(str(home / "run"))
    shutil.rmtree("recx-home")  # As for someone who was sent the run.
    for command in (["evaluate", "run"], ["recommend", "run", "--all-users"], ["train", "--resume", "run"]):
        refused("bad_model", *command, model="mine:Plain")
    assert not marker.exists()
    assert recx_json("evaluate", "run", "--model", "mine:Plain")["test"] == expected
