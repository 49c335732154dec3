"""FedNCF (Perifanis and Efraimidis, 2022): NeuMF with a private user vector. It reads no item of the history."""

import itertools

import torch
from torch import Tensor, nn

from recbole_ext.ctr.batches import ClickBatch
from recbole_ext.ctr.client_layers import ClientWeights, Drop, no_dropout
from recbole_ext.ctr.mrff import MRFF, Encoded
from recbole_ext.ctr.settings import ClickSettings


class FedNCF(MRFF):
    """The head reads the product of the user's and the item's vectors, beside an MLP of the two."""

    def add_encoder(self, config: ClickSettings, width: int, user_width: int) -> int:
        sizes = [width + user_width, *[config["ffn_size"] or width] * config["n_layers"]]
        self.factors = nn.Linear(user_width, width, bias=False)
        self.mlp = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(sizes))
        return width + sizes[-1]

    def encode(
        self, w: ClientWeights, batch: ClickBatch, drop: Drop = no_dropout, fixed: Tensor | None = None
    ) -> Encoded:
        """Every position's state is the user's vector, at the items' width."""
        user = self.user_vectors(w, batch.users)
        return Encoded(w.linear("factors", user).expand(-1, batch.items.shape[1], -1), user, batch.items[:, :0], None)

    def head_input(self, w: ClientWeights, states: Tensor, items: Tensor, user: Tensor, drop: Drop) -> Tensor:
        hidden = torch.cat([items, user], -1)
        for layer in range(len(self.mlp)):
            hidden = drop(w.linear(f"mlp.{layer}", hidden).relu())
        return torch.cat([states * items, hidden], -1)
