"""The weights that a run takes over from an earlier one. The run stores them, and then needs that run no more.

Each of a run's models starts from its counterpart: the validated one from the validated one, and the refitted one
from the refitted one. So the weights that are scored have not seen the earlier run's held-out events.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import nn

from recbole_ext import registry
from recbole_ext.data.append_events import places_in
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.data.pairs import training_events
from recbole_ext.errors import Mismatch
from recbole_ext.next_item.blend.base import PREFIX
from recbole_ext.next_item.task import INITIAL, written_weights
from recbole_ext.next_item.training.loop import Trainer
from recbole_ext.next_item.warm_start.events import SEEN, EarlierRun
from recbole_ext.next_item.warm_start.matching import Matching, UnfitTensor
from recbole_ext.next_item.warm_start.settings import KEY, differences
from recbole_ext.progress import Progress
from recbole_ext.runs.checkpoint import Weights, read_weights, save_weights, section
from recbole_ext.runs.folder import Run, reading


@dataclass(frozen=True)
class WarmStart:
    """Initial weights, by the last part of its events that the earlier run trained them on."""

    tensors: dict[Split, Weights]
    origin: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "WarmStart":
        with reading(path), safetensors.safe_open(path, "pt") as file:
            stored, origin = safetensors.torch.load_file(path), json.loads(file.metadata()["origin"])
        return cls({part: own for part in Split if (own := section(stored, f"{part.name}/"))}, origin)

    def write(self, path: Path) -> None:
        stored = {f"{part.name}/{name}": x for part, own in self.tensors.items() for name, x in own.items()}
        save_weights(path, stored, origin=json.dumps(self.origin))

    def _for(self, up_to: Split) -> Weights:
        return self.tensors[max(part for part in self.tensors if part <= up_to)]

    def seen(self, up_to: Split) -> np.ndarray:
        return self._for(up_to)[SEEN].numpy()

    def prepare(self, trainer: Trainer, up_to: Split) -> None:
        """For a trainer that will train on the parts up to this one."""
        trainer.model.load_state_dict({name: x for name, x in self._for(up_to).items() if name != SEEN}, strict=False)
        trainer.epochs.prefer(~self.seen(up_to))

    def record(self, data: Dataset, fit_validation: bool) -> dict[str, Any]:
        """What result.json has as `warm_start`."""
        first, tested = self.seen(Split.TRAIN), self.seen(Split.VALID if fit_validation else Split.TRAIN)
        valid, test = (data.with_columns(skipped=None).targets(part) for part in (Split.VALID, Split.TEST))
        return self.origin | {
            "new_training_events": int((training_events(data) & ~first).sum()),
            "leaked_valid_cases": data.count_cases(valid[first[valid]]),
            "leaked_test_cases": data.count_cases(test[tested[test]]),
            "leaked_cases_left_out": data.leaked is not None,
        }


def _check_text(data: Dataset, earlier: Dataset, folder: str, progress: Progress) -> None:
    """The learned projection suits only the text vectors that it was trained on."""
    if data.text is None or earlier.text is None or data.text.shape[1] != earlier.text.shape[1]:
        return
    cosines = (data.text * earlier.text[places_in(earlier.item_tokens, data.item_tokens, missing=0)]).sum(1)
    if cosines.any() and np.median(cosines[cosines != 0]) < 0.9:
        progress.warn(
            f"Most items have another text vector than in {folder}, so what it learned about text does not carry "
            "over. See text_encoder, text_fields and text_vectors."
        )


def _from_earlier_run(model: nn.Module, settings: Any, data: Dataset, progress: Progress) -> WarmStart:
    source, folder = EarlierRun(settings), settings[KEY]
    run, then, earlier, seen = source.run, source.settings, source.data, source.seen(data)
    if not run.result_file.exists():
        progress.warn(f"{folder} is not finished. Training starts from its best weights so far.")
    if edited := run.provenance().source_change(settings["model"]):
        progress.warn(f"{edited} since {folder} was trained. Its weights now run in the changed code.")
    new_items = int((places_in(earlier.item_tokens, data.item_tokens) < 0).sum())
    if new_items == data.n_items - 1:
        progress.warn(f"{folder} knows no item of {settings['dataset']}, so every item starts with new weights.")
    _check_text(data, earlier, folder, progress)
    matching, tensors = Matching(model, settings, data, earlier), {}
    for part, path in written_weights(run, then).items():
        weights = {name: x for name, x in read_weights(path).items() if not name.startswith(PREFIX)}
        try:
            tensors[part] = matching.carried_over(weights)
        except UnfitTensor as name:
            keys = [*run.task.model_defaults(registry.find(settings["model"]), settings), "MAX_ITEM_LIST_LENGTH"]
            changes = differences(settings, then, keys)
            cause = f" They were trained with {changes}. Undo that change, or leave" if changes else " Leave"
            raise Mismatch(f"The weights of {folder} do not fit this model, in {name}.{cause} out --from.") from None
        tensors[part][SEEN] = torch.from_numpy(seen[part])
    new_users = int((places_in(earlier.user_tokens, data.user_tokens) < 0).sum())
    return WarmStart(
        tensors, {"run": folder, "dataset": then["dataset"], "new_users": new_users, "new_items": new_items}
    )


def warm_start(run: Run, model: nn.Module, settings: Any, data: Dataset, progress: Progress) -> WarmStart:
    """The run's own copy, if it has begun to train. `model` has its fresh initial weights."""
    if (run.folder / INITIAL).exists() or run.last_file.exists():
        return WarmStart.read(run.folder / INITIAL)
    return _from_earlier_run(model, settings, data, progress)
