"""`evaluate --on` against the lists that the run serves."""

from collections import Counter, defaultdict

import numpy as np
import pytest

import recbole_ext
from recbole_ext.errors import InputError
from tests.daily_logs import COLUMNS, DAY, days, write_items, write_log
from tests.support import HEADER, SMALL, Recorder, recx, recx_json

K = 5
STRANGER = [("stranger", item, days()[-1][2] + n, "buy", 1) for n, item in enumerate(["unheard", "i1", "i2"], 1)]


def trained(model="SASRec", progress=None, **settings):
    write_log("old", days(0, 20))
    sizes = {"SASRec": SMALL | {"epochs": 1}, "FPMC": {"epochs": 1}}.get(model, {})
    recbole_ext.train(
        model, "old", "run", sizes | {"topk": K, "valid_metric": f"NDCG@{K}", "tensorboard": False} | settings
    )
    return recbole_ext.load("run", progress=progress or Recorder())


def served_ranks(run, old, new, targets=("view", "buy"), typed=False, by_domain=False):
    """By kind of case: each target's place in the list that the public API gives for its history."""
    known, histories, ranks = {row[1] for row in old}, defaultdict(list), defaultdict(list)
    counted = [row for row in old if row[3] in targets]
    recent, ever = (
        Counter(row[1] for row in counted if row[2] > counted[-1][2] - 7 * DAY),
        Counter(r[1] for r in counted),
    )
    for index, (user, item, _, kind, _) in enumerate(old + new):
        if index >= len(old) and histories[user] and kind in targets:
            usable = [event for event in histories[user] if event[0] in known]
            domain = int(item[1:]) % 2 if by_domain and item in known else None
            if item not in known:
                ranks["unknown_target"].append(np.inf)
            elif not usable:
                pool = [other for other in known if domain in (None, int(other[1:]) % 2)]
                ranks["fallback"].append(sum((recent[x], ever[x]) >= (recent[item], ever[item]) for x in pool))
            else:
                items, kinds = zip(*usable, strict=True)
                options = {"events": kinds if typed else None, "domain": None if domain is None else f"d{domain}"}
                listed = run.recommend(items, 100, keep_seen=True, **options)
                ranks["model"].append([entry.item for entry in listed].index(item) + 1)
        histories[user].append((item, kind))
    return ranks


def assert_scores(report, ranks):
    groups = report["test_by_case"] | {"all": report["test"] | {"cases": report["counts"]["test_cases"]}}
    for kind, own in (ranks | {"all": np.concatenate(list(ranks.values()))}).items():
        assert groups[kind]["cases"] == len(own)
        assert groups[kind][f"mrr@{K}"] == pytest.approx(np.mean([(rank <= K) / rank for rank in own]), abs=1e-6), kind


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"refit": True, "blend": "PCTM", "blend_weight": 0.5, "seen_offset": True}, "refit.safetensors"),
        ({"fit_validation": True, "use_events": True, "target_events": "buy"}, "with-valid.safetensors"),
    ],
)
def test_the_scores_are_those_of_the_served_lists(settings, weights):
    run, new = trained(**settings), days(20) + STRANGER
    typed = "use_events" in settings
    ranks = served_ranks(run, days(0, 20), new, ["buy"] if typed else ["view", "buy"], typed)
    assert set(ranks) == {"model", "fallback", "unknown_target"}
    report = run.evaluate(on=write_log("new", new[::-1]))
    assert_scores(report, ranks)
    assert report["protocol"]["weights"] == weights and report["protocol"]["split"].startswith("new after 2023-12-04")
    in_milliseconds = [(user, item, time * 1000 + 500, *rest) for user, item, time, *rest in days(0, 20) + new]
    whole = run.evaluate(on=write_log("whole", in_milliseconds))
    assert whole | {"protocol": None} == report | {"protocol": None}


def test_candidates_are_those_of_the_targets_domain():
    write_items("old", domains=True)
    run, new = trained(progress=(progress := Recorder())), days(20) + STRANGER
    ranks = served_ranks(run, days(0, 20), new, by_domain=True)
    assert_scores(run.evaluate(on=write_log("bare", new)), ranks)
    assert "get their item's usual one" in progress.warnings.pop()
    write_items(write_log("new", new[::-1]), range(29, -1, -1), domains=True)
    assert_scores(run.evaluate(on="new"), ranks)
    assert not progress.warnings


def test_filters_by_count_and_time_do_not_choose_the_later_events():
    limit = {"timestamp": f"[0,{days(20)[0][2]})"}
    trained("PCTM", user_inter_num_interval="[9,inf)", item_inter_num_interval="[5,inf)", val_interval=limit)
    write_log("whole", days() + STRANGER)
    report = recx_json("evaluate", "run", "--on", "whole", "--set", "metrics=[GAUC,ItemCoverage]")
    counts = report["counts"]
    assert counts["later_events"] == counts["test_cases"] + counts["first_events"] >= len(days(20) + STRANGER)
    assert 0 < report["test"]["gauc"] < report["test_by_case"]["model"]["gauc"]
    assert 0 < report["test"][f"itemcoverage@{K}"] <= 1
    shown = recx("evaluate", "run", "--on", "whole", "--mode", "pop5", "--mask-seen")
    assert "whole after 2023" in shown.stdout and "unknown target" in shown.stdout
    assert "user_inter_num_interval, item_inter_num_interval, val_interval.timestamp" in shown.stderr


def test_duplicates_are_dropped_against_the_runs_own_events():
    run = trained("ItemKNN", rm_dup_inter="last")
    report = run.evaluate(on=write_log("new", days(20)))
    pairs = {row[:2] for row in days(20)} - {row[:2] for row in days(0, 20)}
    assert report["counts"]["later_events"] == len(pairs) and report["test_by_repeat"]["repeat"] == {"cases": 0}


def test_a_model_with_weights_for_each_user_gives_new_users_the_fallback():
    run = trained("FPMC", progress := Recorder())
    known = [row for row in days(20) if row[0] in ("u0", "u1")]
    alone = run.evaluate(on=write_log("known", known))["test_by_case"]
    both = run.evaluate(on=write_log("both", known + STRANGER))["test_by_case"]
    assert both["model"] == alone["model"] and (alone["fallback"]["cases"], both["fallback"]["cases"]) == (0, 2)
    assert "serves known users only" in progress.warnings[-1]


def test_logs_that_do_not_continue_the_run():
    run = trained("PCTM", progress := Recorder(), target_events="buy")
    refused = {
        "no event later than the run's last one": (days(5, 20), COLUMNS),
        "has no timestamps": (days(20), COLUMNS.replace("timestamp", "position")),
        "knows no item.*'i0.0'": ([("u1", "i0.0", *row[2:]) for row in days(20)], COLUMNS),
        "reads the column event": ([row[:3] for row in days(20)], HEADER),
        "is a target": ([row for row in days(20) if row[3] == "view"], COLUMNS),
    }
    for message, (rows, header) in refused.items():
        with pytest.raises(InputError, match=message):
            run.evaluate(on=write_log("new", rows, header))
    with pytest.raises(InputError, match="time zone"):
        run.evaluate(on=write_log("new", [(*row[:2], row[2] + 7200, *row[3:]) for row in days()]))
    run.evaluate(on=write_log("new", [(*row[:2], row[2] + 400 * DAY, *row[3:]) for row in days()]))
    assert "count time alike" in progress.warnings[-1]


@pytest.mark.parametrize(
    ("settings", "message"), [({"time_scale": 2}, "time_scale has changed"), ({}, "no timestamps")]
)
def test_runs_without_real_times_are_refused(settings, message):
    write_log("old", days(0, 20), COLUMNS if settings else COLUMNS.replace("timestamp", "position"))
    recbole_ext.train("PCTM", "old", "run", settings | {"tensorboard": False})
    assert message in recx("evaluate", "run", "--on", write_log("new", days(20)), status=2).stderr
