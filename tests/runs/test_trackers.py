"""Against a local MLflow store and W&B's offline mode."""

import json
from pathlib import Path

import pytest

import recbole_ext
from recbole_ext.runs import trackers
from tests.federated.flower.support import CLICKS, write_clicks
from tests.sensing.support import TINY, waves, write_samples
from tests.support import SMALL, Recorder, assignments, cycles, recx, write_sequences

RUNS = {"SASRec": ("cycle", SMALL | {"epochs": 2}), "MRFF": ("clicks", CLICKS | {"rounds": 2})}
RUNS["FedAvg"] = "waves", TINY | {"valid_share": 0.3}
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def local_services(monkeypatch, tmp_path):
    write_sequences("cycle", cycles()), write_clicks(), write_samples(waves())
    monkeypatch.setattr("recbole_ext.ctr.scores._RESAMPLES", 3)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


def test_mlflow_gets_the_settings_steps_and_scores_of_every_task_and_a_resumed_run_goes_on():
    import mlflow

    for model, (dataset, options) in RUNS.items():
        recbole_ext.train(model, dataset, model, options | {"tracker": "mlflow"})
        result, client = (
            recbole_ext.resume(model, {"epochs" if model == "SASRec" else "rounds": 3}),
            mlflow.MlflowClient(),
        )
        run = client.get_run(json.loads(Path(model, "trackers.json").read_text())["mlflow"])
        losses = [(one.step, one.value) for one in client.get_metric_history(run.info.run_id, "train/loss")]
        assert sorted(losses) == [(entry["step"], pytest.approx(entry["loss"])) for entry in result["history"]]
        assert run.info.status == "FINISHED" and run.data.params["model"] == model
        for name, score in result["test"].items():
            assert run.data.metrics[f"test/{name.replace('@', '_at_')}"] == pytest.approx(score)


@pytest.mark.parametrize(
    ("model", "how"), [("SASRec", {"log_wandb": True, "wandb_project": "shop"}), ("FedAvg", {"tracker": "wandb"})]
)
def test_wandb_gets_them_offline_also_by_recboles_setting(model, how):
    import wandb

    result = recbole_ext.train(model, RUNS[model][0], "run", RUNS[model][1] | how)
    wandb.teardown()
    [log] = Path("run/wandb").glob("offline-run-*/*.wandb")
    logged = ["train/loss", f"test/{next(iter(result['test']))}", model, how.get("wandb_project", "recbole")]
    assert all(text.encode() in log.read_bytes() for text in logged)


def test_a_tracker_that_cannot_start_stops_the_run_and_one_that_fails_later_does_not(monkeypatch):
    command = (
        "train",
        "--model",
        "FedAvg",
        "--dataset",
        "waves",
        "--output",
        "run",
        *assignments(**TINY, tracker="mlflow"),
    )
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://here")
    assert "The tracker mlflow did not start" in recx(*command, status=1).stderr

    class Failing:
        def __init__(self, *arguments):
            self.id = "1"

        def step(self, entry):
            raise ConnectionError("gone")

    monkeypatch.setitem(trackers._SERVICES, "mlflow", Failing)
    assert recbole_ext.resume("run", progress=(progress := Recorder()))["test"]
    assert sum("mlflow failed" in warning for warning in progress.warnings) == 1
