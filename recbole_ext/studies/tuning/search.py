"""A search for settings with Optuna. A trial ends with its validation score, so no test case is ever scored."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from recbole_ext.config import yaml_io
from recbole_ext.config.kinds import Mark
from recbole_ext.config.settings import Layer, Pinned, Settings
from recbole_ext.errors import (
    BadOutput,
    BadSetting,
    Damaged,
    InputError,
    OutOfMemory,
    ProcessFailed,
    RecxError,
    WriteFailed,
)
from recbole_ext.files import is_writable, make_folder, write_atomically
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import State
from recbole_ext.runs.folder import is_empty, locked
from recbole_ext.runs.lifecycle import create_run, train_new_run
from recbole_ext.runs.provenance import input_digests
from recbole_ext.runs.schedule import Schedule
from recbole_ext.runs.trackers import UNTRACKED
from recbole_ext.studies.tuning import search_folder
from recbole_ext.studies.tuning.search_folder import BEST, JOURNAL, RECORD, STUDY_NAME, counted, open_journal
from recbole_ext.studies.tuning.spaces import Space, as_given, starting_point, untried_point
from recbole_ext.tasks import resolve, schema_of

_UNPRUNED_TRIALS, _UNPRUNED_VALIDATIONS = 3, 3


class _Watcher(Progress):
    """Follows a trial's history, and ends the trial if it is pruned."""

    def __init__(self, trial: optuna.Trial, settings: Settings, progress: Progress) -> None:
        self._trial, self.task = trial, progress.task  # type: ignore[method-assign]
        self._state, self._schedule = State(), Schedule(settings)

    @property
    def best(self) -> float:
        if not (self._state.best_epoch and self._schedule.validates):
            raise BadSetting("Tuning needs validation cases, and an eval_step above 0.")
        return self._state.history[self._state.best_epoch - 1]["valid"][self._schedule.metric]

    def step(self, entry: dict[str, Any]) -> None:
        self._schedule.record(self._state, entry)
        if entry["valid"]:
            self._schedule.conclude(self._state, dict)
            self._trial.report(self.best, sum(bool(past["valid"]) for past in self._state.history))
        if entry["valid"] and not self._schedule.is_done(self._state) and self._trial.should_prune():
            raise optuna.TrialPruned


def _try(study: optuna.Study, trial: optuna.Trial, layers: Sequence[Layer], scratch: Path, progress: Progress) -> str:
    """Tells the study how the trial went, and returns that in words."""
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        settings = resolve([*layers, as_given(trial), UNTRACKED])
    except InputError as error:  # Each value is valid, so these do not go together.
        study.tell(trial, state=TrialState.FAIL)
        return f"refused. {error}"
    watcher = _Watcher(trial, settings, progress)
    try:
        valid, score = train_new_run(create_run(settings, scratch), watcher, score=False)["valid"], watcher.best
        if search_folder.record(scratch.parent)["scores_blends"]:
            score = valid[settings["valid_metric"].lower()]
        study.tell(trial, score)
        return f"valid {settings['valid_metric'].lower()} {score:.4f}"
    except optuna.TrialPruned:
        study.tell(trial, state=TrialState.PRUNED)
        return f"pruned at {watcher.best:.4f}"
    except RecxError as error:
        if isinstance(error, WriteFailed | BadOutput):
            raise  # A full disk says nothing about these settings, so the next command tries them again.
        if isinstance(error, InputError) and not isinstance(error, OutOfMemory) and not _completed(study):
            raise  # Most likely every trial would fail in the same way.
        study.tell(trial, state=TrialState.FAIL)
        return f"failed. {error}"
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _completed(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    return study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])


def _open(folder: Path, settings: Settings, space: Space, progress: Progress) -> optuna.Study:
    if (folder / BEST).exists() and not (folder / JOURNAL).exists():
        advice = f"Restore it, use another --output, or delete {BEST} to search again from the start."
        raise Damaged(f"{folder / JOURNAL} is missing. {advice}")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        study_name=STUDY_NAME,
        storage=open_journal(folder / JOURNAL, progress),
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


def _ask(study: optuna.Study, space: Space, tried: list[dict[str, Any]], seed: int) -> optuna.Trial | None:
    """A trial with settings that no other has had, or None if there are none left."""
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
    layers: Sequence[Layer], output: Path | None, trials: int, own_space: Layer | None, progress: Progress
) -> dict[str, Any]:
    """Goes on until the folder has `trials` trials. Returns what `--json` prints."""
    settings = resolve(layers, progress)
    search_folder.check_tunable(settings)
    folder = output or Path("tuning", f"{settings['model'].rpartition(':')[2]}-{settings['dataset']}")
    if not (folder / RECORD).exists() and not is_empty(folder):
        raise BadOutput(f"{folder} is not empty, and holds no search. Give --output a new folder.", path=folder)
    if (folder / RECORD).exists():
        settings = resolve(
            layers := [*(Pinned(**layer) for layer in search_folder.record(folder)["defaults"]), *layers]
        )
    space = search_folder.space_of(folder, settings, layers, own_space)
    data, is_new = search_folder.data_now(settings, progress), not folder.exists()
    if search_folder.is_one(folder) and (folder / BEST).exists() and not is_writable(folder):
        search_folder.check(folder, settings, space, data)
        if len((found := search_folder.summary(folder))["trials"]) >= trials:
            return found
    make_folder(folder)
    with locked(folder):
        if not search_folder.is_one(folder):
            search_folder.create(folder, settings, space, data)
        search_folder.check(folder, settings, space, data)
        study = _open(folder, settings, space, progress)
        while (done := len(tried := list(map(as_given, counted(study, folder))))) < trials:
            if input_digests(settings) != data[1].inputs:
                raise ProcessFailed(
                    f"The files of {settings['dataset']} changed during the search. Run the command again."
                )
            if not (trial := _ask(study, space, tried, (settings["seed"] + done) % 2**32)):
                progress.note(f"Every setting in the space has been tried, so the search ends after {done} trials.")
                break
            try:
                outcome = _try(study, trial, layers, folder / "trial", progress)
            except InputError:
                if not done:  # Leave nothing that would refuse the corrected command.
                    (folder / JOURNAL).unlink()
                    (folder / RECORD).unlink()
                    if is_new:
                        shutil.rmtree(folder, ignore_errors=True)
                raise
            chosen = ", ".join(f"{key} {value}" for key, value in as_given(trial).items())
            progress.note(f"Trial {done + 1} of {trials} ({chosen}): {outcome}")
            if _completed(study):
                _write_best(study, layers, folder / BEST)
        if not _completed(study):
            raise ProcessFailed("No trial finished. Try another search space.")
        _write_best(study, layers, folder / BEST)
    return search_folder.summary(folder)
