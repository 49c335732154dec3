"""BERT4Rec (Sun et al., CIKM 2019) at RecBole's sizes.

Unlike RecBole's, it trains on each user's last training item too, and keeps the oldest item when it predicts: the
mask gets a position of its own after the history.
"""

from typing import Any

from recbole_ext.next_item.models.transformer import TransformerRecommender, TransformerSettings


class BERT4Rec(TransformerRecommender):
    """The bidirectional transformer, trained to fill in masked items."""

    def __init__(self, config: TransformerSettings, dataset: Any) -> None:
        super().__init__(config, dataset, masked=True)
