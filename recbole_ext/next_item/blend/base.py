"""What a run asks of a blend."""

from typing import Any

from recbole_ext.data.dataset import Dataset
from recbole_ext.next_item.evaluation.ranking import Asking
from recbole_ext.next_item.models.interface import Model
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import Weights, snapshot

PREFIX = "blend/"  # In a file of weights, the names of the blend's own tensors start like this.


class Blend(Model):
    """It is fitted on validation cases and not in training, because the counts hold each training target itself."""

    def __init__(self, trained: Model) -> None:
        super().__init__()
        self.trained, self.pools_baskets, self.reads_trend = trained, trained.pools_baskets, trained.reads_trend

    def count(self, data: Dataset, progress: Progress) -> None:
        """Counts the training events."""
        raise NotImplementedError

    def fit(self, asking: Asking) -> dict[str, Any]:
        """On the validation cases. Returns what result.json has as `blend`."""
        raise NotImplementedError

    def take_fit_from(self, other: Any) -> None:
        """A model that is trained again on more events has no validation cases, and keeps the first model's fit."""
        raise NotImplementedError

    def is_used(self) -> bool:
        """Whether it changes the trained model's lists."""
        raise NotImplementedError

    def stored(self) -> Weights:
        """What a file of weights holds beside those of the trained model."""
        own = {name: value for name, value in snapshot(self).items() if not name.startswith("trained.")}
        return {PREFIX + name.removeprefix("counts."): value for name, value in own.items()}
