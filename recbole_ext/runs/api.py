"""Starting and resuming runs. Under torchrun every rank makes the same calls, and rank 0 writes and reports."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from recbole_ext import distributed, registry
from recbole_ext.config import trust
from recbole_ext.config.schema import RESUME_KEYS
from recbole_ext.config.settings import Layer, Settings, amend, resolve
from recbole_ext.data.folder import check_name
from recbole_ext.errors import InputError, RecxError
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.board import Board
from recbole_ext.runs.folder import Run


def _complete(run: Run, settings: Settings, progress: Progress) -> dict[str, Any]:
    job = importlib.import_module(registry.find(settings["model"]).job)  # Imports PyTorch, which takes seconds.
    if not settings["tensorboard"] or distributed.rank():
        return job.complete(run, settings, progress)
    board, result = Board(progress, run.board_folder, settings), {}
    try:
        result = job.complete(run, settings, board)
    finally:
        board.close(result)
    return result


def _refuse_federated_ranks(settings: Settings) -> None:
    if distributed.size() > 1 and registry.find(settings["model"]).federated:
        raise InputError(
            f"{settings['model']} is federated, and torchrun trains only centralised models. "
            "Run it without torchrun; --engine flower spreads its clients over processes."
        )


@contextmanager
def _writing(run: Run) -> Iterator[None]:
    with ExitStack() as lock:
        distributed.on_rank_zero(lambda: lock.enter_context(run.writing()))
        yield


def rank_zero_progress(progress: Progress) -> Progress:
    return SILENT if distributed.rank() else progress


def create_run(settings: Settings, output: str | Path | None) -> Run:
    check_name(settings["dataset"])
    _refuse_federated_ranks(settings)
    distributed.on_rank_zero(lambda: trust.remember(settings["model"]))
    return distributed.on_rank_zero(lambda: Run.create(settings, Path(output) if output else None))


def train_new_run(run: Run, progress: Progress) -> dict[str, Any]:
    """A run that is refused before it stores its data leaves no folder behind."""
    try:
        with _writing(run):
            return _complete(run, distributed.on_rank_zero(run.settings), progress)
    except RecxError:
        if not distributed.rank() and not run.manifest_file.exists():
            run.discard()
        raise


@distributed.process_group()
def train(
    model: str,
    dataset: str,
    output: str | Path,
    settings: Layer | None = None,
    *,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Train into the new folder `output`, and return what result.json holds."""
    progress = rank_zero_progress(progress)
    resolved = resolve([settings or {}, {"model": model, "dataset": dataset}], progress)
    return train_new_run(create_run(resolved, output), progress)


def resume_run(run: Run, settings: Settings, progress: Progress) -> dict[str, Any]:
    """`settings` are the run's own, amended in RESUME_KEYS at most."""
    _refuse_federated_ranks(settings)
    stored = run.settings()
    changed = {key for key in RESUME_KEYS if settings.get(key) != stored.get(key)}
    unit = "rounds" if "rounds" in settings else "epochs"
    longer = bool(changed & {unit, "stopping_step"})
    if run.result_file.exists() and not longer and "refit" not in changed:
        progress.note(f"{run.folder} is already finished.")
        return run.result()
    if run.result_file.exists() and settings[unit] < (done := len(run.result()["history"])):
        raise InputError(f"{run.folder} has already trained {done} {unit}, so {unit} cannot be {settings[unit]}.")
    from recbole_ext.next_item.models.build import choose_device

    def reopen() -> None:
        # More epochs may move the best one, which sets the length of the refit.
        for outdated in [run.result_file, *([run.refit_file, run.refit_last_file] if longer else [])]:
            outdated.unlink(missing_ok=True)
        run.save_settings(settings)

    with (
        distributed.synchronised_errors()
    ):  # A refusal must come before anything changes, and so must the other ranks' reading.
        choose_device(settings)
    with _writing(run):
        distributed.on_rank_zero(reopen)
        return _complete(run, settings, progress)


@distributed.process_group()
def resume(run: str | Path, settings: Layer | None = None, *, progress: Progress = SILENT) -> dict[str, Any]:
    """Finish an interrupted run, or lengthen a finished one, and return what result.json holds."""
    progress = rank_zero_progress(progress)
    if settings and "model" in settings:
        distributed.on_rank_zero(lambda: trust.remember(settings["model"]))
    opened = Run.open(Path(run))
    return resume_run(opened, amend(opened.settings(), [settings or {}], RESUME_KEYS, progress), progress)
