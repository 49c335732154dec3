"""Studies that are extended, cut short or mixed must not give a wrong table in silence."""

from pathlib import Path

from tests.support import HEADER, cycles, recx, recx_json, write_file


def study(text):
    Path("s.yaml").write_text(text)
    return "study", "s.yaml"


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


def test_seeds_that_were_trained_differently_are_not_pooled_in_silence(cycle):
    command = study("datasets: [cycle]\nvariants: [Pop]\nsettings: {epochs: 1}")
    recx(*command, "--seed", 1)
    assert "differ in epochs" in recx(*command, "--seed", 2, "--set", "epochs=2").stderr
    assert "differ in fit_validation" in recx(*command, "--seed", 3, "--set", "fit_validation=true", status=2).stderr
