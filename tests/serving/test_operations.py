"""Promotion, reloads, the key, the metrics, the log and workers."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import httpx
import psutil
import pytest

import recbole_ext
from recbole_ext.serving.http.server import build_app
from tests.next_item.orders import QUICK, orders
from tests.next_item.shop import train_shop
from tests.serving.servers import app_of, get, items, listed, post, running, service_of, until
from tests.support import Recorder, recx, recx_json, refused

FRAME = orders()


def promote(run, *flags, status=0):
    return json.loads(recx("promote", run, "--link", "live", "--json", *flags, status=status).stdout)


def test_a_run_goes_live_unless_it_is_worse():
    recbole_ext.train("PersonalPop", FRAME[: len(FRAME) * 19 // 20], "old")
    for name, model in {"poor": "Pop", "new": "PersonalPop"}.items():
        result = recbole_ext.train(model, FRAME, name)
    assert promote("old")["previous"] is None and Path("live").readlink() == Path("old")
    kept = promote("poor", status=3)
    assert "significantly worse" in kept["reason"] and Path("live").readlink() == Path("old")
    assert kept["scores"]["cases"] == result["counts"]["test_cases"] and kept["scores"]["difference"]["p_value"] < 0.05
    assert "--force" in recx("promote", "poor", "--link", "live", status=3).stdout
    promote("poor", "--force")
    shutil.copytree("poor", "twin")
    assert "simple baseline" in promote("twin", status=3)["reason"]
    found = promote("new")["scores"]
    assert found["candidate"] == pytest.approx(result["test"]["ndcg@10"], abs=1e-4)
    assert found["live"] == pytest.approx(kept["scores"]["candidate"], abs=1e-4)  # Its refit has seen the cases.
    assert "no link" in refused("bad_output", "promote", "new", "--link", "old")
    Path("poor/refit.safetensors").write_bytes(b"x")
    refused("damaged", "promote", "poor", "--link", "live", "--force")
    assert Path("live").readlink() == Path("new")


@pytest.mark.slow
def test_a_network_has_the_same_scores_as_candidate_and_as_live_run():
    recbole_ext.train("STARRec", FRAME, "first", QUICK)
    shutil.copytree("first", "twin")
    recbole_ext.promote("first", "live")
    scores = recbole_ext.promote("twin", "live")["scores"]
    assert scores["candidate"] == pytest.approx(scores["live"], abs=1e-3)


def test_cases_that_the_live_run_was_fitted_on_are_not_compared():
    recbole_ext.train("PersonalPop", FRAME, "later")
    recbole_ext.train("PersonalPop", FRAME[: len(FRAME) // 2], "earlier")
    promote("later")
    assert "fitted on all test cases" in promote("earlier", status=3)["reason"]


def test_the_server_follows_the_link_and_stays_on_its_run_if_the_new_one_is_damaged():
    for name, model in {"first": "Pop", "second": "RecentPop", "damaged": "Pop"}.items():
        train_shop(model, name, **({"recent_days": 1} if model == "RecentPop" else {}))
    Path("blocked.txt").write_text("b\n")
    promote("first")
    app = build_app(
        service := service_of("live", told := Recorder(), events="events.jsonl", exclude=Path("blocked.txt"))
    )
    post(app, "/events", events=[{"user": 8, "item": "a"}])
    before = post(app, user=8)
    Path("blocked.txt").write_text("<html>Bad Gateway</html>")
    promote("second", "--force")
    service.look()
    after = post(app, user=8)
    assert (items(before), items(after)) == ("cd", "dc")
    assert before.json()["run"].startswith("first@") and after.headers["x-recx-run"] == after.json()["run"]
    promote("damaged", "--force")
    Path("damaged/best.safetensors").write_bytes(b"x")
    service.look()
    service.look()
    assert post(app, user=8).json() == after.json() and sum("cannot be served" in x for x in told.warnings) == 1
    assert 'recx_reloads_total{outcome="failed"} 1.0' in get(app, "/metrics").text


def test_the_key_the_metrics_and_the_log(monkeypatch):
    app = app_of(train_shop(), key="secret", request_log=Path("requests.jsonl"))
    assert get(app, "/health").is_success and post(app, user=8).status_code == 401
    for key, status in {"Bearer secret": 200, "Bearer secre": 401, "secret": 401}.items():
        for path in ("/metrics", "/docs"):
            assert get(app, path, headers={"Authorization": key}).status_code == status
    assert "secret" not in Path("requests.jsonl").read_text()
    app = app_of("run", request_log=Path("open.jsonl"))
    post(app, user=8, k=2), post(app, user="nobody"), post(app, "/private-name")
    metrics, log = get(app, "/metrics").text, [json.loads(x) for x in Path("open.jsonl").read_text().splitlines()]
    for line in ('recx_requests_total{path="/recommend",status="200"} 2.0', "recx_fallbacks_total 1.0", "model_age"):
        assert line in metrics
    assert log[0].items() >= {"user": "8", "items": ["a", "b"], "status": 200}.items() and "private" not in metrics
    monkeypatch.delenv("RECX_API_KEY", raising=False)
    refused("bad_argument", "serve", "run", "--host", "0.0.0.0", flag="--no-auth")
    refused("bad_output", "serve", "run", "--request-log", "run/result.json")


def test_similar_items_over_http():
    app = app_of(train_shop("ItemKNN"), exclude=None)
    expected = [row["item"] for row in recx_json("similar", "run", "--item", "a", "--where", "tags=fruit")]
    assert listed(post(app, "/similar", item="a", where="tags=fruit")) == expected == ["c", "d"]
    answer = post(app, "/similar", item="zz", k=1).json()
    assert answer["fallback"] and answer["unknown"] == ["zz"]


@pytest.mark.slow
def test_workers_share_events_and_neither_a_promotion_nor_a_kill_loses_anything():
    recbole_ext.train("PCTM", FRAME, "first")
    shutil.copytree("first", "second")
    promote("first")
    statuses, runs, acknowledged = [], set(), []
    with running("live", "--events", "events.jsonl", "--workers", 2) as (server, client):

        def load(name):
            with httpx.Client(base_url=client.base_url, trust_env=False, timeout=60) as own:
                for number in range(100_000):
                    event = {"user": f"{name}-{number}", "item": "i1", "id": f"{name}-{number}"}
                    try:
                        statuses.append(own.post("/events", json={"events": [event]}).status_code)
                        acknowledged.append(event["id"])
                        answer = client.post("/recommend", json={"user": event["user"]}).json()
                    except httpx.TransportError:
                        return
                    statuses.append(500 if answer["fallback"] else 200)
                    runs.add(answer["run"].partition("@")[0])

        threads = [threading.Thread(target=load, args=(name,), daemon=True) for name in "ab"]
        for thread in threads:
            thread.start()
        until(lambda: runs)
        workers = [one for one in psutil.Process(server.pid).children() if "spawn_main" in " ".join(one.cmdline())]
        if psutil.LINUX:
            first, second = ({x.path for x in one.memory_maps() if "weights" in x.path} for one in workers)
            assert first and first == second
        os.kill(server.pid, signal.SIGHUP)
        recbole_ext.promote("second", "live", force=True)
        until(lambda: "second" in runs)
        count = len(acknowledged)
        assert float(client.get("/metrics").text.partition("\nrecx_events_total ")[2].split()[0]) >= count
        assert all(thread.is_alive() for thread in threads)
        for process in (server, *workers):
            process.kill()
        for thread in threads:
            thread.join(60)
    app_of("live", events="events.jsonl")
    stored = [json.loads(line)["id"] for line in Path("events.jsonl").read_text().splitlines()]
    assert set(statuses) == {200} and set(acknowledged) <= set(stored) and len(set(stored)) == len(stored)
