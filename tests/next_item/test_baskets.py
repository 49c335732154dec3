"""Baskets as cases, and counts that move: nothing is read that a served list could not know."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.data.replay import Replay
from recbole_ext.next_item.evaluation.evaluate import asking_for, evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.loading import load_dataset
from tests.next_item.orders import QUICK, START, convert, orders
from tests.support import CPU, HEADER, FixedScores, recx_json, settings_for, write_file

DAY = 86_400
LINES = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(0, 7)), min_size=40, max_size=70)


def write_lines(lines, name="toy"):
    write_file(name, "\n".join([HEADER, *(f"u{user}\ti{item}\t{10**9 + day * DAY}" for user, item, day in lines)]))


def test_a_case_is_a_basket_and_its_scores_count_distinct_items():
    last = [(1, item, 3) for item in (1, 3, 3, 6)]
    write_lines([(1, 1, 0), (1, 2, 0), (1, 4, 1), (1, 5, 2), *last])
    chosen = settings_for(tie_order="basket", topk=[2, 3], metric_decimal_place=6)
    data = load_dataset(chosen)
    assert [data.count_cases(data.targets(part)) for part in (Split.TRAIN, Split.VALID, Split.TEST)] == [1, 1, 1]
    [found] = evaluate(FixedScores([0, 6, 5, 4, 3, 2, 1]), data, Split.TEST, [Protocol("full")], chosen, CPU)
    second, third = 1 / np.log2(3), 1 / 2
    expected = {"recall@2": 1 / 3, "recall@3": 2 / 3, "precision@2": 1 / 2, "hit@2": 1, "mrr@3": 1}
    expected |= {"ndcg@2": 1 / (1 + second), "ndcg@3": (1 + third) / (1 + second + third)}
    assert {name: found.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    kinds = found.report(data, chosen)["test_by_repeat"]
    assert (kinds["repeat"]["recall@3"], kinds["new"]["recall@3"]) == (1, 0.5)


@pytest.mark.slow
@settings(max_examples=12)
@given(LINES, st.randoms(), st.sampled_from(["STARRec", "BERT4Rec", "NARM", "PCTM", "TIFUKNN", "PersonalPop"]))
def test_shuffling_the_lines_within_baskets_changes_no_case_and_no_score(lines, random, model):
    lines = [*lines, *((1, day + 1, day) for day in range(8))]
    found, folder = [], Path(tempfile.mkdtemp(dir="."))
    for run in (folder / "a", folder / "b"):
        random.shuffle(lines)
        write_lines(sorted(lines, key=lambda line: line[2]))
        result = recbole_ext.train(model, "toy", run, {"benchmark": False, "epochs": 1, "tensorboard": False})
        lists = list(recbole_ext.load(run).recommend_users())
        found.append((result["counts"], result["test"], (run / "ranks.csv").read_text(), lists))
    assert found[0] == found[1]
    shutil.rmtree(folder)


def test_the_basket_column_groups_lines_of_any_times_and_works_without_times():
    frame = orders(count=120)
    scanned = frame.assign(time=frame["time"] + pd.to_timedelta(frame.groupby("order").cumcount(), "s"))
    convert(frame, "tied"), convert(scanned, "scanned", "--basket", "order")
    convert(frame.drop(columns="time"), "undated", "--basket", "order", "--no-time")
    assert [recx_json("data", "show", name)["counts"]["baskets"] for name in ("tied", "scanned", "undated")] == [
        120
    ] * 3


def test_order_by_declares_that_ties_are_in_order():
    convert(orders(count=120).reset_index(names="line"), "orders", "--order-by", "line")
    result = recx_json("train", "--model", "Pop", "--dataset", "orders")
    assert "baskets" not in result["counts"] and "basket" not in str(result["protocol"])


@given(LINES, st.floats(0, 9), st.floats(0, 9))
def test_the_trend_is_the_decayed_count_of_earlier_events(lines, first, second):
    write_lines(lines)
    chosen = settings_for(tie_order="basket", refresh="1d")
    data = load_dataset(chosen)
    replay, events = Replay(data, chosen), np.array(sorted(set(lines)))
    for day in (first, second):
        moment, expected = 10**9 + day * DAY, np.zeros(10)
        earlier = events[10**9 + events[:, 2] * DAY < moment]
        np.add.at(expected, earlier[:, 1], 0.5 ** ((day - earlier[:, 2]) / 2))
        found = replay.trend(moment, (2.0 * DAY,))[0, 1:]
        assert found == pytest.approx(expected[[int(token[1:]) for token in data.item_tokens[1:]]])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, split = tmp_path_factory.mktemp("runs"), {"eval_args": {"split": {"TS": ["20d", "20d"]}}, "refit": False}
    models = {"STARRec": QUICK, "Trending": {}, "PersonalPop": {}, "TIFUKNN": {}}
    for model, own in models.items():
        recbole_ext.train(model, orders(), folder / model, split | own | {"fit_validation": False})
    return [recbole_ext.load(folder / model) for model in models]


@pytest.mark.slow
@settings(max_examples=10)
@given(day=st.integers(71, 88), seed=st.integers(0, 99))
def test_events_after_a_cases_refresh_change_nothing_in_its_list(runs, day, seed):
    """From that day on, every event gets another item and another time of day. So do the cases' own targets."""
    start, generator = (START + pd.Timedelta(days=day)).timestamp(), np.random.default_rng(seed)
    for run in runs:
        data, model, lists = run._trained, run._serving_model, []
        targets, later = data.targets(Split.TEST), data.seconds >= start
        cases = targets[later[targets] & (data.seconds[targets] < start + DAY) & ~later[data.history_end(targets) - 1]]
        items = np.where(later, generator.integers(1, data.n_items, len(later)), data.items).astype(np.int32)
        seconds = np.where(later, data.seconds - data.seconds % DAY * generator.random(), data.seconds)
        for own in (data, replace(data, items=items).with_columns(seconds=seconds)):
            tiles = asking_for(model, own, Split.TEST, run._settings, CPU).tiles(cases)
            lists.append([(model.scorer()(tile.batch), tile.batch.left_out) for tile in tiles])
        assert lists[0]
        torch.testing.assert_close(lists[0], lists[1], rtol=0, atol=0)


@pytest.mark.slow
def test_an_item_without_training_events_is_listed_once_it_has_events(runs):
    """i108 is first bought ten days after the training events end, and then by half of all customers."""
    for run in runs[:2]:
        ranks = pd.read_csv(run._run.folder / "ranks.csv").query("item == 'i108'")["full"].to_numpy()
        assert 0 < (ranks == 10**9).sum() < len(ranks) / 3 and np.median(ranks) <= 10
