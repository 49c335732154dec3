"""Events that a server takes: what they change, and that none is lost or doubled."""

import json
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.data.replay import Replay
from recbole_ext.next_item.service import live
from recbole_ext.serving import journal
from recbole_ext.serving.http.server import build_app
from tests.next_item.orders import QUICK, orders
from tests.next_item.shop import train_shop
from tests.serving.servers import app_of, get, items, listed, post, service_of
from tests.support import Recorder, raises, recx, recx_json

FRAME = orders().assign(time=lambda frame: (frame["time"] - pd.Timestamp(0)).dt.total_seconds())
CUT = FRAME["time"].quantile(0.85)
PAST, LATER = FRAME[FRAME["time"] <= CUT], FRAME[FRAME["time"] > CUT]


@pytest.fixture(autouse=True)
def counts_never_pause(monkeypatch):
    monkeypatch.setattr(live, "_PAUSE", 0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")

    def trained(model):
        if not (folder / model).exists():
            recbole_ext.train(model, PAST, folder / model)
        return folder / model

    return trained


def send(app, *events):
    return post(app, "/events", events=[dict(zip(("user", "item", "time", "id"), one, strict=False)) for one in events])


def rows(frame):
    return frame[["user", "item", "time"]].itertuples(index=False)


def lines(path="events.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_an_event_changes_the_list_and_the_trend_at_once(runs):
    app = app_of(runs("PersonalPop"), events="events.jsonl")
    assert post(app, user="newcomer").json()["fallback"]
    assert send(app, ("newcomer", "brand-new"), ("newcomer", 7.0)).json()["added"] == 2
    answer = post(app, user="newcomer", k=2)
    assert set(listed(answer)) == {"brand-new", "7"} and not answer.json()["fallback"]
    send(app, ("u1", "brand-new"))
    assert listed(post(app, user="stranger", k=1)) == ["brand-new"]
    assert listed(post(app, user="newcomer", history=["7", "7"], k=1)) == ["7"]
    assert not {"brand-new", "7", "i1", ""} & set(
        listed(post(app, user="newcomer", history=["i1"], keep_seen=False, k=999))
    )


@pytest.mark.parametrize("seed", range(3))
def test_live_counts_are_those_that_evaluation_replays(runs, seed):
    """Whatever the order in which the events arrive."""
    whole = recbole_ext.train("Trending", FRAME, "whole") and recbole_ext.load("whole")
    reference = Replay(whole.data.all_for_training(Split.TEST), whole.settings)
    app = build_app(service := service_of(runs("Trending"), events="events.jsonl"))
    shuffled = LATER.sample(frac=1, random_state=seed)
    for start in range(0, len(shuffled), 60):
        assert send(app, *rows(shuffled[start : start + 60])).status_code == 200
        post(app, user="u1")
    replay, opened = service.current.opened._replay, service.current.opened
    places = [0, *(1 + opened.items.index(item) for item in whole.items)]
    assert replay.now == reference.now
    np.testing.assert_allclose(replay.trend(replay.now)[:, places], reference.trend(replay.now), atol=1e-9)
    ours, theirs = (one.transitions(one.now).rows.matrix(len(one.first_times)).toarray() for one in (replay, reference))
    np.testing.assert_allclose(ours[np.ix_(places, places)], theirs, atol=1e-5)
    assert theirs.sum() > 100


@pytest.mark.slow
def test_lists_after_events_score_as_evaluation_does_and_survive_a_restart():
    """Orders are hours apart, so at each refresh evaluation has the server's counts and the server's clock."""
    recbole_ext.train("STARRec", PAST, "run", QUICK | {"epochs": 2, "refresh": "1m"})
    app, hits = app_of("run", events="events.jsonl"), []
    for (_, user), basket in LATER.groupby(["time", "user"]):
        hits.append(len(set(listed(post(app, user=user))) & set(basket["item"])) / len(basket))
        send(app, *rows(basket))
    printed = recbole_ext.load("run").evaluate(on=FRAME)["test"]["recall@10"]
    assert np.mean(hits) == pytest.approx(printed, abs=0.005)
    metrics = get(app, "/metrics").text
    assert f"recx_events_total {len(LATER)}.0" in metrics and f"recx_events_after_list_total {len(LATER)}.0" in metrics
    assert float(metrics.partition("\nrecx_hit_share ")[2].split()[0]) == pytest.approx(np.mean(hits), abs=0.03)
    again = app_of("run", events="events.jsonl")
    for user in ("u1", "u2", "nobody"):
        assert post(again, user=user).json() == post(app, user=user).json()


def test_an_id_is_added_once_by_any_worker_and_after_a_restart(runs):
    first, second = (app_of(runs("PersonalPop"), events="events.jsonl") for _ in range(2))
    event = "x", "i1", None, "e1"
    assert send(first, event, event, ("x", "i2")).json().items() >= {"added": 2, "duplicates": 1}.items()
    assert send(second, event).json()["added"] == 0
    assert send(app_of(runs("PersonalPop"), events="events.jsonl"), event).json()["added"] == 0
    assert len(lines()) == 2 and post(first, user="x").json() == post(second, user="x").json()
    assert Path("events.jsonl").stat().st_mode & 0o777 == 0o600


def test_a_full_disk_and_a_torn_line_lose_nothing_that_was_acknowledged(runs):
    app = app_of(runs("PersonalPop"), events="events.jsonl")
    send(app, ("x", "i1"))
    before, limits = Path("events.jsonl").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 150, limits[1]))
    try:
        answer = send(app, *[("x", "i2", None, f"e{n}") for n in range(5)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert answer.status_code == 507 and Path("events.jsonl").read_bytes() == before
    Path("events.jsonl").write_bytes(before + b'{"user": "x", "it')
    assert send(app_of(runs("PersonalPop"), events="events.jsonl"), ("x", "i2", None, "e0")).json()["added"] == 1
    assert [line["item"] for line in lines()] == ["i1", "i2"]


def test_bad_events_are_refused_together_and_other_files_are_left_alone(runs):
    app = app_of(runs("PersonalPop"), events="events.jsonl")
    wrong = [("guest", "i1"), ("x", ""), ("x", "a\tb"), ("x", "[1]"), ("x", "1.2E+15"), ("x", "i1", time.time() * 1000)]
    for event in [*wrong, ("x", "i1", 5), ("x", "i1", "soon")]:
        assert send(app, ("x", "i1"), event).status_code in (400, 422)
    assert send(app, ("x", "i1", "2024-06-01T02:00:00+02:00")).is_success and [x["time"] for x in lines()] == [
        1717200000
    ]
    assert "--events" in send(app_of(runs("PersonalPop")), ("x", "i1")).json()["detail"]
    for text in ("user,item\na,b", "user,item"):
        Path("orders.csv").write_text(text)
        with raises("bad_file"):
            app_of(runs("PersonalPop"), events="orders.csv")
        assert Path("orders.csv").read_text() == text


def test_memory_is_bounded_and_new_items_always_get_room(runs, monkeypatch):
    monkeypatch.setattr(journal, "LEAST_HELD", 200)
    app = build_app(service := service_of(runs("PersonalPop"), events="events.jsonl"))
    for start in range(0, 900, 100):
        send(app, *[(f"x{n}", f"new{n}") for n in range(start, start + 100)])
        post(app, user="x0")
        service.look()
        assert service.current.journal.held < 400
    for one in (app, app_of(runs("PersonalPop"), events="events.jsonl")):
        assert [post(one, user=f"x{n}").json()["fallback"] for n in (599, 600)] == [True, False]
        assert listed(post(one, user="x899", k=1)) == ["new899"]
    assert len(lines()) == 900


def test_rules_cover_items_that_came_by_events(runs):
    Path("blocked.txt").write_text("i1\nrecalled\n")
    Path("stock.csv").write_text("item,left\ni2,1\nfresh,1\nrecalled,1\ngone,0\n")
    rules = {"exclude": Path("blocked.txt"), "item_file": Path("stock.csv"), "where": ("left>0",)}
    app = app_of(runs("PersonalPop"), events="events.jsonl", **rules)
    send(app, *[("x", item) for item in ("fresh", "recalled", "gone", "unlisted")])
    assert listed(post(app, user="x")) == ["fresh", "i2"]


def test_a_run_without_refresh_takes_events_into_histories():
    app = app_of(train_shop(), events="events.jsonl")
    send(app, (8, "a"), ("new", "b"), ("new", "unknown-item"))
    assert (items(post(app, user=8)), items(post(app, user="new"))) == ("bcd", "acde")


def test_the_file_is_a_log_and_a_run_of_it_counts_no_event_twice(runs):
    app = app_of(runs("PersonalPop"), Recorder(), events="events.csv")
    send(app, *rows(FRAME), *[("x", "i1")] * 2)
    assert recx_json("convert", "table", "events.csv", "--name", "new")["counts"]["interactions"] == len(FRAME) + 2
    recx("train", "--model", "PersonalPop", "--dataset", "new", "--output", "next")
    with_file, without = app_of("next", events="events.csv"), app_of("next")
    for user in ("x", "u1"):
        own, plain = (post(one, user=user, k=1).json()["items"][0] for one in (with_file, without))
        assert own["item"] == plain["item"] and int(own["score"]) == int(plain["score"])
