"""SASRec (Kang and McAuley, ICDM 2018) in RecBole's form: post-norm layers and a full softmax."""

from typing import Any

from torch import Tensor, nn

from recbole_ext.config.settings import Settings
from recbole_ext.data.packing import Batch
from recbole_ext.models.base import PackedRecommender
from recbole_ext.models.layers.attention import SelfAttention, TransformerLayer
from recbole_ext.models.layers.basic import Dropout


class SASRec(PackedRecommender):
    def __init__(self, config: Settings, dataset: Any) -> None:
        super().__init__(config, dataset)
        width = config["hidden_size"]
        self.position_embedding = nn.Embedding(self.max_seq_length, width)
        self.input_norm = nn.LayerNorm(width, eps=config["layer_norm_eps"])
        self.dropout = Dropout(config["hidden_dropout_prob"])
        self.layers = nn.ModuleList(TransformerLayer(config, self.attention(config)) for _ in range(config["n_layers"]))
        self.initialise(config["initializer_range"])

    def attention(self, config: Settings) -> nn.Module:
        return SelfAttention(config["hidden_size"], config["n_heads"], config["attn_dropout_prob"], self.causal)

    def run_layers(self, embedded: Tensor, batch: Batch) -> Tensor:
        """(T, D) to (M, D)."""
        x = self.dropout(self.input_norm(embedded + self.position_embedding(batch.layout.positions)))
        for layer in self.layers:
            x = layer(x, batch.layout, batch.at if layer is self.layers[-1] else None)
        return x

    def encode(self, batch: Batch) -> Tensor:
        return self.run_layers(self.embed(batch.items), batch)
