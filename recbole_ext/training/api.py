"""Starting and resuming runs."""

import importlib
from pathlib import Path
from typing import Any

from recbole_ext import registry
from recbole_ext.config import trust
from recbole_ext.config.schema import RESUME_KEYS
from recbole_ext.config.settings import Layer, Settings, amend, resolve
from recbole_ext.data.folder import check_name
from recbole_ext.errors import InputError, RecxError
from recbole_ext.progress import SILENT, Progress
from recbole_ext.training.run import Run


def _complete(run: Run, settings: Settings, progress: Progress) -> dict[str, Any]:
    job = importlib.import_module(registry.find(settings["model"]).job)  # Imports PyTorch, which takes seconds.
    return job.complete(run, settings, progress)


def create_run(settings: Settings, output: str | Path | None) -> Run:
    check_name(settings["dataset"])
    trust.remember(settings["model"])
    return Run.create(settings, Path(output) if output else None)


def train_new_run(run: Run, progress: Progress) -> dict[str, Any]:
    """A run that is refused before it stores its data leaves no folder behind."""
    try:
        with run.writing():
            return _complete(run, run.settings(), progress)
    except RecxError:
        if not run.manifest_file.exists():
            run.discard()
        raise


def train(
    model: str,
    dataset: str,
    output: str | Path,
    settings: Layer | None = None,
    *,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Train into the new folder `output`, and return what result.json holds."""
    resolved = resolve([settings or {}, {"model": model, "dataset": dataset}], progress)
    return train_new_run(create_run(resolved, output), progress)


def resume_run(run: Run, settings: Settings, progress: Progress) -> dict[str, Any]:
    """`settings` are the run's own, amended in RESUME_KEYS at most."""
    stored = run.settings()
    changed = {key for key in RESUME_KEYS if settings.get(key) != stored.get(key)}
    unit = "rounds" if "rounds" in settings else "epochs"
    longer = bool(changed & {unit, "stopping_step"})
    if run.result_file.exists() and not longer and "refit" not in changed:
        progress.note(f"{run.folder} is already finished.")
        return run.result()
    if run.result_file.exists() and settings[unit] < (done := len(run.result()["history"])):
        raise InputError(f"{run.folder} has already trained {done} {unit}, so {unit} cannot be {settings[unit]}.")
    from recbole_ext.models.build import choose_device

    choose_device(settings)  # A refusal must come before anything changes.
    with run.writing():
        # More epochs may move the best one, which sets the length of the refit.
        for outdated in [run.result_file, *([run.refit_file, run.refit_last_file] if longer else [])]:
            outdated.unlink(missing_ok=True)
        run.save_settings(settings)
        return _complete(run, settings, progress)


def resume(run: str | Path, settings: Layer | None = None, *, progress: Progress = SILENT) -> dict[str, Any]:
    """Finish an interrupted run, or lengthen a finished one, and return what result.json holds."""
    if settings and "model" in settings:
        trust.remember(settings["model"])
    opened = Run.open(Path(run))
    return resume_run(opened, amend(opened.settings(), [settings or {}], RESUME_KEYS, progress), progress)
