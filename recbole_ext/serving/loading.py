"""Opening a run of any kind."""

from pathlib import Path

from recbole_ext import registry
from recbole_ext.config import trust
from recbole_ext.errors import InputError
from recbole_ext.progress import SILENT, Progress
from recbole_ext.serving.clicks import ClickPredictor
from recbole_ext.serving.recommender import Recommender
from recbole_ext.training.run import Run


def load(
    run: str | Path,
    *,
    device: str = "auto",
    new_items: str | Path | None = None,
    model: str | None = None,
    progress: Progress = SILENT,
) -> Recommender | ClickPredictor:
    """Open a run folder. `model` allows the import of the user's own `package.module:Class`."""
    if model:
        trust.remember(model)
    opened = Run.open(Path(run))
    if not registry.find(opened.settings()["model"]).federated:
        return Recommender(opened, device, Path(new_items) if new_items else None, progress)
    if new_items:
        raise InputError("New items need a run with item text, and a federated run has none.")
    return ClickPredictor(opened, device, progress)
