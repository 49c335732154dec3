import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import recbole_ext
from recbole_ext.data.dataset import Split
from recbole_ext.next_item.batches import make_batch, prefixes
from recbole_ext.next_item.evaluation.evaluate import evaluate
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.loading import load_dataset
from scripts.benchmarks.synthetic import signal_and_noise, write_log
from tests.support import (
    CPU,
    SMALL,
    FixedScores,
    cycles,
    in_memory,
    recx,
    recx_json,
    refused,
    settings_for,
    small_model,
    write_file,
    write_sequences,
)

# A domain per event: item `a` is in two of them, and no user has all three.
ROWS = [
    *(("u1", item, t, domain) for t, (item, domain) in enumerate(zip("abxc", "AABA", strict=True))),
    *(("u2", item, t, domain) for t, (item, domain) in enumerate(zip("bcay", "AAAB", strict=True))),
    *(("u3", item, t, domain) for t, (item, domain) in enumerate(zip("axpb", ["B", "B", "", "A"], strict=True))),
]
SCORES = {"": 9, "x": 6, "a": 5, "p": 4, "b": 3, "y": 2, "c": 1}


def outcome(protocol, **options):
    write_log(Path("dataset_atomic/toy"), ROWS, "domain")
    settings = settings_for(topk=[2], valid_metric="hit@2", **options)
    data = load_dataset(settings)
    [result] = evaluate(
        FixedScores([SCORES[item] for item in data.item_tokens]), data, Split.TEST, [protocol], settings, CPU
    )
    return result.ranking, result.report(data, settings)


@pytest.mark.parametrize(
    ("protocol", "options", "ranks", "candidates"),
    [
        (Protocol("full"), {}, [3, 3, 2], [3, 3, 3]),
        (Protocol("full", mask_seen=True), {}, [1, 2, 1], [1, 2, 2]),
        (Protocol("uni100", sampler="distinct"), {}, [1, 2, 1], [1, 2, 2]),
        (Protocol("full"), {"candidates": "all"}, [6, 5, 4], [6, 6, 6]),
    ],
)
def test_candidates_are_the_targets_domain_unless_mixed(protocol, options, ranks, candidates):
    ranking, report = outcome(protocol, **options)
    assert (ranking.ranks.tolist(), ranking.candidates.tolist()) == (ranks, candidates)
    assert report["protocol"]["candidates"] == options.get("candidates", "domain")


def test_each_domain_has_its_count_and_both_means():
    report = outcome(Protocol("full"))[1]
    assert {name: (row["cases"], row["hit@2"]) for name, row in report["test_by_domain"].items()} == {
        "A": (2, 0.5),
        "B": (1, 0),
    }
    assert (report["test_macro"]["hit@2"], report["test_micro"]["hit@2"]) == (0.25, 0.333333)
    assert report["test_micro"] == report["test"]


@pytest.fixture
def mixed():
    write_log(Path("dataset_atomic/mixed"), signal_and_noise(150, 5, 30), "domain")
    return "mixed"


def ranks(run, domain):
    return [row for row in csv.DictReader(Path(run, "ranks.csv").read_text().splitlines()) if row["domain"] == domain]


def test_a_single_domain_meets_the_same_targets_and_the_same_negatives(mixed):
    options = {"eval_args": {"mode": "pop5"}}
    merged = recbole_ext.train("Pop", mixed, "merged", options)
    single = recbole_ext.train("Pop", mixed, "single", options | {"single_domain": "signal"})
    assert single["test_by_domain"] == {"signal": merged["test_by_domain"]["signal"]}
    assert single["counts"]["items"] <= 30 and single["protocol"]["single_domain"] == "signal"
    for ours, theirs in zip(ranks("single", "signal"), ranks("merged", "signal"), strict=True):
        assert all(ours[key] == theirs[key] for key in ("user", "item", "pop5", "full", "full_masked", "uni100"))
    data = load_dataset(settings_for(mixed, single_domain="signal"))
    assert (data.items[data.targets(Split.TEST) - 1] == 0).any()  # Some have no history in the domain.
    assert (
        recbole_ext.train("SASRec", mixed, "run", SMALL | {"epochs": 1, "single_domain": "signal"})["counts"]
        == single["counts"]
    )


@pytest.mark.parametrize("model", ["GRU4Rec", "STAMP", "AutoCDSRPlus"])
def test_any_model_reports_and_recommends_by_domain(mixed, model):
    printed = recx("train", "--model", model, "--dataset", mixed, "--set", "epochs=1", "--output", "run").stdout
    assert "candidates domain" in printed and "(macro mean)" in printed
    assert sum(row["cases"] for row in recx_json("evaluate", "run")["test_by_domain"].values()) == 150
    for who in (["--user", "0"], ["--history", "s1 n2"]):
        assert {row["item"][0] for row in recx_json("recommend", "run", *who, "--domain", "noise")} == {"n"}
    refused("not_found", "recommend", "run", "--all-users", "--domain", "Noise", name="Noise")


def test_a_domain_per_item_equals_one_per_event(mixed):
    rows = signal_and_noise(150, 5, 30)
    write_log(Path("dataset_atomic/toy"), [row[:3] for row in rows])
    write_file("toy", "item_id:token\tdomain:token\n" + "".join(f"{row[1]}\t{row[3]}\n" for row in rows), "item")
    assert load_dataset(settings_for()).fingerprint() == load_dataset(settings_for(mixed)).fingerprint()
    assert load_dataset(settings_for(DOMAIN_FIELD=None)).domains is None


@pytest.mark.parametrize(("options", "changed"), [({"permute_domains": True}, 0.5), ({"corrupt_domains": 0.25}, 0.25)])
def test_controls_change_only_the_labels_that_models_see(options, changed):
    write_log(Path("dataset_atomic/toy"), signal_and_noise(200), "domain")
    plain, data = load_dataset(settings_for()), load_dataset(settings_for(**options))
    assert data.fingerprint() == plain.fingerprint()
    assert np.mean(data.shown_domains != plain.domains) == pytest.approx(changed, abs=0.07)
    assert len(set(zip(data.items, data.shown_domains, strict=True))) == data.n_items - 1  # An item keeps one label.


@pytest.mark.parametrize("split", [{"LS": "valid_and_test"}, {"RS": [6, 2, 2]}])
def test_an_unrelated_domain_keeps_every_history_and_every_case(split):
    write_sequences("odd", cycles(users=9))
    plain, mixed = (
        load_dataset(settings_for("odd", eval_args={"split": split}, unrelated_domain=on)) for on in (False, True)
    )

    def histories(data):
        domains = np.zeros(len(data.items)) if data.domains is None else data.domains
        spans = (
            [e for e in data.events_of(user) if domains[e] == d] for user in range(1, data.n_users) for d in (0, 1)
        )
        return sorted(
            [(data.item_tokens[data.items[e]].split()[0], data.parts[e]) for e in span] for span in spans if span
        )

    assert histories(mixed) == histories(plain) and mixed.n_users - 1 == 5
    assert not mixed.domain_items.all(0).any() and np.count_nonzero(np.diff(mixed.domains)) > 20
    assert all((np.diff(mixed.parts[mixed.events_of(user)]) >= 0).all() for user in range(1, 6))


@pytest.mark.parametrize("name", ["SASRec", "BERT4Rec"])
def test_each_cases_attention_is_that_of_its_history_alone(name):
    data = in_memory(cycles(users=8), domains=True)
    model, windows = small_model(name, data), prefixes(data, data.targets(Split.TEST), 12)
    alone = [model.cross_domain_attention(make_batch(data, windows[i : i + 1], CPU)) for i in range(8)]
    torch.testing.assert_close(model.cross_domain_attention(make_batch(data, windows, CPU)), torch.cat(alone))


@pytest.mark.slow
def test_a_study_shows_attention_by_right_and_wrong_cases(cycle):
    Path("s.yaml").write_text(
        "datasets: [cycle]\nseeds: [1]\nmetric: hit@3\nsettings: {epochs: 2, hidden_size: 16, unrelated_domain: true}\n"
        "variants: {SASRec: , AutoCDSR: , alone: {like: SASRec, single_domain: own}}"
    )
    assert "by right and wrong cases" in recx("study", "s.yaml", "--output", "s").stdout + recx("compare", "s").stdout
    tables = {path.parent.parent.name: pd.read_csv(path).set_index("event") for path in Path("s").rglob("ranks.csv")}
    alone, merged, ours = (
        next(t for name, t in tables.items() if name.lower().startswith(start)) for start in ("alone", "sas", "auto")
    )
    rows = [row for row in recx_json("compare", "s")["attention"] if row["name"] == "AutoCDSR"]
    assert sum(row["cases"] for row in rows) == len(alone) == 30
    for row in rows:
        cases = ((alone["full"] <= 3) == row["alone_right"]) & (
            (merged["full"][alone.index] <= 3) == row["merged_right"]
        )
        assert row["attention"] == pytest.approx(ours["cross_domain_attention"][alone.index[cases]].mean())
