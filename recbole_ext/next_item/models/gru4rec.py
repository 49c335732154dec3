"""GRU4Rec (Hidasi et al., ICLR 2016) in RecBole's form: a tied item table and a full softmax."""

from typing import Any

from torch import Tensor, nn

from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layers import Dropout, PackedGRU, pick


class GRU4Rec(PackedRecommender):
    """A GRU over the item embeddings."""

    def __init__(self, config: NextItemSettings, dataset: Any) -> None:
        width = config["embedding_size"]
        super().__init__(config, dataset, width)
        self.initialise(config["initializer_range"])  # The layers below keep their own, larger initial values.
        self.dropout = Dropout(config["dropout_prob"])
        self.gru = PackedGRU(width, config["hidden_size"], config["num_layers"])
        self.dense = nn.Linear(config["hidden_size"], width)

    def encode(self, batch: Batch) -> Tensor:
        return self.dense(pick(self.gru.over(self.dropout(self.embed_batch(batch)), batch.layout), batch.at))
