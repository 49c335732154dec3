import json
import re
from pathlib import Path

import pytest

from recbole_ext import registry
from recbole_ext.studies.report.reports import RunsReport
from recbole_ext.studies.tuning.spaces import search_space
from tests.federated.flower.support import CLICKS, write_clicks
from tests.sensing.support import TINY, waves, write_samples
from tests.support import assignments, recx, recx_json, refused, settings_for

SENSING = TINY | {"valid_share": 0.3}


@pytest.fixture(autouse=True)
def data_sets():
    write_clicks(), write_samples(waves())


def test_every_sensing_network_is_tuned_for_the_same_score_with_the_same_local_work():
    found = set()
    for entry in (entry for entry in registry.SENSING_MODELS if entry.learns):
        settings = settings_for("waves", entry.name)
        assert (
            not {"local_epochs", "rounds", "train_batch_size"}
            & search_space(settings, [{"model": entry.name, "dataset": "waves"}], None).keys()
        )
        found.add((settings["valid_metric"], *settings["mean_of"], settings["local_epochs"], settings["rounds"]))
    assert found == {("mean", "personalization", "generalization", 1, 120)}


@pytest.mark.slow
def test_a_report_has_contents_all_scores_and_ablations_against_their_own_model():
    variants = {
        "FedAvg": None,
        "FedPer": {"local_epochs": 2},
        "FedAli": None,
        "no mix": {"model": "FedAli", "alp_beta": 0},
    }
    settings = SENSING | {"holdout_subjects": 3, "learning_rate": 0.001}
    Path("s.yaml").write_text(json.dumps({"datasets": ["waves"], "variants": variants, "settings": settings}))
    found, report = recx_json("study", "s.yaml"), RunsReport(Path("studies/s"))
    against = {row["name"]: row["baseline"] for row in found["comparisons"]}
    assert against == {"FedPer": "FedAvg", "FedAli": "FedAvg", "no mix": "FedAli"}
    assert {row["baseline"] for row in recx_json("compare", "studies/s", "--baseline", "FedAvg")["comparisons"]} == {
        "FedAvg"
    }
    assert found["warnings"] == ["FedPer and FedAvg differ in local_epochs, and not only in their methods."]
    [table], result = (
        report.tables("overview"),
        json.loads(next(Path("studies/s").glob("runs/*/fedper/*/result.json")).read_text()),
    )
    own = [result[key]["personalization"] for key in ("test_accuracy", "test_worst_tenth")]
    sent = sum(entry["bytes_up"] for entry in result["history"]) / 1e6
    expected = [result["test"]["personalization"], result["test"]["generalization"], None, *own, sent]
    assert table.rows[1][2:] == pytest.approx(expected, abs=0.006)
    page = Path(found["report"]).read_text()
    links = re.findall(r'href="#(.*?)"', page)
    assert len(links) > 8 and all(f'id="{name}"' in page for name in links) and "Paired differences from FedAli" in page
    captions = page.partition('id="settings"')[0]
    assert "the last 30% are for the test" in captions and "held out are 3" in captions and "test_share" not in captions


@pytest.mark.slow
def test_the_shortlist_of_a_click_log_has_the_click_rate_baseline():
    command = "study", "shortlist", "--dataset", "clicks", "--seed", 1, "--variant", "FedNCF", "--variant", "MRFF"
    found = recx_json(*command, *assignments(**CLICKS))
    stored = json.loads(next(Path("studies/shortlist").glob("runs/*/mrff/*/result.json")).read_text())[
        "test_click_rate"
    ]
    assert {row["metric"]: row["mean"] for row in found["variants"] if row["name"] == "Click rate"} == pytest.approx(
        stored, abs=1e-4
    )
    assert found["advice"][0].startswith("Use ") and not found["warnings"]
    printed = recx(*command, *assignments(**CLICKS)).stdout
    assert "Click rate" in printed and "Gain of MRFF" in printed and "Sent, MB" in printed


@pytest.mark.slow
def test_the_shortlist_of_sensor_data_has_fedridge_with_every_seed():
    command = "study", "shortlist", "--dataset", "waves", "--seed", 1, "--seed", 2, *assignments(**SENSING)
    found = recx_json(*command, "--variant", "FedRidge", "--variant", "FedAvg")
    assert [(row["name"], row["seeds"]) for row in found["variants"][::2]] == [("FedRidge", [1, 2]), ("FedAvg", [1, 2])]
    assert found["advice"][0].startswith("Use ")
    assert "different tasks" in refused("bad_argument", *command, "--dataset", "clicks", "--output", "other")
