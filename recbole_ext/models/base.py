"""What recx's recommenders share: the item table, the loss, and RecBole's three methods."""

from typing import Any

import torch
from recbole.model.abstract_recommender import SequentialRecommender
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.config.settings import Settings
from recbole_ext.data.packing import Batch, Layout
from recbole_ext.models.interface import Loss, Model, Scorer
from recbole_ext.models.layers.mamba import Mamba
from recbole_ext.ops.scores import table_product
from recbole_ext.ops.softmax import softmax_loss


class PackedRecommender(SequentialRecommender, Model):
    """A subclass builds its layers, calls `initialise`, and implements `encode`."""

    causal = True
    n_items: int
    max_seq_length: int

    def __init__(self, config: Settings, dataset: Any, width: int | None = None) -> None:
        super().__init__(config, dataset)
        self.loss_type = config["loss_type"]
        self.item_embedding = nn.Embedding(self.n_items, width or config["hidden_size"], padding_idx=0)

    def initialise(self, std: float, mamba_init: str = "recbole") -> None:
        """Draw linear and embedding weights from N(0, std²), and zero the linear biases.

        The released Mamba recommenders do this inside Mamba too, which starts every step size near 0.69.
        """
        mambas = [module for module in self.modules() if isinstance(module, Mamba)]
        kept = {part for mamba in mambas for part in mamba.modules()} if mamba_init == "package" else set()
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding) and module not in kept:
                nn.init.normal_(module.weight, std=std)
                if isinstance(module, nn.Linear) and module.bias is not None:
                    nn.init.zeros_(module.bias)
        nn.init.zeros_(self.item_embedding.weight[0])

    def encode(self, batch: Batch) -> Tensor:
        """(M, D) the state at each place where the batch is read."""
        raise NotImplementedError

    def embed(self, items: Tensor) -> Tensor:
        """(T) to (T, D)."""
        return self.item_embedding(items)

    def item_vectors(self) -> Tensor:
        """(items, D) what states are scored against."""
        return self.item_embedding.weight

    def prediction_loss(self, states: Tensor, targets: Tensor | None) -> Tensor:
        """States (M, D) and their targets (M) to the mean loss. Padding is not a class."""
        assert targets is not None
        table, targets = self.item_vectors()[1:], targets - 1
        if self.loss_type == "BPR":
            negatives = (targets + torch.randint_like(targets, 1, max(2, len(table)))) % len(table)
            margin = table.index_select(0, targets) - table.index_select(0, negatives)
            return -F.logsigmoid((states * margin).sum(-1)).mean()
        return softmax_loss(states, table, targets, table.new_zeros(len(table)))

    def batch_loss(self, batch: Batch) -> Loss:
        return Loss(self.prediction_loss(self.encode(batch), batch.targets))

    def scorer(self) -> Scorer:
        against_items = table_product(self.item_vectors().detach())
        return lambda batch: against_items(self.encode(batch).detach())

    # RecBole's interface, on its right-padded prefixes.

    def pack(self, interaction: Any) -> Batch:
        padded = interaction[self.ITEM_SEQ]
        layout = Layout(interaction[self.ITEM_SEQ_LEN].cpu().numpy(), padded.device)
        targets = interaction[self.POS_ITEM_ID] if self.POS_ITEM_ID in interaction else None  # noqa: SIM401
        return Batch(layout, layout.unpad(padded), layout.last, targets)

    def calculate_loss(self, interaction: Any) -> Tensor:
        return self.batch_loss(self.pack(interaction)).total

    def predict(self, interaction: Any) -> Tensor:
        return (self.encode(self.pack(interaction)) * self.item_vectors()[interaction[self.ITEM_ID]]).sum(-1)

    def full_sort_predict(self, interaction: Any) -> Tensor:
        return self.encode(self.pack(interaction)) @ self.item_vectors().T
