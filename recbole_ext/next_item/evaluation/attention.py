"""How much of a trained model's attention crosses domains."""

from dataclasses import replace

import torch

from recbole_ext import distributed
from recbole_ext.data.dataset import Dataset, Part
from recbole_ext.next_item.batches import make_batch, prefixes
from recbole_ext.next_item.evaluation.ranking import tiles
from recbole_ext.next_item.models.interface import Model
from recbole_ext.next_item.settings import NextItemSettings


@torch.no_grad()
def cross_domain_attention(
    model: Model, data: Dataset, settings: NextItemSettings, device: torch.device
) -> float | None:
    """The mean over all positions of the test cases' histories, by the true domains. None where it does not apply."""
    windows = prefixes(data, data.targets(Part.TEST), settings["MAX_ITEM_LIST_LENGTH"])
    if data.domains is None or not len(windows):
        return None
    data, lengths = replace(data, shown_domains=None), windows.end - windows.start
    model.eval()

    def my_total() -> float | None:
        total = 0.0
        for tile in distributed.share_of_rank(tiles(lengths, data.n_items, settings)):
            if (share := model.cross_domain_attention(make_batch(data, windows[tile], device))) is None:
                return None
            total += share.item() * lengths[tile].sum()
        return total

    totals = distributed.gather(my_total())
    if None in totals:
        return None
    return round(float(sum(filter(None, totals)) / lengths.sum()), settings["metric_decimal_place"])
