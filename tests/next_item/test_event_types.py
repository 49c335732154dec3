"""Event types filter events, are an input, and choose the targets."""

from pathlib import Path

import numpy as np
import pytest

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.next_item.loading import load_dataset
from scripts.benchmarks.synthetic import write_log
from tests.support import SMALL, assignments, recx, recx_json, refused, settings_for, target_tokens


def write(*users):
    """A lower-case letter is a view of that item, and a capital is a purchase."""
    rows = [
        (u, x.lower(), t, "buy" if x.isupper() else "view") for u, row in enumerate(users) for t, x in enumerate(row)
    ]
    write_log(Path("dataset_atomic/toy"), rows, "event")


def test_leave_one_out_holds_out_the_last_targets():
    write("aBcDeFg", "AbCd", "abc", "aBC")
    data = load_dataset(settings_for(target_events="buy"))
    assert [target_tokens(data, part) for part in (Split.TRAIN, Split.VALID, Split.TEST)] == [
        ["b", "c", "b"],
        ["d"],
        ["f", "c"],
    ]
    assert data.periods[:7].tolist() == [0, 0, 0, 1, 1, 2, 2]
    assert target_tokens(data.all_for_training(), Split.TRAIN) == list("bdfcbc")


def test_a_time_split_cuts_all_events_and_scores_the_targets():
    write("aBcDeFgHiJ")
    data = load_dataset(settings_for(target_events=["buy"], eval_args={"split": {"TS": [0.4, 0.2, 0.4]}}))
    assert [target_tokens(data, part) for part in (Split.TRAIN, Split.VALID, Split.TEST)] == [
        ["b", "d"],
        ["f"],
        ["h", "j"],
    ]


@pytest.mark.parametrize("model", ["STARRec", "SASRec", "GRU4Rec", "Mamba4Rec"])
def test_a_model_learns_what_only_the_type_tells(model):
    """After a view comes the next letter, and after a purchase the one after that."""
    generator, users = np.random.default_rng(0), []
    for bought in generator.integers(2, size=(80, 8)):
        letters = np.cumsum([generator.integers(7), *(1 + bought[:-1])]) % 7
        users.append([("abcdefg", "ABCDEFG")[buy][letter] for buy, letter in zip(bought, letters, strict=True)])
    write(*users)
    options = SMALL | {"epochs": 30, "learning_rate": 0.02, "topk": 1, "dropout_prob": 0.0, "use_events": True}
    assert recbole_ext.train(model, "toy", "run", options)["test"]["recall@1"] > 0.9
    for event, expected in (("view", "b"), ("buy", "c")):
        assert recx_json("recommend", "run", "--history", "g a", "--events", f"view {event}")[0]["item"] == expected
    assert "--events" in refused("bad_argument", "recommend", "run", "--history", "a")


def test_the_protocol_names_the_targets_and_a_wrong_type_is_refused():
    write(*["aBcDeFg"] * 3)
    train = ["train", "--model", "BERT4Rec", "--dataset", "toy", *assignments(epochs=1, use_events=True)]
    assert "target_events ['buy']" in recx(*train, "--set", "target_events=buy").stdout
    refused("not_found", *train, "--set", "target_events=purchase", name="purchase")
    assert recx_json("data", "show", "toy", "--set", "val_interval.event=[view]")["counts"]["interactions"] == 12
