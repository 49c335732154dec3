import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from tests.docs.pages import commands
from tests.support import HEADER, cycles, recx, recx_json, refused, write_file

TINY = ["--set", "epochs=1", "--set", "MAX_ITEM_LIST_LENGTH=12", "--set", "tensorboard=false"]


def kill_during(words, line):
    with psutil.Popen([sys.executable, "-m", "recbole_ext", *words], stderr=subprocess.PIPE, text=True) as process:
        assert any(line in said for said in process.stderr)
        family = process.children(recursive=True)
        process.kill()
    psutil.wait_procs(family, 10)


@pytest.mark.slow
@pytest.mark.usefixtures("module")
def test_the_page_leads_from_a_class_to_tables_and_figures_and_survives_a_kill():
    events = (f"u{u}\ti{item}\t{u + 20 * t}" for u, items in enumerate(cycles()) for t, item in enumerate(items))
    write_file("ml-100k", "\n".join([HEADER, *events]))
    (_, *dry_run), (_, *study), *reports = commands("paper.md")
    assert recx(*dry_run, *TINY).stdout.count("Tuning") == 6 and not Path("studies").exists()
    kill_during([*study, *TINY], "Trial 2 of 5")
    first_trials = recx(
        "report",
        "studies/paper/tuning/" + next(Path("studies/paper/tuning").iterdir()).name + "/pctm",
        "--table",
        "trials",
    ).stdout
    summary = recx_json(*study, *TINY)
    assert summary["trained"] == 2 * (1 + 6 * 3) and all(run["finished"] for run in recx_json(*dry_run, *TINY))
    for _, *words in reports:
        recx(*words)

    for dataset in Path("studies/paper/tuning").iterdir():
        best = yaml.safe_load((dataset / "ours" / "best.yaml").read_text())
        for run in Path("studies/paper/runs", dataset.name).glob("[on]*/seed-*"):
            settings = yaml.safe_load((run / "settings.yaml").read_text())
            assert [settings[key] for key in ("decay", "learning_rate")] == [best["decay"], best["learning_rate"]]
            assert settings["use_gate"] == (run.parent.name == "ours")
            assert json.loads((run / "result.json").read_text())["protocol"]["split"].startswith("time") == (
                "time" in dataset.name
            )
    tuning = recx("report", "studies/paper", "--table", "tuning", "--format", "csv").stdout.splitlines()
    assert [line.split(",")[2] for line in tuning[1:]] == ["5"] * 6 and "| 2 | complete |" in first_trials
    main, ablation = Path("main.tex").read_text(), Path("ablation.tex").read_text()
    assert r"\multicolumn{2}{c}{By time}" in main and r"\textbf{" in main and "Gain of Ours" in main
    assert "No gate" in ablation and "No gate" not in main and "Decay" not in main + ablation
    for name in ("by-time-sweep-decay-ndcg-10", "last-item-ours-seed-1-logged-value-item-norm"):
        assert Path(f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Path(f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    assert "has had 5 trials" in refused("bad_setting", "study", changed_budget(4), *TINY, "--output", "studies/paper")
    refused("stale", "study", changed_budget(6), *TINY, "--output", "studies/paper", what="search")
    if shutil.which("pdflatex"):
        Path("p.tex").write_text(r"\documentclass{article}\begin{document}\input{main}\input{ablation}\end{document}")
        subprocess.run(["pdflatex", "-halt-on-error", "p.tex"], check=True, capture_output=True)


def changed_budget(trials):
    Path("other.yaml").write_text(Path("paper.yaml").read_text().replace("tune: 5", f"tune: {trials}"))
    return "other.yaml"
