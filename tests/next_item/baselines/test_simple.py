"""PersonalPop, Trending and TIFUKNN against their formulas."""

import numpy as np
import pandas as pd
import pytest

import recbole_ext
from tests.next_item.orders import orders

FRAME = orders(users=9, count=110)
ITEMS = sorted(set(FRAME["item"]))
BASKETS = {
    user: pd.crosstab(own["time"], own["item"]).reindex(columns=ITEMS, fill_value=0).to_numpy(float)
    for user, own in FRAME.groupby("user")
}


def scores(model, **settings):
    recbole_ext.train(model, FRAME, "run", settings)
    listed = {entry.item: entry.score for entry in recbole_ext.load("run").recommend(user="u1", k=99)}
    return np.array([listed[item] for item in ITEMS])


def decayed_counts(days):
    ages = (FRAME["time"].max() - FRAME["time"]) / pd.Timedelta(days=days)
    return (0.5**ages).groupby(FRAME["item"]).sum()[ITEMS].to_numpy()


def test_trending():
    assert scores("Trending", trend_half_life="9d") == pytest.approx(np.log(decayed_counts(9)), abs=1e-4)


def test_personal_pop_orders_by_own_counts_and_then_by_recent_best_sellers():
    keys = list(zip(BASKETS["u1"].sum(0), decayed_counts(7).round(6), strict=True))
    assert [keys[item] for item in np.argsort(scores("PersonalPop", own_half_life=None))] == sorted(keys)


def test_personal_pop_with_a_half_life():
    counts = 0.5 ** (np.arange(len(BASKETS["u1"]))[::-1] / 2) @ BASKETS["u1"]
    assert scores("PersonalPop", own_half_life=2)[counts > 0] == pytest.approx(1 + counts[counts > 0], abs=2e-3)


def test_tifu_knn():
    def vector(baskets):
        weighted = baskets[::-1] * 0.9 ** np.arange(len(baskets))[:, None]
        groups = np.array_split(weighted, min(4, len(baskets)))
        return np.mean([0.7**back * group.mean(0) for back, group in enumerate(groups)], 0)

    own, others = vector(BASKETS["u1"]), [vector(baskets) for user, baskets in BASKETS.items() if user != "u1"]
    nearest = sorted(others, key=lambda other: np.linalg.norm(other - own))[:3]
    expected = 0.7 * own + 0.3 * np.mean(nearest, 0)
    assert scores("TIFUKNN", tifu_groups=4, tifu_neighbours=3) == pytest.approx(expected, abs=1e-4)


def test_validation_chooses_a_short_half_life_where_hits_come_and_go():
    hits = orders().query("item.str.len() == 4")
    result = recbole_ext.train("Trending", hits, "run", {"valid_metric": "Hit@1"})
    assert result["chosen"]["trend_half_life"] in ("12h", "1d", "3d") and result["test"]["hit@1"] > 0.7
