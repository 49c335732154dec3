"""Opening a run of any kind."""

from pathlib import Path
from typing import TYPE_CHECKING

from recbole_ext import registry
from recbole_ext.config import trust
from recbole_ext.errors import InputError
from recbole_ext.next_item.recommender import Recommender
from recbole_ext.progress import SILENT, Progress
from recbole_ext.runs.folder import Run

if TYPE_CHECKING:
    from recbole_ext.ctr.predictor import ClickPredictor
    from recbole_ext.sensing.classifier import Classifier


def load(
    run: str | Path,
    *,
    device: str = "auto",
    new_items: str | Path | None = None,
    model: str | None = None,
    progress: Progress = SILENT,
) -> "Recommender | ClickPredictor | Classifier":
    """Open a run folder. `model` allows the import of the user's own `package.module:Class`."""
    if model:
        trust.remember(model)
    opened = Run.open(Path(run))
    entry = registry.find(opened.settings()["model"])
    if not entry.federated:
        return Recommender(opened, device, Path(new_items) if new_items else None, progress)
    if new_items:
        raise InputError("New items need a run with item text, and a federated run has none.")
    if entry.sensing:  # Each task's libraries take a second or two to import.
        from recbole_ext.sensing.classifier import Classifier

        return Classifier(opened, device, progress)
    from recbole_ext.ctr.predictor import ClickPredictor

    return ClickPredictor(opened, device, progress)
