"""Evaluation under boosts, reserved places and diversity, and what each of them costs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from recbole_ext.errors import BadSetting
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.evaluation.protocols import Protocol
from recbole_ext.next_item.evaluation.scores import checked_scores
from recbole_ext.next_item.models.interface import Model, Scorer
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.scores import leave_out
from recbole_ext.serving.shaping import Likeness, Shaping


def each_option(shaping: Shaping) -> Iterator[tuple[str, Shaping]]:
    """None of them, then each alone, and last all together."""
    plain = Shaping(likeness=shaping.likeness)
    alone = {f"boost {one}": replace(plain, boosts=(one,)) for one in shaping.boosts}
    alone |= {f"reserve {one}": replace(plain, reserves=(one,)) for one in shaping.reserves}
    if shaping.diversity:
        alone[f"diversity {shaping.diversity:g}"] = replace(plain, diversity=shaping.diversity)
    yield "none", plain
    yield from alone.items() if len(alone) > 1 else ()
    yield "all together" if len(alone) > 1 else next(iter(alone)), shaping


class ShapedLists:
    """Makes the lists of an evaluation as they would be served, and measures them."""

    def __init__(self, shaping: Shaping, likeness: Likeness) -> None:
        self.shaping, self._likeness = shaping, likeness
        self._listed, self._variety, self._lists = set[int](), 0.0, 0

    def of(self, model: Model, settings: NextItemSettings) -> Model:
        """A model whose best items are those lists. They are as long as the largest `topk`."""
        if any(Protocol.of(settings, phase).sampler for phase in ("valid", "test")):
            raise BadSetting("Boosts, reserved places and diversity shape whole lists, so they need --mode full.")
        self.shaping.check_length(max(settings["topk"]))
        return _Shaped(model, self, max(settings["topk"]), settings["mask_seen"])

    def note(self, lists: np.ndarray) -> None:
        """(B, k)"""
        self._listed.update(lists[lists > 0].tolist())
        self._variety += sum(self._likeness.variety(lists[at : at + 256]).sum() for at in range(0, len(lists), 256))
        self._lists += len(lists)

    def measures(self, items: int) -> dict[str, float]:
        """The share of the items that are in any list, and the lists' mean variety."""
        variety = float(self._variety / max(self._lists, 1))
        return {"coverage": round(len(self._listed) / items, 4), "variety": round(variety, 4)}


class _Shaped(Model):
    def __init__(self, model: Model, lists: ShapedLists, k: int, masks_seen: bool) -> None:
        super().__init__()
        self.model, self._lists, self._k, self._masks_seen = model, lists, k, masks_seen
        self.pools_baskets, self.reads_trend = model.pools_baskets, model.reads_trend

    def scorer(self) -> Scorer:
        own, shaping = self.model.scorer(), self._lists.shaping

        def scores(batch: Batch) -> Tensor:
            found = checked_scores(own(replace(batch, favoured=tuple(one.items for one in shaping.favoured))))
            rows, items = map(batch.layout.tensor, batch.past.cells())
            leave_out(found, batch.left_out, (rows, items) if self._masks_seen else None)
            found = shaping.boosted(found, "log" if self.model.log_scores else "linear")
            listed = shaping.best(found, self._k)[1].to(found.device)
            self._lists.note(listed.cpu().numpy())
            step = found.amax(1, keepdim=True).nan_to_num(neginf=0).abs() + 1
            return found.scatter(1, listed, step * torch.arange(self._k + 1, 1, -1, device=found.device))

        return scores
