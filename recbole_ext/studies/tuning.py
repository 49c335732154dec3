"""A search for settings with Optuna. A trial ends at its last validation, so no test case is ever scored."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from recbole_ext.config import kinds, yaml_io
from recbole_ext.config.kinds import Mark
from recbole_ext.config.schema import schema_of
from recbole_ext.config.settings import Layer, Settings, resolve
from recbole_ext.errors import InputError, RecxError, some
from recbole_ext.files import write_atomically, write_json
from recbole_ext.progress import Progress
from recbole_ext.runs.api import create_run, train_new_run
from recbole_ext.runs.checkpoint import State
from recbole_ext.runs.folder import locked, read_record, reading
from recbole_ext.runs.memory import TooLarge
from recbole_ext.runs.provenance import Provenance, data_digests, input_digests
from recbole_ext.runs.schedule import Schedule
from recbole_ext.runs.source import source_digests
from recbole_ext.studies.journal import open_journal
from recbole_ext.studies.spaces import Space, as_given, search_space, starting_point, untried_point
from recbole_ext.tasks import task_of

FORMAT = 1
_RECORD, _BEST, _JOURNAL, _LOCK = "tuning.json", "best.yaml", "trials.log", ".lock"
_UNPRUNED_TRIALS, _UNPRUNED_VALIDATIONS = 3, 3


class _Trained(Exception):
    """Ends a trial after its last validation, before any test case is scored."""


class _Watcher(Progress):
    """Follows a trial's history, and ends the trial when it is trained or pruned."""

    def __init__(self, trial: optuna.Trial, settings: Settings, progress: Progress) -> None:
        self._trial, self.task = trial, progress.task  # type: ignore[method-assign]
        self._state, self._schedule = State(), Schedule(settings)

    @property
    def best(self) -> float:
        if not (self._state.best_epoch and self._schedule.validates):
            raise InputError("Tuning needs validation cases, and an eval_step above 0.")
        return self._state.history[self._state.best_epoch - 1]["valid"][self._schedule.metric]

    def step(self, entry: dict[str, Any]) -> None:
        self._schedule.record(self._state, entry)
        self._schedule.conclude(self._state, dict)
        if entry["valid"]:
            self._trial.report(self.best, sum(bool(past["valid"]) for past in self._state.history))
        if self._schedule.is_done(self._state):
            raise _Trained
        if entry["valid"] and self._trial.should_prune():
            raise optuna.TrialPruned


def _try(study: optuna.Study, trial: optuna.Trial, layers: Sequence[Layer], scratch: Path, progress: Progress) -> str:
    """Tells the study how the trial went, and returns that in words."""
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        settings = resolve([*layers, as_given(trial), {"tensorboard": False}])
    except InputError as error:  # Each value is valid, so these do not go together.
        study.tell(trial, state=TrialState.FAIL)
        return f"refused. {error}"
    watcher = _Watcher(trial, settings, progress)
    try:
        with suppress(_Trained):
            train_new_run(create_run(settings, scratch), watcher)
        study.tell(trial, watcher.best)
        return f"valid {settings['valid_metric'].lower()} {watcher.best:.4f}"
    except optuna.TrialPruned:
        study.tell(trial, state=TrialState.PRUNED)
        return f"pruned at {watcher.best:.4f}"
    except RecxError as error:
        if isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError):
            raise  # A full disk says nothing about these settings, so the next command tries them again.
        if isinstance(error, InputError) and not isinstance(error, TooLarge) and not _completed(study):
            raise  # Most likely every trial would fail in the same way.
        study.tell(trial, state=TrialState.FAIL)
        return f"failed. {error}"
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _completed(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    return study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])


def _check_record(folder: Path, settings: Settings, space: Space, fingerprint: str, made: Provenance) -> None:
    """Writes the record of a new search. An earlier search must have the same settings, space, data and source."""
    machine = schema_of(settings["model"]).marked(Mark.MACHINE)
    kept = {key: value for key, value in settings.items() if key not in machine}
    kept["version of the data"] = fingerprint
    ranges = {key: optuna.distributions.distribution_to_json(kind) for key, kind in space.items()}
    record = json.loads(json.dumps({"format": FORMAT, "settings": kept, "space": ranges}))
    if not (folder / _RECORD).exists():
        write_json(folder / _RECORD, record | {"settings_version": kinds.SETTINGS_VERSION, "provenance": asdict(made)})
    with reading(folder / _RECORD):
        stored = read_record(folder / _RECORD, FORMAT)
        before, now = stored["settings"], record["settings"]
        changed = [key for key, value in before.items() if key not in machine and now.get(key) != value]
        if parts := (then := Provenance.of(stored)).data_difference(made):
            changed.append(f"version of the data ({some(parts)})")
        if edited := then.source_change(settings["model"]):
            raise InputError(f"{edited} since the search in {folder} began. Undo the change, or use another --output.")
        if changed or stored["space"] != ranges:
            raise InputError(f"{folder} holds a search with another {(changed or ['space'])[0]}. Use another --output.")


def _open(folder: Path, settings: Settings, space: Space, progress: Progress) -> optuna.Study:
    if (folder / _BEST).exists() and not (folder / _JOURNAL).exists():
        advice = f"Restore it, use another --output, or delete {_BEST} to search again from the start."
        raise InputError(f"{folder / _JOURNAL} is missing. {advice}")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        study_name="recx",
        storage=open_journal(folder / _JOURNAL, progress),
        direction="minimize" if Schedule(settings).smaller_is_better else "maximize",
        pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIALS, _UNPRUNED_VALIDATIONS),
        load_if_exists=True,
    )
    if not study.trials:  # The first trial has the current settings.
        study.enqueue_trial(starting_point(space, settings))
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.enqueue_trial(trial.system_attrs.get("fixed_params", {}) | trial.params)
        _withdraw(study, trial.number, "interrupted")
    return study


def _withdraw(study: optuna.Study, number: int, reason: str) -> None:
    study.set_user_attr(f"{reason} {number}", True)
    study.tell(number, state=TrialState.FAIL)


def _counted(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    """An interrupted or repeated trial does not count. The first release marked the trial itself."""
    marks = study.user_attrs
    finished = (trial for trial in study.trials if trial.state.is_finished() and "interrupted" not in trial.user_attrs)
    return [t for t in finished if f"interrupted {t.number}" not in marks and f"repeated {t.number}" not in marks]


def _ask(study: optuna.Study, space: Space, seed: int) -> optuna.Trial | None:
    """A trial with settings that no other has had, or None if there are none left."""
    tried = [as_given(trial) for trial in _counted(study)]
    if (spare := untried_point(space, tried, seed)) is None:
        return None
    study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5)
    while as_given(trial := study.ask(space)) in tried:
        _withdraw(study, trial.number, "repeated")
        if not study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            study.enqueue_trial(spare)
    return trial


def _write_best(study: optuna.Study, layers: Sequence[Layer], path: Path) -> None:
    """Write the best trial's settings: those that were searched, and those that differ from the defaults."""
    best, named = resolve([*layers, as_given(study.best_trial)]), ("model", "dataset")
    plain, always = resolve([{key: best[key] for key in named}]), {*named, *study.best_params}
    machine = schema_of(best["model"]).marked(Mark.MACHINE)
    differing = [key for key in best if key in always or best[key] != plain.get(key) or best.get("preset")]
    own = {key: best[key] for key in differing if key not in machine}
    write_atomically(path, f"# Validation {best['valid_metric']}: {study.best_value}\n{yaml_io.dump(own)}")


def tune(
    layers: Sequence[Layer], output: Path | None, trials: int, space_file: Path | None, progress: Progress
) -> dict[str, Any]:
    """Goes on until the folder has `trials` trials. Returns what `--json` prints."""
    settings = resolve(layers, progress)
    task = task_of(settings["model"])
    if task.federated and settings["engine"] == "flower":
        raise InputError("Tuning runs on the local engine. Tune there, and train the best settings with Flower.")
    folder = output or Path("tuning", f"{settings['model'].rpartition(':')[2]}-{settings['dataset']}")
    if not (folder / _RECORD).exists() and any(not p.name.startswith((_LOCK, f".{_RECORD}")) for p in folder.glob("*")):
        raise InputError(f"{folder} is not empty, and holds no search. Give --output a new folder.")
    if (folder / _RECORD).exists():
        version = read_record(folder / _RECORD, FORMAT).get("settings_version", 1)
        settings = resolve(layers := [schema_of(settings["model"]).old_behaviour(version), *layers])
    space = search_space(settings, layers, space_file)
    inputs, data = input_digests(settings), task.load_data(settings, progress)
    made = Provenance(inputs or input_digests(settings), data_digests(data), source_digests(settings["model"]))
    fingerprint, is_new = data.fingerprint(), not folder.exists()
    del data  # Each trial loads its own.
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        _check_record(folder, settings, space, fingerprint, made)
        study = _open(folder, settings, space, progress)
        while (done := len(_counted(study))) < trials:
            if input_digests(settings) != made.inputs:
                raise RecxError(f"The files of {settings['dataset']} changed during the search. Run the command again.")
            if not (trial := _ask(study, space, (settings["seed"] + done) % 2**32)):
                progress.note(f"Every setting in the space has been tried, so the search ends after {done} trials.")
                break
            try:
                outcome = _try(study, trial, layers, folder / "trial", progress)
            except InputError:
                if not done:  # Leave nothing that would refuse the corrected command.
                    (folder / _JOURNAL).unlink()
                    (folder / _RECORD).unlink()
                    if is_new:
                        shutil.rmtree(folder, ignore_errors=True)
                raise
            chosen = ", ".join(f"{key} {value}" for key, value in as_given(trial).items())
            progress.note(f"Trial {done + 1} of {trials} ({chosen}): {outcome}")
            if _completed(study):
                _write_best(study, layers, folder / _BEST)
        if not _completed(study):
            raise RecxError("No trial finished. Try another search space.")
        _write_best(study, layers, folder / _BEST)
    rows = [{"settings": as_given(t), "state": t.state.name.lower(), "valid": t.value} for t in _counted(study)]
    best = {"settings": as_given(study.best_trial), "valid": study.best_value}
    return {"metric": settings["valid_metric"].lower(), "best": best, "file": str(folder / _BEST), "trials": rows}
