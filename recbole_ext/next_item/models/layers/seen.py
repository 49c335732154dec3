"""A learned offset of the scores of items that are already in the user's history."""

import torch
from torch import Tensor, nn

from recbole_ext.ops.seen import AGES, COUNTS

_GAIN = 10  # The offset must reach several units within a few epochs, at a learning rate that suits embeddings.


class SeenOffset(nn.Module):
    """A constant, plus one term for how many events ago the item last occurred and one for how often it did."""

    no_weight_decay = ("constant", "by_age", "by_count")

    def __init__(self) -> None:
        super().__init__()
        self.constant = nn.Parameter(torch.zeros(()))
        self.by_age, self.by_count = nn.Parameter(torch.zeros(AGES, 1)), nn.Parameter(torch.zeros(COUNTS))

    def forward(self) -> Tensor:
        """(AGES x COUNTS) the offset for each kind of cell."""
        return _GAIN * (self.constant + self.by_age + self.by_count).flatten()
