"""MRFF (arXiv 2412.16969): a click model whose feed-forward layers belong to the user and to the user's group."""

import itertools
import math

import torch
from torch import Tensor, nn

from recbole_ext.ctr.base import ClickModel, Encoded
from recbole_ext.ctr.data import ClickBatch
from recbole_ext.ctr.layers import MIXERS, ClientFeedForward, ClientWeights, Drop, no_dropout
from recbole_ext.ctr.settings import ClickSettings

_LLAMA_FFN_SIZE = 128


def balance_loss(shares: Tensor, probabilities: Tensor, groups: Tensor, form: str) -> Tensor:
    """(C) N·Σ f·p, for the groups' shares f (layers, N). The authors' code sums over the chosen group alone."""
    terms = shares * probabilities
    return shares.shape[1] * (terms if form == "paper" else terms.take_along_dim(groups[:, :, None], 2)).sum((1, 2))


class Block(nn.Module):
    """One layer's modules: a sequence mixer, the public, private and group feed-forward layers, and the gate."""

    def __init__(self, config: ClickSettings, width: int, user_width: int) -> None:
        super().__init__()
        llama, groups = config["backbone"] == "LLaMA", config["n_groups"]
        shape = width, config["ffn_size"] or (_LLAMA_FFN_SIZE if llama else width), llama
        self.mixer = MIXERS[config["backbone"]](width, config["MAX_ITEM_LIST_LENGTH"])
        self.public_ffns = nn.ModuleList(ClientFeedForward(*shape) for _ in range(config["public_ffns"]))
        self.private_ffn = ClientFeedForward(*shape) if config["private_ffn"] else None
        self.group_ffn = ClientFeedForward(*shape, groups) if groups else None
        self.gate = nn.Linear(width + user_width, groups) if groups and config["routing"] != "random" else None
        # The clients' mean input to the gate. It is divided by the root of its width, so that it uses little of a clip.
        self.centre = nn.Parameter(torch.zeros(width + user_width)) if self.gate and config["gate_centring"] else None


class MRFF(ClickModel):
    """MRFF and, by its settings, the baselines with one shared backbone."""

    def add_encoder(self, config: ClickSettings, width: int, user_width: int) -> int:
        self.routing, self.n_groups = config["routing"], config["n_groups"]
        llama = config["backbone"] == "LLaMA"
        self.position_embedding = None if llama else nn.Embedding(self.max_seq_length, width)
        self.blocks = nn.ModuleList(Block(config, width, user_width) for _ in range(config["n_layers"]))
        self.final_norm = nn.RMSNorm(width) if llama else nn.LayerNorm(width)
        return 2 * width + user_width

    def owner(self, name: str) -> str:
        return "group" if ".group_ffn." in name else "private" if ".private_ffn." in name else super().owner(name)

    def encode(
        self, w: ClientWeights, batch: ClickBatch, drop: Drop = no_dropout, fixed: Tensor | None = None
    ) -> Encoded:
        real, lengths = batch.real[:, :, None], batch.real.sum(1, keepdim=True)
        user, centre_steps = self.user_vectors(w, batch.users), {}
        h = self.item_vectors(w, batch.items) * math.sqrt(self.item_rows.shape[1] * self.item_embedding.embedding_dim)
        if self.position_embedding:  # Counted so that the latest item is always last, as under left padding.
            places = self.max_seq_length - lengths + torch.arange(h.shape[1], device=h.device)
            h = h + w.look_up("position_embedding", places.clamp(max=self.max_seq_length - 1))
        h, groups, probabilities = drop(h) * real, [], []
        for index, block in enumerate(self.blocks):
            assert isinstance(block, Block)
            name = f"blocks.{index}"
            h, y = block.mixer(w, f"{name}.mixer", h, drop)
            for number, ffn in enumerate(block.public_ffns):
                h = h + ffn(w, f"{name}.public_ffns.{number}", y, drop)
            if block.private_ffn:
                h = h + block.private_ffn(w, f"{name}.private_ffn", y, drop)
            if block.group_ffn:
                group, scale = batch.users % self.n_groups, None  # Users are numbered with no regard to their taste.
                if block.gate:
                    pooled = (y * real).sum(1, keepdim=True) / lengths[:, :, None]
                    inputs = torch.cat([pooled, user], dim=-1)
                    if block.centre is not None:
                        unit = math.sqrt(inputs.shape[2])
                        inputs = inputs - unit * w.constant(f"{name}.centre")
                        centre_steps[f"{name}.centre"] = inputs.detach()[:, 0] / unit
                    probability = w.linear(f"{name}.gate", inputs).softmax(-1)  # (C, 1, N)
                    group = probability[:, 0].argmax(-1) if fixed is None else fixed[:, index]
                    top = probability.take_along_dim(group[:, None, None], 2)
                    scale = 1 + top - top.detach() if self.routing == "straight_through" else None
                    probabilities.append(probability)
                out = block.group_ffn(w, f"{name}.group_ffn", y, drop, group)
                h = h + (out if scale is None else out * scale)
                groups.append(group)
            h = h * real
        chosen = torch.stack(groups, 1) if groups else lengths[:, :0]
        gates = torch.cat(probabilities, 1) if probabilities else None
        return Encoded(w.norm("final_norm", h), user, chosen, gates, centre_steps)


class FedNCF(ClickModel):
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
        return Encoded(w.linear("factors", user).expand(-1, batch.items.shape[1], -1), user, batch.items[:, :0])

    def head_input(self, w: ClientWeights, states: Tensor, items: Tensor, user: Tensor, drop: Drop) -> Tensor:
        hidden = torch.cat([items, user], -1)
        for layer in range(len(self.mlp)):
            hidden = drop(w.linear(f"mlp.{layer}", hidden).relu())
        return torch.cat([states * items, hidden], -1)
