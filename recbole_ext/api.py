"""The public functions that start, resume and open runs."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recbole_ext import distributed
from recbole_ext.config.kinds import Mark
from recbole_ext.config.settings import Layer, Strict
from recbole_ext.data.catalogue import data_settings
from recbole_ext.next_item.warm_start.settings import earlier_plan, resolve_new_run
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.folder import Run
from recbole_ext.runs.lifecycle import create_run, rank_zero_progress, resume_run, train_new_run
from recbole_ext.tasks import amend
from recbole_ext.user_models import importing

if TYPE_CHECKING:
    import pandas as pd

    from recbole_ext.ctr.predictor import ClickPredictor
    from recbole_ext.next_item.service.recommender import Recommender
    from recbole_ext.sensing.inference.classifier import Classifier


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

    `columns` names the columns that have no usual name, by their roles. `{"time": ""}` says that the rows are in order.
    Training seeds the global generators of Python, NumPy and PyTorch.
    """
    progress = Strict(rank_zero_progress(progress), [settings or {}])
    with data_settings(dataset, items, columns, partial(earlier_plan, settings or {}), progress) as data:
        resolved = resolve_new_run([settings or {}, {"model": model, **data}], progress)
        return train_new_run(create_run(resolved, output), progress)


@distributed.process_group()
def resume(run: str | Path, settings: Layer | None = None, *, progress: Progress = SILENT) -> dict[str, Any]:
    """Finish an interrupted run, or lengthen a finished one, and return what result.json holds."""
    progress = Strict(rank_zero_progress(progress), [settings or {}])
    distributed.on_rank_zero(lambda: importing.trust(*map((settings or {}).get, ("model", "network"))))
    opened = Run.open(Path(run))
    return resume_run(opened, amend(opened.settings(), [settings or {}], Mark.RESUME, progress), progress)


def load(
    run: str | Path,
    *,
    device: str = "auto",
    new_items: str | Path | None = None,
    encoding: str | None = None,
    model: str | None = None,
    network: str | None = None,
    progress: Progress = SILENT,
) -> "Recommender | ClickPredictor | Classifier":
    """Open a run folder. `encoding` is that of `new_items`. `model` and `network` allow a user's own classes."""
    importing.trust(model, network)
    opened = Run.open(Path(run))
    if new_items:
        return opened.task.open_with_items(opened, device, progress, Path(new_items), encoding)
    return opened.task.open(opened, device, progress)


def promote(
    run: str | Path, link: str | Path, *, force: bool = False, model: str | None = None, progress: Progress = SILENT
) -> dict[str, Any]:
    """Point the link at the run, unless that is worse than the live one. Returns `promoted` and the `reason`."""
    from recbole_ext.next_item.service import promotion

    opener = partial(load, model=model, progress=progress)
    return asdict(promotion.promote(Path(run), Path(link), opener, force, progress))
