"""What resuming a run has to do. Finding that out changes no file, so that a refusal loses nothing."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors

from recbole_ext.errors import InputError
from recbole_ext.files import recorded_digests
from recbole_ext.progress import Progress
from recbole_ext.runs.finished import Finished
from recbole_ext.runs.folder import DERIVED, ORIGINALS, DamagedFile, Run, reading, verify
from recbole_ext.tasks import task_of


def _metadata(path: Path) -> dict[str, str]:
    """Opening a safetensors file checks its size against its header, and reads no tensor."""
    with reading(path), safetensors.safe_open(path, "np") as file:
        return file.metadata()


def _saved_history(run: Run, result: dict[str, Any] | None) -> list[dict[str, Any]]:
    metadata = _metadata(run.last_file)
    with reading(run.last_file):
        history = json.loads(metadata["state"])["history"]
        if result and [entry["loss"] for entry in history] != [entry["loss"] for entry in result["history"]]:
            raise ValueError(f"its history is not that of {run.result_file.name}")
    return history


def _check_derived(run: Run, path: Path) -> None:
    if path == run.result_file:
        run.result()
    elif path.suffix == ".safetensors":
        _metadata(path)
    else:
        verify(path)


def _broken(run: Run, stored: Mapping[str, Any]) -> list[Path]:
    """The files that can be made again, and that are damaged, or missing from a finished run."""
    recorded, finished = recorded_digests(run.folder), run.result_file.exists()
    needed = {run.best_file.name, *([run.refit_file.name] if stored.get("refit") else [])}
    needed |= {run.with_valid_file.name} if stored.get("fit_validation") else set()
    needed |= {name for name, digests in recorded.items() if digests and name.endswith(".csv")}
    paths, found = [run.folder / name for name in DERIVED], []
    for path in paths:
        try:
            if path.exists() or (finished and path.name in needed):
                _check_derived(run, path)
        except DamagedFile as error:
            found.append(error.path)
    if finished and not recorded and run.result_file not in found and (old := Finished(run.folder)).has_cases:
        try:
            old.cases(old.task.default_metric(old))
        except DamagedFile as error:
            found.append(error.path)
    return [path for path in found if path in paths]


def outdated_files(run: Run, settings: Mapping[str, Any], progress: Progress) -> list[Path] | None:
    """The files to remove before the run goes on with these settings. None if it is finished and whole."""
    stored, unit = run.settings(), task_of(settings["model"]).step_key
    for path in filter(Path.exists, (run.folder / name for name in ORIGINALS)):
        verify(path)
    if warning := run.unchecked():
        progress.warn(warning)
    changed = {key for key in settings if settings[key] != stored.get(key)}
    longer, broken = bool(changed & {unit, "stopping_step"}), _broken(run, stored)
    result = run.result() if run.result_file.exists() and run.result_file not in broken else None
    edited = run.provenance().source_change(settings["model"])
    if result and not (longer or broken or changed & {"refit", "fit_validation"}):
        if edited:
            progress.warn(f"{edited} since {run.folder} was trained. This is the result of the earlier source.")
        return None
    if run.added_file.exists():
        raise InputError(
            f"{run.folder} has clients from `recx personalize`, who took no part in its rounds, so it cannot be "
            "trained further. Resume the run that it was made from, and personalize that again."
        )
    if run.last_file.exists() or run.result_file.exists():
        if settings[unit] < (done := len(_saved_history(run, result))):
            raise InputError(f"{run.folder} has already trained {done} {unit}, so {unit} cannot be {settings[unit]}.")
        if edited:
            raise InputError(f"{edited} since {run.folder} was trained. Undo the change, or train a new run.")
    elif run.best_file.exists():
        progress.warn(f"{run.last_file} is missing, so training begins again from the start.")
    for path in broken:
        progress.warn(f"{path} is {'damaged' if path.exists() else 'missing'}, and will be made again.")
    # More epochs may move the best one, which sets the length of the refit. So may training from the start.
    refits = [run.refit_file, run.refit_last_file, run.with_valid_file, run.with_valid_last_file]
    return [run.result_file, *(refits if longer or not run.last_file.exists() else []), *broken]
