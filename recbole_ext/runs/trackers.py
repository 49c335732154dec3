"""A run's history and scores in TensorBoard, MLflow and Weights & Biases."""

import json
import os
import re
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from recbole_ext import distributed
from recbole_ext.config.settings import Settings
from recbole_ext.errors import ProcessFailed, Unsupported
from recbole_ext.files import write_json, writing
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run

UNTRACKED = {"tensorboard": False, "tracker": "tensorboard", "log_wandb": False}
_IDS = "trackers.json"  # In a run's folder: its id in each tracker, so that a resumed run goes on there.


def _numbers(values: dict[str, Any], prefix: str) -> dict[str, float]:
    return {prefix + name: value for name, value in values.items() if isinstance(value, int | float)}


def _step_scalars(entry: dict[str, Any]) -> dict[str, float]:
    return _numbers({name: x for name, x in entry.items() if name != "step"}, "train/") | _numbers(
        entry["valid"], "valid/"
    )


def _final_scalars(result: dict[str, Any]) -> dict[str, float]:
    return (
        _numbers(result["valid"], "best_valid/")
        | _numbers(result["test"], "test/")
        | {"best_step": result["best_step"]}
    )


class _TensorBoard:
    """Under RecBole's own tags, and some more."""

    def __init__(self, run: Run, settings: Settings) -> None:
        self._folder, self._settings, self._metric = (
            run.folder / "log_tensorboard",
            settings,
            settings["valid_metric"].lower(),
        )
        self._writer: Any = None

    def step(self, entry: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        scalars = _numbers({name: value for name, value in entry.items() if name not in ("step", "loss")}, "Train/")
        scalars |= _numbers(entry["valid"], "Valid/")
        scalars |= _numbers(
            {"Loss/Train": entry["loss"], "Vaild_score": entry["valid"].get(self._metric)}, ""
        )  # RecBole's.
        with writing(self._folder):
            self._writer = self._writer or SummaryWriter(self._folder)
            for tag, value in scalars.items():
                self._writer.add_scalar(tag, value, entry["step"] - 1)  # RecBole counts from 0.
            self._writer.flush()

    def close(self, result: dict[str, Any] | None) -> None:
        if not self._writer:
            return
        with writing(self._folder), self._writer:
            if result and (score := result["valid"].get(self._metric)):
                plain = {key: x for key, x in self._settings.items() if isinstance(x, bool | int | float | str)}
                self._writer.add_hparams(plain, {"hparam/best_valid_result": score}, run_name=".")


class _MLflow:
    """MLflow's own variables choose the store and the experiment. Its names of metrics cannot have an @."""

    def __init__(self, run: Run, settings: Settings, known: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # Else it refuses a folder that the user has named.
        import mlflow

        self._client = client = mlflow.MlflowClient()
        if not known:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "recx"
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
            known = client.create_run(experiment, run_name=str(run.folder)).info.run_id
            params = [mlflow.entities.Param(key, str(value)) for key, value in settings.items()]
            client.log_batch(known, params=params)
        self.id = known
        client.update_run(known, "RUNNING")

    def _log(self, scalars: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        self._client.log_batch(
            self.id,
            [Metric(re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")), x, now, step) for name, x in scalars.items()],
        )

    def step(self, entry: dict[str, Any]) -> None:
        self._log(_step_scalars(entry), entry["step"])

    def close(self, result: dict[str, Any] | None) -> None:
        if result:
            self._log(_final_scalars(result), len(result["history"]))
        self._client.set_terminated(self.id, "FINISHED" if result else "KILLED")


class _WeightsAndBiases:
    """Its own variables choose the account and the mode. An offline recx makes it offline too."""

    def __init__(self, run: Run, settings: Settings, known: str | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        offline = (settings["offline"] or os.environ.get("RECX_OFFLINE") == "1") and "WANDB_MODE" not in os.environ
        self._run = wandb.init(
            project=settings["wandb_project"],
            name=str(run.folder),
            id=known,
            resume="allow" if known else None,
            config=json.loads(json.dumps(settings, default=str)),
            dir=os.environ.get("WANDB_DIR") or run.folder,
            mode="offline" if offline else None,
            settings=wandb.Settings(console="off", quiet=True),
        )
        self.id = self._run.id

    def step(self, entry: dict[str, Any]) -> None:
        self._run.log(_step_scalars(entry), entry["step"], commit=True)

    def close(self, result: dict[str, Any] | None) -> None:
        self._run.summary.update(_final_scalars(result) if result else {})
        self._run.finish(0 if result else 1)


_SERVICES: dict[str, Callable[[Run, Settings, str | None], Any]] = {"mlflow": _MLflow, "wandb": _WeightsAndBiases}


class Trackers(Progress):
    """Passes every report on, and writes the steps where the settings say."""

    def __init__(self, progress: Progress, run: Run, settings: Settings) -> None:
        self.note, self.warn, self.task = progress.note, progress.warn, progress.task  # type: ignore[method-assign]
        self.unused = progress.unused  # type: ignore[method-assign]
        self._progress, self._run, self._settings = progress, run, settings
        self._board = _TensorBoard(run, settings) if settings["tensorboard"] and not distributed.rank() else None
        self._services: dict[str, Any] = {}
        self._wanted = [name for name in _SERVICES if settings["tracker"] == name or settings.get(f"log_{name}")]
        for name in (name for name in self._wanted if not find_spec(name)):
            raise Unsupported(f"The tracker {name} is not installed. Add it with: pip install 'recbole-ext[{name}]'")

    def start(self, settings: Settings) -> None:
        """Once nothing else can refuse the run. `settings` are its own, in which nothing is left to choose."""
        path = self._run.folder / _IDS
        ids = json.loads(path.read_bytes()) if path.exists() else {}
        for name in self._wanted:
            try:
                self._services[name] = _SERVICES[name](self._run, settings, ids.get(name))
            except Exception as error:  # Each library has errors of its own.
                text = f"The tracker {name} did not start: {' '.join(str(error).split())[:400]}"
                raise ProcessFailed(
                    text, "Set it up, or go on with `recx train --resume` and another tracker."
                ) from error
            write_json(path, ids := ids | {name: self._services[name].id})

    def _tell(self, what: str, content: Any) -> None:
        """A tracker that fails later must not cost the training."""
        for name, service in list(self._services.items()):
            try:
                getattr(service, what)(content)
            except Exception as error:
                del self._services[name]
                self.warn(
                    f"The tracker {name} failed, and gets no more of this run: {' '.join(str(error).split())[:400]}"
                )

    def step(self, entry: dict[str, Any]) -> None:
        if self._board:
            self._board.step(entry)
        self._tell("step", entry)
        self._progress.step(entry)

    def close(self) -> None:
        finished = (self._board or self._services) and self._run.result_file.exists()
        self._tell("close", result := self._run.result() if finished else None)
        if self._board:
            self._board.close(result)
