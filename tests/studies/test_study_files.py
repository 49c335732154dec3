"""What a study's file may say, and what a dry run finds in it."""

from pathlib import Path

import pytest

from recbole_ext.studies.plan import plan
from tests.support import Recorder, recx, recx_json, refused


def planned(text, progress=None, **only):
    Path("s.yaml").write_text(text)
    folder, jobs = plan("s.yaml", None, [], only, progress or Recorder())
    return folder, {job.title.removesuffix(", seed 2020"): job.settings for job in jobs}


def test_lists_become_sweeps_unless_the_setting_is_a_list():
    text = """
datasets: [d]
variants:
  SASRec: {topk: [5, 10], n_layers: [1, 2], blend: [~, PCTM]}
  k: {model: GRU4Rec, sweep: {topk: [[10], [10, 20]]}}
"""
    folder, jobs = planned(text)
    assert folder.variants[:2] == ["SASRec, n_layers=1, blend=null", "SASRec, n_layers=1, blend=PCTM"]
    assert [(one["n_layers"], one["blend"], one["topk"]) for one in list(jobs.values())[:4]] == [
        (layers, blend, [5, 10]) for layers in (1, 2) for blend in (None, "PCTM")
    ]
    assert [one["topk"] for one in planned(text, variants=["k"])[1].values()] == [[10], [10, 20]]


def test_a_file_gives_the_models_settings_but_not_the_protocol():
    Path("best.yaml").write_text("{model: SASRec, dataset: other, n_layers: 3, learning_rate: 0.5, mask_seen: false}")
    text = """
datasets: {a: {dataset: d}, b: {dataset: d, eval_args: {split: {RS: [8, 1, 1]}}}, e: }
settings: {mask_seen: true, learning_rate: 0.1}
variants:
  tuned: {config: best.yaml, datasets: {d: {n_layers: 4}, b: {n_layers: 5}}}
  narrow: {like: tuned, hidden_size: 8}
"""
    _, jobs = planned(text, progress := Recorder())
    assert [one["n_layers"] for one in jobs.values()] == [4, 4, 5, 5, 3, 3]
    assert {(one["model"], one["learning_rate"], one["mask_seen"]) for one in jobs.values()} == {("SASRec", 0.5, True)}
    assert [jobs[f"narrow on {name}"]["dataset"] for name in "abe"] == ["d", "d", "e"]
    assert "is for the data set other" in progress.warnings[0] and "mask_seen" in progress.warnings[1]


def test_a_class_keeps_settings_that_are_named_like_a_studys_keys(module):
    module("from recbole_ext.models import SASRec\nclass A(SASRec):\n    defaults = {'like': 'x', 'sweep': 1}")
    [settings] = planned("datasets: [d]\nvariants: {a: {model: 'mine:A', like: y, sweep: 2}}")[1].values()
    assert (settings["like"], settings["sweep"]) == ("y", 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("variants: {Pop: , b: {like: Popp}}", "Did you mean Pop"),
        ("variants: {Pop: {datasets: {cyle: {epochs: 2}}}}", "not among the data sets cycle"),
        ("variants: {SASRec: , GRU4Rec: {like: SASRec}}", "would train SASRec under the name"),
        ("variants: {EASE: {ease_decay: [0.5, 1]}, b: {like: EASE}}", "is a sweep"),
        ("seed: 1\nseeds: [2]\nvariants: [Pop]", "second spelling"),
        ("variants: {Pop: {config: none.yaml}}", "Cannot read none.yaml"),
        ("variants: {SASRec: {n_layers: [1, 1]}}", "different values"),
        ("variants: {SASRec: {n_layers: [1, 0]}}", "n_layers is 0"),
        ("variants: {SASRec: {seed: [1, 2]}}", "cannot be swept"),
        ("variants: {SASRec: {space: {n_layers: [1, 2]}}}", "unless the study has `tune`"),
        ("tune: 2\nvariants: {SASRec: {space: {mask_seen: [true]}}}", "cannot be searched"),
        ("tune: many\nvariants: [SASRec]", "`tune` should be a valid integer"),
        ("tune: 2\nvariants: {SASRec: {eval_args: {split: {LS: test_only}}}}", "needs validation cases"),
        ("proposed: Ours\nvariants: [Pop]", "which is no variant"),
        ("metric: [ndcg@10, ndcg]\nvariants: [Pop]", "Cannot compare 'ndcg'"),
        ("variants:\n  Pop:\n  Pop: {epochs: 2}", "line 4, has 'Pop' twice"),
        ("variants: {SASRec: {single_domain: x}}", "has no domains"),
        ("variants: {BERT4Rec: , BSARec: {train_mode: one_pass}}", "reads later items"),
        ("variants: {SASRec: {n_layer: 1}, GRU4Rec: {epochs: 0}}", "variant 'GRU4Rec': epochs is 0"),
    ],
)
def test_a_dry_run_finds_the_fault(cycle, text, message):
    Path("s.yaml").write_text(f"datasets: [cycle]\n{text}")
    assert message in recx("study", "s.yaml", "--dry-run", status=2).stderr and not Path("studies").exists()


def test_a_dry_run_warns_of_what_is_ignored_or_cannot_be_paired(cycle):
    Path("best.yaml").write_text("{model: PCTM, mask_seen: true}")
    Path("s.yaml").write_text("datasets: [cycle]\nvariants: {Pop: {seed: 1}, b: {model: EASE, config: best.yaml}}")
    said = " ".join(recx("study", "s.yaml", "--dry-run").stderr.split())
    assert "Use `seeds`" in said and "is for the model PCTM" in said and "differ in mask_seen" in said


def test_a_data_set_that_is_nowhere_is_refused_before_any_run(cycle):
    refused("not_found", "study", "demo", "--dataset", cycle, "--dataset", "cylce", name="cylce")
    assert "--dataset" in refused("bad_file", "study", "shortlist") and not Path("studies").exists()


@pytest.mark.slow
def test_a_shortlist_ends_with_one_sentence(cycle):
    command = "study", "shortlist", "--dataset", cycle, "--seed", 1, "--seed", 2, "--set", "epochs=1"
    printed = recx(*command).stdout
    assert printed.splitlines()[-1].startswith("Use ") and "Training, s" in printed and "Gain of STARRec" in printed
    found = recx_json(*command)
    assert [len(row["seeds"]) for row in found["variants"][::2]] == [1] * 6 + [2, 2] and not found["trained"]
    assert found["comparisons"][-1]["covers"] == "users and seeds" and found["variants"][0]["protocol"]["mask_seen"]
    assert found["advice"][0] in Path(found["report"]).read_text()
