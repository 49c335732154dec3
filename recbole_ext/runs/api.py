"""Starting, resuming and opening runs. Under torchrun all ranks make the same calls, and rank 0 writes and reports."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_ext import distributed
from recbole_ext.config.kinds import Mark
from recbole_ext.config.settings import Layer, Settings, amend
from recbole_ext.errors import InputError, RecxError
from recbole_ext.io.dataset_files import check_name
from recbole_ext.next_item.warm_start.settings import resolve_new_run
from recbole_ext.progress import CURRENT, SILENT, Progress
from recbole_ext.runs.board import Board
from recbole_ext.runs.folder import Run
from recbole_ext.tasks import class_named, task_of
from recbole_ext.user_models import trust

if TYPE_CHECKING:
    import pandas as pd

    from recbole_ext.ctr.predictor import ClickPredictor
    from recbole_ext.next_item.recommender import Recommender
    from recbole_ext.sensing.inference.classifier import Classifier


def _complete(run: Run, settings: Any, progress: Progress, reopen: Callable[[], None] = lambda: None) -> dict[str, Any]:
    from recbole_ext.runs.lifecycle import complete  # Imports PyTorch, which takes seconds.

    has_board = settings["tensorboard"] and not distributed.rank()
    board, result, token = Board(progress, run.board_folder, settings) if has_board else None, {}, CURRENT.set(progress)
    try:
        result = complete(run, settings, board or progress, reopen)
    finally:
        CURRENT.reset(token)
        if board:
            board.close(result)
    return result


def _refuse_federated_ranks(settings: Settings) -> None:
    if distributed.size() > 1 and task_of(settings["model"]).federated:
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
    """A run that is refused before its first checkpoint, or fails before it stores its data, leaves no folder."""
    try:
        with _writing(run):
            return _complete(run, distributed.on_rank_zero(run.settings), progress)
    except RecxError as error:
        worth_keeping = [run.last_file, run.pretrained_file] if isinstance(error, InputError) else [run.manifest_file]
        if not distributed.rank() and not any(map(Path.exists, worth_keeping)):
            run.discard()
        raise


@distributed.process_group()
def train(
    model: str,
    dataset: "str | pd.DataFrame",
    output: str | Path,
    settings: Layer | None = None,
    *,
    progress: Progress = SILENT,
    items: "pd.DataFrame | None" = None,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Train into the new folder `output`, and return what result.json holds.

    `dataset` is a name, or a DataFrame of events. `items` and `columns` go with a DataFrame.
    """
    progress = rank_zero_progress(progress)
    with data_settings(dataset, items, columns, progress) as data:
        resolved = resolve_new_run([settings or {}, {"model": model, **data}], progress)
        return train_new_run(create_run(resolved, output), progress)


def resume_run(run: Run, settings: Any, progress: Progress) -> dict[str, Any]:
    """`settings` are the run's own, with changes only to keys that a resumed run may change."""
    from recbole_ext.runs.resuming import outdated_files

    _refuse_federated_ranks(settings)
    if (outdated := distributed.on_rank_zero(lambda: outdated_files(run, settings, progress))) is None:
        progress.note(f"{run.folder} is already finished.")
        for warning in task_of(settings["model"]).warnings(result := run.result()):
            progress.warn(warning)
        return result

    def reopen() -> None:
        for path in outdated:
            path.unlink(missing_ok=True)
        run.save_settings(settings)

    with _writing(run):
        return _complete(run, settings, progress, reopen)


@distributed.process_group()
def resume(run: str | Path, settings: Layer | None = None, *, progress: Progress = SILENT) -> dict[str, Any]:
    """Finish an interrupted run, or lengthen a finished one, and return what result.json holds."""
    progress = rank_zero_progress(progress)
    if settings and "model" in settings:
        distributed.on_rank_zero(lambda: trust.remember(settings["model"]))
    opened = Run.open(Path(run))
    return resume_run(opened, amend(opened.settings(), [settings or {}], Mark.RESUME, progress), progress)


def load(
    run: str | Path,
    *,
    device: str = "auto",
    new_items: str | Path | None = None,
    encoding: str | None = None,
    model: str | None = None,
    progress: Progress = SILENT,
) -> "Recommender | ClickPredictor | Classifier":
    """Open a run folder. `encoding` is that of `new_items`. `model` allows the import of the user's own class."""
    if model:
        trust.remember(model)
    opened = Run.open(Path(run))
    task = task_of(opened.settings()["model"])
    if new_items and task.federated:
        raise InputError("New items need a run with item text, and a federated run has none.")
    if task.federated:
        return class_named(task.run_class)(opened, device, progress)
    return class_named(task.run_class)(opened, device, Path(new_items) if new_items else None, progress, encoding)


def load_listing(run: Path, **options: Any) -> Any:
    """For the commands that list items."""
    if (opened := load(run, **options)).task.name == "sensing":
        opened.recommend([])  # It refuses, and says what to use.
    return opened


@contextmanager
def data_settings(dataset: Any, items: Any, columns: Mapping[str, str] | None, progress: Progress) -> Iterator[Layer]:
    """The settings that name the data. A run stores its data, so a DataFrame's files need not last."""
    if not hasattr(dataset, "ndim") and not hasattr(dataset, "columns"):
        if items is not None or columns:
            raise InputError("items and columns go with a DataFrame of events, not with the name of a data set.")
        yield {"dataset": dataset}
        return
    from recbole_ext.io.frames import (
        DATASET,  # Imports DuckDB.
        convert_frame,
    )

    with tempfile.TemporaryDirectory() as own:
        distributed.on_rank_zero(lambda: convert_frame(dataset, items, columns or {}, Path(own), progress))
        yield {"dataset": DATASET, "data_path": own}
