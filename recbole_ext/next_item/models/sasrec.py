"""SASRec (Kang and McAuley, ICDM 2018) in RecBole's form: post-norm layers and a full softmax."""

from typing import Any

from recbole_ext.next_item.models.transformer import TransformerRecommender, TransformerSettings


class SASRec(TransformerRecommender):
    """The causal transformer."""

    def __init__(self, config: TransformerSettings, dataset: Any) -> None:
        super().__init__(config, dataset, masked=False)
