"""The paper's tables and the advice, from made-up scores whose right answers are plain."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from recbole_ext import registry
from recbole_ext.display import PValue, Table, shown
from recbole_ext.runs.finished import Cases
from recbole_ext.studies.folder import StudyFolder
from recbole_ext.studies.report.formats import as_html, as_text
from recbole_ext.studies.report.paper import ablation_tables, advice, paper_table
from recbole_ext.studies.stats.arms import Arm, Scored
from recbole_ext.studies.stats.comparison import full_models

USERS = np.random.default_rng(0).normal(0, 0.1, 400)


def scored(name, mean, metric="ndcg@10", model="SASRec", valid=None, seconds=1, split="a"):
    """Three seeds, whose means are 0.001 apart."""
    result = {"valid": {metric: valid or mean}, "history": [{"train_seconds": seconds}]}
    run = SimpleNamespace(
        settings={"model": model, "valid_metric": metric}, result=result, task=SimpleNamespace(unit="users")
    )
    run.entry = registry.find(model)
    noise = np.random.default_rng(list(name.encode())).normal(0, 0.02, (3, len(USERS))) + USERS
    values = noise - noise.mean(1, keepdims=True) + mean + np.array([[-0.001], [0], [0.001]])
    cases = [Cases(row, np.arange(len(row)), {"mode": "full"}, "", {"data or split": split}) for row in values]
    return Scored(Arm("d", name, [run] * 3), metric, cases)


def columns(*all_scored):
    found = {}
    for one in all_scored:
        found.setdefault(("d", one.metric), {})[one.arm.name] = one
    return found


def study(**design):
    return StudyFolder(Path(), "", ["d"], [], [1, 2, 3], **design)


def test_the_best_is_bold_and_the_gain_is_over_the_best_baseline():
    found = columns(
        *(scored(name, mean) for name, mean in {"A": 0.4, "Ours": 0.55, "B": 0.5}.items()),
        scored("elsewhere", 0.9, split="b"),
        *(scored(name, mean, "logloss") for name, mean in {"A": 0.4, "Ours": 0.5, "B": 0.6}.items()),
    )
    lines = as_text([table := paper_table(found, study(proposed=["Ours"]))], "markdown").splitlines()
    assert lines[2:8] == [
        "| Model | d: ndcg@10 | d: logloss |",
        "|---|---|---|",
        "| A | 0.4000 ± 0.0010 | **0.4000 ± 0.0010** |",
        "| B | <ins>0.5000 ± 0.0010</ins> | 0.6000 ± 0.0010 |",
        r"| Ours | **0.5500 ± 0.0010**\* | <ins>0.5000 ± 0.0010</ins>† |",
        "| Gain of Ours | +10.0% | -25.0% |",
    ]
    assert r"\textbf{0.5500 $\pm$ 0.0010}\textsuperscript{{*}}" in as_text([table], "latex")
    assert "<strong>0.5500 ± 0.0010</strong><sup>*</sup>" in as_html(
        first_tables=[table]
    ) and 'colspan="2">d<' in as_html(first_tables=[table])
    assert "elsewhere" in table.note


def test_the_caption_names_who_is_missing_and_who_had_no_search():
    folder = StudyFolder(Path(), "", ["d", "e"], ["A", "B", "Ours", "less"], [1], trials=5, bases={"less": "Ours"})
    folder.search_folder("d", "Ours").mkdir(parents=True)
    note = paper_table(columns(scored("A", 0.4), scored("Ours", 0.5)), folder).note
    assert "5 tuning trials, except for A, which" in note and "cannot be scored: B, e." in note


def test_ablations_are_set_against_their_own_base():
    found = columns(scored("GRU", 0.1, model="GRU4Rec"), scored("full", 0.5), scored("less", 0.45), scored("same", 0.5))
    arms = [one.arm for one in found["d", "ndcg@10"].values()]
    for design in ({"bases": {"less": "full", "same": "full"}}, {}):
        [table] = ablation_tables(found, study(**design), full_models(arms, study(**design)))
        assert [shown(row[1]) for row in table.rows[:3]] == ["0.5000 ± 0.0010", "0.4500 ± 0.0010†", "-10.0%"]
        assert not table.rows[3][1].mark


@pytest.mark.parametrize(
    ("slow", "choice", "evidence"),
    [
        ({"mean": 0.6}, "slow: it is best", "Its lead of 20.0% in test ndcg@10 over fast is significant at 5%"),
        ({"mean": 0.5005}, "fast: it trains faster than slow", "slow has a lead of 0.1% in test ndcg@10, which could"),
        ({"mean": 0.5, "valid": 0.6}, "slow: it is best", "It is level with fast in test ndcg@10."),
        ({"mean": 0.4995}, "fast: it is best", "over slow could be chance"),
        ({"mean": 0.6, "valid": 0.3}, "fast: it is best", "slow has a lead of 20.0% in test ndcg@10, which is sign"),
    ],
)
def test_validation_chooses_and_the_test_only_reports(slow, choice, evidence):
    [sentence] = advice(columns(scored("poor", 0.1, seconds=0), scored("fast", 0.5), scored("slow", seconds=9, **slow)))
    assert sentence.startswith(f"Use {choice}") and evidence in sentence


def test_the_advice_takes_the_lowest_score_where_that_is_best():
    found = columns(scored("even", 0.2, "giniindex@10"), scored("narrow", 0.9, "giniindex@10"))
    assert next(advice(found)).startswith("Use even")


def test_the_advice_ranks_all_models_by_one_validation_metric():
    ours, other = scored("ours", 0.5), scored("other", 0.4, seconds=9)
    other.arm.runs[0].settings["valid_metric"] = "recall@10"
    other.arm.runs[0].result["valid"]["recall@10"] = 0.9
    assert next(advice(columns(ours, other))).startswith(
        "Use ours: it is best in validation ndcg@10. Its lead of 25.0%"
    )
    assert next(advice(columns(ours))).startswith("There is no advice")


def test_a_p_value_is_never_shown_as_zero():
    table = Table("t", "", ["p"], [[PValue(p)] for p in (1e-300, 0.00009, 0.0001)])
    assert [shown(p) for [p] in table.rows] == ["<0.0001", "<0.0001", "0.0001"] and "1e-300" in as_text([table], "csv")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_whatever_the_names():
    text = "".join(map(chr, [*range(0x250), *range(0x391, 0x3CA), 0x4E2D, 0x1F600]))
    rows = [[text[start : start + 40], 0.5] for start in range(0, len(text), 40)]
    body = as_text([Table("t", text[:200], ["[a]", "b"], rows, "\n\n%", ["", "$"])], "latex")
    Path("t.tex").write_text(r"\documentclass{article}\begin{document}" + body + r"\end{document}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], capture_output=True, check=False)
    assert done.returncode == 0, done.stdout[-600:]
