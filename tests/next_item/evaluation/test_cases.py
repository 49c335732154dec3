"""Cold cases under a time split, each user's first or last case, and one domain against the merged data."""

import csv
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.next_item.evaluation.candidates import Candidates
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.loading import load_dataset
from tests.support import (
    HEADER,
    assignments,
    recx,
    recx_json,
    refused,
    settings_for,
    target_tokens,
    write_file,
    write_sequences,
)

BY_TIME = {"eval_args": {"split": {"TS": ["1970-01-02", "1970-01-03"]}}}


@pytest.fixture
def log():
    """By day. The item x and the user `new` have no training event."""
    days = {"old": ["ab", "c", "xab"], "other": ["bca", "ab", "c"], "new": ["", "", "acx"]}
    rows = [
        f"{user}\t{item}\t{86_400 * day + place}"
        for user, own in days.items()
        for day, items in enumerate(own)
        for place, item in enumerate(items)
    ]
    write_file("log", "\n".join([HEADER, *rows]))
    return "log"


@pytest.mark.parametrize(
    ("chosen", "valid", "test"),
    [
        ({}, "cab", "xabccx"),
        ({"drop_cold_items": True}, "cab", "abcc"),
        ({"drop_cold_users": True}, "cab", "xabc"),
        ({"cases_per_user": "last"}, "cb", "bcx"),
        ({"cases_per_user": "first", "drop_cold_items": True}, "ca", "acc"),
    ],
)
def test_the_chosen_cases_are_scored_and_a_refit_still_has_every_event(log, chosen, valid, test):
    data = load_dataset(settings_for(log, **BY_TIME, **chosen))
    assert ["".join(target_tokens(data, part)) for part in (Split.VALID, Split.TEST)] == [valid, test]
    assert len(data.all_for_training().targets(Split.TRAIN)) == 12
    result = recbole_ext.train("PCTM", log, "chosen", BY_TIME | chosen)
    recbole_ext.train("PCTM", log, "all", BY_TIME)
    later = recx_json("evaluate", "all", *assignments(**chosen))
    assert (later["protocol"], later["test"]) == (result["protocol"], result["test"])
    assert result["protocol"].items() >= chosen.items()
    recx("compare", "all", "chosen", status=2 if chosen else 0)


def test_cold_cases_are_counted_and_named(log):
    for command in (["data", "show", log], ["train", "--model", "PCTM", "--dataset", log]):
        counts = recx_json(*command, *assignments(**BY_TIME))["counts"]
        assert [counts[key] for key in ("test_cases", "cold_test_cases", "cold_user_test_cases")] == [6, 2, 2]
        assert "In 33.3% of the test cases, the target has no" in recx(*command, *assignments(**BY_TIME)).stdout


def test_one_domain_is_paired_with_the_merged_data_on_its_own_cases():
    generator = np.random.default_rng(0)
    write_sequences("both", sequences := [generator.permutation(30)[:8].tolist() for _ in range(80)])
    write_file("both", "item_id:token\tdomain:token\n" + "".join(f"i{i}\td{i % 2}\n" for i in range(30)), "item")
    merged = recbole_ext.train("PCTM", "both", "merged")
    alone = recbole_ext.train("PCTM", "both", "alone", {"single_domain": "d1"})
    switches = {f"u{user}": items[-1] % 2 != items[-2] % 2 for user, items in enumerate(sequences)}
    assert merged["test_by_switch"]["switch"]["cases"] == sum(switches.values())

    def hits(run):
        rows = csv.DictReader(Path(run, "ranks.csv").read_text().splitlines())
        return {row["user"]: float(int(row["full"]) <= 10) for row in rows if row["domain"] == "d1"}

    for order in (["merged", "alone"], ["alone", "merged"]):
        rows = recx_json("compare", *order, "--metric", "recall@10")["transfer"]
        assert [row["group"] for row in rows] == ["all", "same domain", "switch"]
        assert (rows[0]["merged"], rows[0]["alone"]) == pytest.approx(
            (merged["test_by_domain"]["d1"]["recall@10"], alone["test"]["recall@10"]), abs=1e-6
        )
        pairs = [(hit, hits("alone")[user]) for user, hit in hits("merged").items() if switches[user]]
        assert rows[2]["p_unadjusted"] == pytest.approx(scipy.stats.ttest_rel(*zip(*pairs, strict=True)).pvalue)
    recbole_ext.train("PCTM", "both", "wide", {"candidates": "all"})
    assert "items of all domains" in refused("mismatch", "compare", "wide", "alone")


def test_recboles_popularity_sampler_counts_the_events_that_are_not_scored(log):
    both = (load_dataset(settings_for(log, **BY_TIME, cases_per_user=which)) for which in ("all", "last"))
    every, last = (Candidates(data, 0)._weights(Protocol("pop100", False, "recbole")) for data in both)
    assert every.tolist() == last.tolist() and every.sum() == 12
