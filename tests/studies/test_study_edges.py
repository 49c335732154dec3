"""Studies that are extended, cut short or mixed must not give a wrong table in silence."""

import shutil
from pathlib import Path

import pytest

from tests.sensing.support import waves, write_samples
from tests.support import HEADER, cycles, recx, recx_json, refused, write_file, write_sequences


def study(text):
    Path("s.yaml").write_text(text)
    return "study", "s.yaml"


@pytest.mark.slow
def test_transfer_is_against_the_closest_merged_variant_and_every_metric_is_scored():
    rows = (f"u{u}\ti{i}\t{t}\t{'ab'[i % 3 == 0]}" for u, items in enumerate(cycles()) for t, i in enumerate(items))
    write_file("two", "\n".join([HEADER + "\tdomain:token", *rows]))
    text = """
datasets: [two]
metric: [ndcg@10, recall@10]
variants:
  EASE:
  strong: {like: EASE, ease_penalty: 7}
  alone: {like: strong, single_domain: a}
  masked: {like: EASE, mask_seen: true}
"""
    found = recx_json(*study(text))
    assert {row["name"] for row in found["transfer"]} == {"strong"} and len(found["variants"]) == 8
    assert [row["name"] for row in found["not_compared"]] == ["masked"]


@pytest.mark.slow
def test_seeds_that_were_trained_differently_are_not_pooled_in_silence(cycle):
    command = study("datasets: [cycle]\nvariants: [Pop]\nsettings: {epochs: 1}")
    recx(*command, "--seed", 1)
    assert "differ in epochs" in recx(*command, "--seed", 2, "--set", "epochs=2").stderr
    assert "differ in fit_validation" in refused("mismatch", *command, "--seed", 3, "--set", "fit_validation=true")


@pytest.mark.slow
def test_a_new_variant_cannot_get_a_larger_budget_than_the_others(cycle):
    text = "datasets: [cycle]\nvariants: [EASE, ItemKNN]\ntune: "
    recx(*study(text + "1"), "--variant", "EASE")
    refused("stale", *study(text + "2"), "--variant", "ItemKNN", "--dry-run", what="budget")


@pytest.mark.slow
def test_an_unfinished_data_set_does_not_hold_back_the_next_ones_advice(cycle):
    write_sequences("other", cycles(seed=1))
    command = study("variants: [EASE, ItemKNN]\nadvice: true\nsettings: {mask_seen: auto}")
    assert "report" not in recx_json(*command, "--dataset", cycle, "--shard", "1/2")
    assert recx_json(*command, "--dataset", "other")["advice"][1].startswith("other: Use ")
    shutil.rmtree("studies/s/runs/other")
    write_sequences("other", [[1, 2, 1, 2, 1]] * 5)
    rows = recx_json(*command, "--dataset", "other")["variants"]
    assert {row["dataset"]: row["protocol"]["mask_seen"] for row in rows} == {cycle: True, "other": False}


def test_a_later_variant_may_lack_the_metric_and_a_dry_run_checks_the_folder(cycle):
    command = (
        *study("datasets: [waves]\nvariants: [FedAvg, FedPer]\nmetric: global\nsettings: {mask_seen: auto}"),
        "--dry-run",
    )
    write_samples(waves())
    assert "not compared" in recx(*command).stderr
    assert "is not empty" in refused("bad_output", *command, "--output", "dataset_atomic")


def test_bad_input_is_refused_before_the_work(cycle):
    split = "--set", "eval_args.split={LS: test_only}"
    assert "this split has none" in refused("no_data", "tune", "--model", "EASE", "--dataset", cycle, *split)
    assert "there is no folder" in refused("bad_output", "report", "run", "--output", "no/such.tex")
