"""Boosts, reserved places, diversity, reasons and audiences."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

import recbole_ext
from recbole_ext.serving.shaping import Favour, Shaping
from tests.next_item.orders import QUICK, convert, orders
from tests.next_item.shop import train_shop
from tests.serving.servers import app_of, items, listed, post, together
from tests.support import raises, recx, recx_json

FRAME = orders()
NAMES = sorted(set(FRAME["item"]))
ITEMS = pd.DataFrame({"item": NAMES, "kind": [f"k{int(name[1:]) // 8}" for name in NAMES]})


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marketing") / "run"
    recbole_ext.train("STARRec", FRAME, folder, QUICK | {"epochs": 3}, items=ITEMS)
    return folder


def test_boosts_and_reserved_places_on_the_command_line_and_over_http():
    app = app_of(train_shop())

    def both(**options):
        flags = [word for key, value in options.items() for word in (f"--{key}", value)]
        found = recx_json("recommend", "run", "--user", 8, "-k", 2, *flags)
        assert items(post(app, user=8, k=2, **options)) == "".join(row["item"] for row in found)
        return [(row["item"], row["score"]) for row in found]

    assert both(boost="title=Date:3") == [("d", 9), ("a", 7)]
    assert both(boost="tags=red:0.1") == [("b", 6), ("d", 3)]
    assert both(reserve="title=Date:1") == [("a", 7), ("d", 3)]
    assert both(reserve="title=Egg:1") == both() == [("a", 7), ("b", 6)]  # The user has seen it.
    assert items(post(app_of("run", boost=("title=Date:3",)), user=8, k=1)) == "d"
    for wrong in ({"boost": "price<2"}, {"boost": "price<2:0"}, {"reserve": "price<2:1.5"}, {"reserve": "price<2:11"}):
        assert post(app, user=8, **wrong).status_code == 400
    with raises("bad_argument"):
        recbole_ext.load("run").recommend(["a"], diversity=2)


@pytest.mark.parametrize("seed", range(20))
def test_reserved_places_are_filled_and_cost_as_few_places_as_they_must(seed):
    generator, k = np.random.default_rng(seed), 6
    scores = torch.tensor(generator.normal(size=(5, 30))).float()
    scores[torch.tensor(generator.random((5, 30)) < generator.random())] = scores[:, 0] = -torch.inf
    groups = generator.integers(8, size=30)
    reserves = tuple(Favour("", count, torch.tensor(groups == group)) for group, count in enumerate([1, 3]))
    for row, chosen in zip(scores, Shaping(reserves=reserves).best(scores, k)[1].tolist(), strict=True):
        order = [item for item in row.argsort(descending=True).tolist() if row[item] > -torch.inf]
        needed = [item for one in reserves for item in [x for x in order if one.items[x]][: one.amount]]
        expected = {*needed, *[item for item in order if item not in needed][: k - len(needed)]}
        assert [item for item in chosen if item] == [item for item in order if item in expected]


@pytest.mark.slow
def test_a_boost_multiplies_the_odds_and_diversity_mixes_the_kinds(network):
    run, kind = recbole_ext.load(network), dict(ITEMS.to_numpy())
    plain = {entry.item: entry.score for entry in run.recommend(user="u1", k=99)}
    for item, _, score in run.recommend(user="u1", k=99, boost={"kind=k1": 5}):
        assert score == pytest.approx(plain[item] + math.log(5) * (kind[item] == "k1"), abs=1e-4)
    kinds = [
        np.mean([len({kind[x.item] for x in found}) for _, found in run.recommend_users(k=5, diversity=amount)])
        for amount in (0, 0.3, 1)
    ]
    assert kinds[0] < kinds[1] < kinds[2] == 5


@pytest.mark.slow
def test_requests_with_different_rules_get_the_same_lists_together_as_alone(network):
    app = app_of(network)
    bodies = [{"user": f"u{n}", "exclude": NAMES[n : 4 * n]} for n in range(6)]
    bodies += [{"user": "u1", "diversity": 0.5, "k": k} for k in (3, 9)] + [{"user": "u2", "reserve": {"kind=k3": 4}}]
    at_once = together(app, "/recommend", [{"json": body} for body in bodies])
    assert list(map(listed, at_once)) == [listed(post(app, **body)) for body in bodies]


def test_evaluation_scores_the_shaped_lists_and_reports_each_option():
    past, later = FRAME[FRAME["time"] < "2024-03-20"], FRAME[FRAME["time"].dt.date == pd.Timestamp("2024-03-20").date()]
    later = later[later["time"] == later.groupby("user")["time"].transform("min")]
    result = recbole_ext.train("EASE", past, "run", items=ITEMS)
    run, options = recbole_ext.load("run"), {"boost": "kind=k1:3", "reserve": "kind=k2:4", "diversity": 0.5}
    report = run.evaluate(**options)
    assert list(report["options"]) == ["none", "boost kind=k1:3", "reserve kind=k2:4", "diversity 0.5", "all together"]
    assert report["options"]["none"].items() >= result["test"].items() and report["protocol"]["diversity"] == 0.5
    assert report["options"]["diversity 0.5"]["variety"] > report["options"]["none"]["variety"]
    wanted = later.groupby("user")["item"].agg(set)
    lists = {user: {entry.item for entry in found} for user, found in run.recommend_users(wanted.index, **options)}
    recall = np.mean([len(lists[user] & own) / len(own) for user, own in wanted.items()])
    assert run.evaluate(on=later, **options)["test"]["recall@10"] == pytest.approx(recall, abs=1e-4)
    assert "change in recall@10" in recx("evaluate", "run", "--diversity", 0.5).stdout


@pytest.mark.parametrize("model", ["PCTM", "PersonalPop", "Trending", pytest.param("STARRec", marks=pytest.mark.slow)])
def test_a_reason_is_true_of_the_score(model, request):
    folder = request.getfixturevalue("network") if model == "STARRec" else "run"
    if model != "STARRec":
        recbole_ext.train(model, FRAME, folder)
    run, history, causes = recbole_ext.load(folder), ["i4", "i30", "i4", "i11"], 0
    for item, _, score, reason in run.recommend(history, explain=True):
        if reason.startswith(("because of", "already")):
            cause, causes = reason.split()[2] if reason.startswith("because") else item, causes + 1
            without = run.recommend([other for other in history if other != cause], k=99)
            assert cause in history and next(x.score for x in without if x.item == item) < score
    assert bool(causes) == (model != "Trending")
    rows = recx_json("recommend", folder, "--user", "nobody", "--unknown", "skip", "--explain")
    assert {row["reason"] for row in rows} == {"popular now"}


def test_a_reason_names_boosts_and_a_history_of_one_item():
    answer = post(app_of(train_shop("ItemKNN")), history=["a"], k=1, explain=True, boost="title=Bread:2").json()
    assert answer["items"][0]["reason"].endswith("; boosted by title=Bread")


def test_an_audience_has_the_likely_buyers_and_no_guests():
    frame = FRAME.assign(user=FRAME["user"].where(FRAME["order"].str[-1] != "0"))
    recx(
        "train", "--model", "PersonalPop", "--dataset", convert(frame, "orders", "--basket", "order"), "--output", "run"
    )
    found = recx_json("audience", "run", "--item", "i3", "i8", "-k", 99)
    for item in ("i3", "i8"):
        users, buyers = [row["user"] for row in found if row["item"] == item], frame[frame["item"] == item]["user"]
        assert len(users) == 40 and users[0] in buyers.value_counts().index[:3]
    fresh = recbole_ext.load("run").audience(["i3"], keep_seen=False, as_frame=True)
    assert set(fresh["user"]) == set(frame["user"].dropna()) - set(frame[frame["item"] == "i3"]["user"])
    assert {row["user"] for row in recx_json("recommend", "run", "--all-users")} == set(frame["user"].dropna())
