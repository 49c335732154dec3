import base64
import csv
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
import scipy.stats
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import recbole_ext
from recbole_ext.display import Table
from recbole_ext.studies.report.formats import as_text
from tests.federated.flower.support import CLICKS, write_clicks
from tests.sensing.support import TINY, waves, write_samples
from tests.support import ROOT, SMALL, cycles, recx, recx_json, refused, write_file, write_sequences

HOSTILE = '<script>alert(1)</script> $\\x$ | =A1 & "q" ../\x1b[31m'
STORED = ROOT / "tests" / "stored" / "format-1"


def write_study(**study):
    Path("s.yaml").write_text(yaml.safe_dump({"datasets": ["cycle"], "seeds": [1, 2]} | study, sort_keys=False))
    return "s.yaml"


def pictures(page):
    """The text in each."""
    found = re.findall(r'base64,([^"]+)"', Path(page).read_text())
    return [" ".join(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for svg in found]


def column(run, name):
    return np.array([row[name] for row in csv.DictReader(Path(run, "ranks.csv").read_text().splitlines())], float)


@pytest.mark.slow
def test_a_killed_study_repeats_no_finished_run(cycle):
    write_study(settings=SMALL | {"epochs": 3, "learning_rate": 0.02}, variants=["Pop", "GRU4Rec"])
    command = [sys.executable, "-m", "recbole_ext", "study", "s.yaml"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("Run 3 of 4" in line for line in process.stderr)
        family = process.children(recursive=True)
        process.kill()
    assert not [one for one in psutil.wait_procs(family, 10)[1] if one.status() != psutil.STATUS_ZOMBIE]
    finished = {path: path.stat().st_mtime_ns for path in Path("studies/s").rglob("result.json")}
    again = recx("study", "s.yaml")
    assert f"{len(finished)} of 4 runs are already finished" in again.stderr and 2 <= len(finished) < 4
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    assert "users and seeds" in again.stdout and "seen items kept" in again.stdout and "report.html" in again.stdout

    assert recx_json("study", "s.yaml")["trained"] == 0
    assert len(recx_json("study", "s.yaml", "--variant", "GRU4Rec", "--seed", 2)["variants"][0]["seeds"]) == 2
    assert "every variant" in refused("bad_argument", "study", "s.yaml", "--set", "model=Pop")
    refused("stale", "study", "s.yaml", "--set", "learning_rate=0.5", what="learning_rate")
    longer = recx_json("study", "s.yaml", "--set", "epochs=4", "--shard", "2/4")
    assert longer["trained"] == 1 and longer["comparisons"][0]["difference"] > 0


@pytest.mark.slow
def test_a_cross_domain_study_in_shards_survives_a_failure_and_keeps_text_as_text(cycle):
    write_file(cycle, "item_id:token\tdomain:token\n" + "".join(f"i{i}\t<b>{i % 2}\n" for i in range(1, 21)), "item")
    variants = {
        "SASRec": None,
        HOSTILE: {"model": "AutoCDSR"},
        "broken": {"model": "SASRec", "single_domain": "none"},
        "alone": {"model": "SASRec", "single_domain": "<b>0"},
    }
    write_study(title=HOSTILE, settings=SMALL | {"epochs": 2}, variants=variants, seeds=[1])
    assert recx_json("study", "s.yaml", "--shard", "2/2")["unfinished"] == 2
    done = recx("study", "s.yaml", "--shard", "1/2", "--jobs", 2, status=1)
    assert "broken on cycle, seed 1: " in done.stderr and "\x1b" not in done.output
    found = recx_json("compare", "studies/s")
    assert [row["group"] for row in found["by_domain"]] == ["<b>0", "<b>1", "<b>0"] and found["by_history_length"]
    assert not found["not_compared"] and found["transfer"][0]["baseline"] == "alone"

    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(page := Path("studies/s/report.html").read_text())
    assert (
        not tags & {"script", "b", "link"}
        and HOSTILE.replace("\x1b", "\\x1b") in texts
        and "http" not in page.replace("http-equiv", "")
    )
    assert any("penalty weight" in text for text in pictures("studies/s/report.html"))
    rows = list(csv.reader(recx("report", "studies/s", "--format", "csv", "--table", "scores").stdout.splitlines()))
    assert [float(row[3]) for row in rows[1:]] == [row["mean"] for row in found["variants"]]


@pytest.mark.slow
def test_federated_studies_go_through_the_same_commands():
    write_clicks(), write_samples(waves())
    write_study(datasets=["clicks"], settings=CLICKS, variants=["FedSASRec", "MRFF"], seeds=[1])
    row, _ = recx_json("study", "s.yaml", "--output", "clicks")["comparisons"]
    assert (row["metric"], row["units"]) == ("auc", 12) and any(
        "group 4" in text for text in pictures("clicks/report.html")
    )
    write_study(datasets=["waves"], settings=TINY, variants=["FedAvg", "FedAli"], seeds=[1])
    [row] = recx_json("study", "s.yaml", "--output", "waves")["comparisons"]
    assert (row["metric"], row["covers"]) == ("generalization", "clients")
    assert any("3/leg" in text for text in pictures("waves/report.html"))
    for folder, metrics in {"clicks": ("auc", "logloss"), "waves": ("personalization", "global")}.items():
        result = json.loads(next(Path(folder).rglob("fed[as][va]*/*/result.json")).read_text())
        for metric in metrics:
            mean = recx_json("compare", folder, "--metric", metric)["variants"][0]["mean"]
            assert mean == pytest.approx(result["test"][metric], abs=0.006 if folder == "waves" else 1e-6)


def test_runs_named_one_by_one_are_paired_as_scipy_pairs_them(cycle):
    options = SMALL | {"epochs": 1, "metrics": ["NDCG", "MRR", "Recall", "Precision", "MAP"], "topk": [5, 10]}
    results = [recbole_ext.train("SASRec", cycle, f"r{seed}", options | {"seed": seed}) for seed in (1, 2)]
    found = recx_json("compare", "r1", "r2", "r1", "--metric", "MRR@5", "--protocol", "full_masked")
    first, second = (
        np.where(column(run, "full_masked") <= 5, 1 / column(run, "full_masked"), 0) for run in ("r1", "r2")
    )
    expected, (row, same) = scipy.stats.ttest_rel(second, first), found["comparisons"]
    assert (row["p_value"], *row["interval"]) == pytest.approx(
        (min(1, 2 * expected.pvalue), *expected.confidence_interval())
    )
    assert (same["difference"], same["p_value"], row["covers"]) == (0, 1, "users")
    for metric, value in results[1]["test"].items():
        assert recbole_ext.compare(["r1", "r2"], metric)["variants"][1]["mean"] == pytest.approx(value, abs=1e-6)

    board = EventAccumulator("r2/log_tensorboard").Reload()
    assert board.Scalars("Loss/Train")[0].value == pytest.approx(results[1]["history"][0]["loss"])
    assert board.Scalars("Vaild_score")[0].value == pytest.approx(results[1]["valid"]["ndcg@10"])


def test_runs_whose_data_split_or_candidates_differ_are_refused(cycle):
    write_sequences("other", cycles(seed=1))
    changes = {
        "data or split": {"eval_args": {"split": {"RS": [6, 2, 2]}}},
        "candidates (mask_seen)": {"mask_seen": True},
        "candidates (mode)": {"eval_args": {"mode": "uni5"}},
    }
    recbole_ext.train("Pop", cycle, "base", {"epochs": 1}), recbole_ext.train("Pop", "other", "other", {"epochs": 1})
    assert "data or split" in refused("mismatch", "compare", "base", "other")
    for reason, change in changes.items():
        shutil.rmtree("other")
        recbole_ext.train("Pop", cycle, "other", change | {"epochs": 1, "eval_seed": 5})
        assert reason in refused("mismatch", "compare", "base", "other")
    assert recx_json("compare", "base", "other", "--protocol", "full")["comparisons"][0]["p_value"] == 1
    assert "eval_seed" in refused("mismatch", "compare", "base", "other", "--protocol", "pop100")
    assert "two or more" in refused("bad_argument", "compare", "base")


@pytest.mark.parametrize(
    ("run", "words"),
    [("STARRec", "expert 1"), ("M2Rec", "10% to 90%"), ("AutoCDSRPlus", "cross domain attention"), ("MRFF", "group 1")],
)
def test_a_stored_run_gets_its_methods_picture(run, words):
    recx("report", STORED / run, "--output", "page.html")
    assert any(words in text for text in pictures("page.html"))


def test_tables_keep_text_as_text():
    table = Table("t", "a_b", ["name", "n"], [["=1+1 | <i>50% \\input{x}", 0.5]])
    assert as_text([table], "csv").splitlines()[1].startswith("'=1+1")
    assert r"| =1+1 \| \<i\>50% \\input{x} | 0.5000 |" in as_text([table], "markdown")
    assert r"50\% \textbackslash{}input\{x\} & 0.5000" in as_text([table], "latex")


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"variants": ["SASRec"], "epochs": 1}, "Settings go under"),
        ({"variants": ["SASRec", "sasrec"]}, "twice"),
        ({"variants": {"mine": {"n_layers": 1}}}, "no model 'mine'"),
        ({"variants": {"SASRec": {"n_layer": 1}}}, "Did you mean n_layers"),
        ({"variants": {"SASRec": 3}}, "should be a name"),
        ({"variants": ["Pop"], "seeds": [1, 1]}, "different whole numbers"),
        ({"variants": ["Pop"], "seeds": [-1, 1]}, "seed is -1"),
        ({"variants": ["Pop"], "seeds": list(range(10_001))}, "limit of 10,000"),
        ({"variants": ["Pop"], "metric": "auc"}, "Cannot compare 'auc'"),
        ({"variants": ["Pop"], "protocol": "full_mask"}, "no protocol 'full_mask'"),
        ({"variants": ["FedPer"], "metric": "global"}, "no metric 'global'"),
        ({}, "names no variants"),
    ],
)
def test_a_bad_study_is_refused_before_it_starts(study, message):
    assert message in recx("study", write_study(**study), status=2).stderr and not Path("studies").exists()
