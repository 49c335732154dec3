"""What `train` does with no flag on a user's own log, and the lists of such a run."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import recbole_ext
from recbole_ext import registry
from scripts import next_orders
from tests.next_item.orders import QUICK, convert, orders
from tests.support import Recorder, assignments, cycles, recx, recx_json, refused

FRAME = orders()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, told = tmp_path_factory.mktemp("served") / "run", Recorder()
    result = recbole_ext.train("STARRec", FRAME, folder, QUICK | {"epochs": 3}, progress=told)
    return folder, result, " ".join(told.notes)


def items_of(*arguments):
    return [row["item"] for row in recx_json("recommend", *arguments)]


@pytest.mark.slow
def test_the_defaults_are_for_serving_and_train_says_why(trained):
    folder, result, said = trained
    stored = yaml.safe_load((folder / "settings.yaml").read_text())
    expected = {"benchmark": False, "tie_order": "basket", "mask_seen": False, "refresh": "1d", "refit": True}
    assert {key: stored[key] for key in expected} == expected and stored["blend"] == "learned"
    assert result["protocol"]["split"].startswith("time") and result["counts"]["baskets"] == 700
    assert all(words in said for words in ("next basket", "split is by time", "repeat an item", "on all events"))
    assert recbole_ext.load(folder).evaluate()["test"] == result["test"]


@pytest.mark.slow
def test_the_best_simple_rule_is_chosen_on_validation_and_paired_with_the_run(trained):
    folder, result, _ = trained
    baseline, tried = result["baseline"], result["baseline"]["valid_by_model"]
    assert len(tried) == 3 and baseline["model"] == max(tried, key=lambda name: tried[name]["ndcg@10"])
    assert recbole_ext.train(baseline["model"], FRAME, "rule")["test"] == baseline["test"]
    difference = baseline["difference"]["ndcg@10"]
    assert difference["value"] == pytest.approx(result["test"]["ndcg@10"] - baseline["test"]["ndcg@10"], abs=2e-4)
    assert difference["interval"][0] < difference["value"] < difference["interval"][1]
    assert f"{difference['value']:+.4f}" in recx("train", "--resume", folder).stdout
    assert recx("compare", "rule", folder).stdout.count(f"{abs(difference['value']):.4f}")


@pytest.mark.slow
def test_a_cart_gets_its_rest_and_is_scored(trained):
    folder, result, _ = trained
    for user in ([], ["--user", "u3"]):
        listed = items_of(folder, "--cart", "i6 i20", *user, "-k", 99)
        assert {"i7", "i21"} <= set(listed[:6]) and not {"i6", "i20"} & set(listed)
    assert result["cart"]["test"]["known user"]["recall@10"] > result["cart"]["baseline"]["test"]["recall@10"] > 0.3


@pytest.mark.slow
def test_lists_keep_seen_items_as_the_run_was_scored(trained):
    folder, seen = trained[0], set(FRAME.query("user == 'u3'")["item"])
    assert items_of(folder, "--user", "u3") == items_of(folder, "--user", "u3", "--keep-seen")
    assert (
        set(items_of(folder, "--user", "u3")) & seen and not set(items_of(folder, "--user", "u3", "--mask-seen")) & seen
    )
    assert [entry.item for entry in recbole_ext.load(folder).recommend(user="u3")] == items_of(folder, "--user", "u3")


def test_a_history_with_a_user_follows_that_users_events():
    recbole_ext.train("PersonalPop", FRAME, "run", {"own_half_life": None})
    usual = items_of("run", "--user", "u3")
    assert items_of("run", "--user", "u3", "--history", " ".join(["i100"] * 40))[:3] == ["i100", *usual[:2]]


@pytest.mark.slow
def test_the_blend_is_used_only_if_it_wins_on_cases_that_it_was_not_fitted_on(trained):
    for blend in (trained[1]["blend"], trained[1]["blend"]["cart"]):
        assert blend["used"] == (blend["valid_with"]["ndcg@10"] > blend["valid_without"]["ndcg@10"])
    assert trained[1]["valid"] == trained[1]["blend"]["valid_with" if trained[1]["blend"]["used"] else "valid_without"]


@pytest.mark.slow
def test_the_test_events_change_no_choice_and_no_validation_score():
    last, found = FRAME["time"] > FRAME["time"].max() - pd.Timedelta(days=9), []
    for run, items in enumerate([FRAME["item"], FRAME["item"].mask(last, FRAME["item"].replace({"i2": "i9"}))]):
        split = {"eval_args": {"split": {"TS": ["20d", "9d"]}}, "refit": False}
        result = recbole_ext.train("GRU4Rec", FRAME.assign(item=items), str(run), split | {"epochs": 2})
        found.append([result["valid"], result["blend"], result["baseline"]["valid_by_model"], result["best_step"]])
    assert found[0] == found[1]


def test_a_short_log_falls_back_to_each_users_last_baskets_and_says_so():
    squeezed = FRAME.assign(time=FRAME["time"].min() + (FRAME["time"] - FRAME["time"].min()) / 60)
    done = recx("train", "--model", "Pop", "--dataset", convert(squeezed), "--json")
    assert "last two baskets are held out, because the log spans only 1.5 days" in " ".join(done.stderr.split())
    assert json.loads(done.stdout)["protocol"]["split"] == "leave-one-out"


def test_a_log_without_repeats_gets_lists_without_them():
    rows = [(user, item, 10**9 + 86_400 * time) for user, own in enumerate(cycles()) for time, item in enumerate(own)]
    result = recbole_ext.train("PCTM", pd.DataFrame(rows, columns=["user", "item", "time"]), "run")
    assert result["protocol"]["mask_seen"] and "cart" not in result
    assert "3" not in items_of("run", "--history", "3 4", "-k", 99)
    assert "3" in items_of("run", "--history", "3 4", "-k", 99, "--keep-seen")


def test_benchmarks_keep_their_protocol_and_a_setting_wins(cycle):
    def shown(dataset, *flags):
        own = yaml.safe_load(recx("train", "--dataset", dataset, "--dry-run", *flags).stdout)
        return [own[key] for key in ("model", "benchmark", "tie_order", "blend", "refit")]

    convert(FRAME)
    assert shown(cycle) == shown("orders", "--benchmark") == ["STARRec", True, "file", None, False]
    assert shown("orders") == shown(cycle, "--no-benchmark") == ["STARRec", False, "basket", "learned", True]
    assert shown("orders", "--no-refit", "--set", "blend=null") == ["STARRec", False, "basket", None, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*(entry.name for entry in (*registry.MODELS, *registry.COUNTING_MODELS)), "NARM", "FPMC"]
)
def test_every_model_trains_on_baskets_and_serves_what_was_scored(name):
    frame = orders(users=12, count=150)
    frame = frame.assign(domain=frame["quantity"] % 2) if name.startswith("AutoCDSR") else frame
    own = {"use_text": False} if name == "M2Rec" else {}
    result = recbole_ext.train(name, frame, "run", own | {"epochs": 1, "MAX_ITEM_LIST_LENGTH": 8, "refit": False})
    run = recbole_ext.load("run")
    assert result["counts"]["baskets"] == 150 and run.evaluate()["test"] == result["test"]
    assert all(len(entries) == 10 for _, entries in run.recommend_users())
    assert len(run.recommend(user="u1", cart=["i2"])) == 10


@pytest.mark.slow
@pytest.mark.parametrize("model", ["STARRec", "PersonalPop", "Trending", "TIFUKNN", "PCTM"])
def test_the_score_on_later_orders_is_that_of_the_served_lists(model):
    """Each user's first order of the next day, which is before any refresh."""
    midnight = FRAME["time"].max().normalize() - pd.Timedelta(days=1)
    past = pd.concat([FRAME[FRAME["time"] < midnight], FRAME.tail(1).assign(time=midnight - pd.Timedelta(seconds=1))])
    later = FRAME.tail(160).assign(time=midnight + pd.Timedelta(hours=9))
    later = later[later["order"] == later.groupby("user")["order"].transform("first")]
    recbole_ext.train(model, past, "run", (QUICK if model == "STARRec" else {}) | {"metric_decimal_place": 8})
    run = recbole_ext.load("run")
    lists = {user: {entry.item for entry in entries} for user, entries in run.recommend_users()}
    recall = np.mean([order["item"].isin(lists[user]).mean() for user, order in later.groupby("user")])
    assert run.evaluate(on=later)["test"]["recall@10"] == pytest.approx(recall, abs=1e-6)


@pytest.mark.slow
def test_kept_columns_are_read_and_named():
    """The next item depends on the quantity of the last line alone."""
    generator, rows = np.random.default_rng(0), []
    for user in range(80):
        quantities = generator.choice([1, 50], 15)
        items = [0, *(np.where(quantities[:-1] > 1, 1, 2))]
        rows += [(user, item, 10**9 + 86_400 * day, quantities[day], "a") for day, item in enumerate(items)]
    frame = pd.DataFrame(rows, columns=["user", "item", "time", "quantity", "shop"])
    convert(frame, "orders", "--keep", "quantity", "--keep", "shop")
    train = ["train", "--dataset", "orders", "--json", *assignments(**QUICK | {"epochs": 6, "valid_metric": "Hit@1"})]
    done = recx(*train, "--output", "run")
    said = " ".join(done.stderr.split())
    assert "(side_features): quantity." in said and "leaves out shop" in said
    without = json.loads(recx(*train, "--set", "side_features=null").stdout)
    assert json.loads(done.stdout)["test"]["hit@1"] > 0.9 > 0.7 > without["test"]["hit@1"]
    assert len(items_of("run", "--history", "1 2")) == 3


ONE_ITEM = """
from recbole_ext import PackedRecommender

class Last(PackedRecommender):
    defaults = {"hidden_size": 8}

    def encode(self, batch):
        return self.embed(batch.items)[batch.at]
"""


@pytest.mark.slow
def test_a_class_for_single_items_reads_a_baskets_lines_in_turn(module):
    module(ONE_ITEM)
    result = recx_json("train", "--model", "mine:Last", "--dataset", convert(FRAME), "--set", "epochs=1")
    assert result["counts"]["baskets"] == 700 and result["test"]["recall@10"] > 0.2


def test_refresh_needs_times():
    convert(FRAME.drop(columns="time"), "orders", "--no-time", "--basket", "order")
    refused("bad_setting", "train", "--dataset", "orders", "--set", "refresh=1d", invalid=["refresh"])
    assert not Path("runs").exists() or not list(Path("runs").iterdir())


@pytest.mark.slow
def test_the_printed_recall_says_how_the_lists_do_in_pandas():
    log = orders(users=150, count=2400)[["user", "item", "time"]]
    found = next_orders.check(log, pd.Timestamp("2024-03-14"), 4, assignments(**QUICK | {"epochs": 3}))
    assert found["printed"] == pytest.approx(found["lists"], rel=0.25) and found["lists"] > found["most_bought"]
