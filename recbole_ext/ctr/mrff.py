"""MRFF (arXiv 2412.16969): a click model whose feed-forward layers belong to the user and to the user's group.

The module holds one set of initial weights. Its computation reads `ClientWeights`, so many clients run at once.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from recbole.model.abstract_recommender import SequentialRecommender
from recbole.utils import InputType
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.ctr.data import SUMMARIES, ClickBatch, ClickSummaries
from recbole_ext.ctr.layers import MIXERS, ClientFeedForward, ClientWeights, Drop, KeyedDropout, no_dropout
from recbole_ext.ctr.settings import ClickSettings
from recbole_ext.data.view import DatasetView
from recbole_ext.errors import BadModel

_HEAD_SIZE, _LLAMA_FFN_SIZE = 32, 128
# Who holds each part of the model, by the name of its module.
_PUBLIC = ("item_embedding", "position_embedding", "mixer", "public_ffns", "gate", "centre", "final_norm", "head")
_OWNERS = {"user_embedding": "private", "private_ffn": "private", "group_ffn": "group"}
_OWNERS |= dict.fromkeys((*_PUBLIC, "mlp", "factors"), "public")  # The last two are FedNCF's.


@dataclass(frozen=True)
class Encoded:
    """What the encoder makes of a batch of C clients."""

    states: Tensor  # (C, L, D)
    user: Tensor  # (C, 1, U)
    groups: Tensor  # (C, layers), or (C, 0) with no groups.
    probabilities: Tensor | None  # (C, layers, groups) the gates' outputs.
    centre_steps: dict[str, Tensor] = field(default_factory=dict)  # (C, D + U) from each centre to the gate's input.


def balance_loss(shares: Tensor, probabilities: Tensor, groups: Tensor, form: str) -> Tensor:
    """(C) N·Σ f·p, for the groups' shares f (layers, N). The authors' code sums over the chosen group alone."""
    terms = shares * probabilities
    return shares.shape[1] * (terms if form == "paper" else terms.take_along_dim(groups[:, :, None], 2)).sum((1, 2))


def _features(dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    """Categorical codes of the items and of the users, (rows, features) each."""
    if isinstance(dataset, DatasetView):
        return np.asarray(dataset.data.item_features), np.asarray(dataset.data.user_features)

    def codes(table: Any, key: str, otherwise: np.ndarray) -> np.ndarray:
        names = [name for name in (table.columns if table is not None else ()) if name != key]
        return np.stack([table[name] for name in names if dataset.field2type[name].value == "token"] or [otherwise], 1)

    items = codes(dataset.item_feat, dataset.iid_field, np.arange(dataset.item_num))
    return items, codes(dataset.user_feat, dataset.uid_field, np.ones(dataset.user_num, np.int64))


def _in_one_table(codes: np.ndarray) -> tuple[Tensor, int]:
    """Each feature's codes (rows, features), moved to rows of their own in one table; and that table's size."""
    sizes = codes.max(0).astype(np.int64) + 1
    return torch.from_numpy(codes + sizes.cumsum() - sizes), int(sizes.sum())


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


class MRFF(SequentialRecommender, nn.Module):
    """MRFF and, by its settings, the baselines with one shared backbone."""

    input_type = InputType.POINTWISE
    n_items: int
    max_seq_length: int
    item_rows: Tensor
    user_rows: Tensor

    def __init__(self, config: ClickSettings, dataset: Any) -> None:
        super().__init__(config, dataset)
        self.LABEL, self.LABEL_SEQ = config["LABEL_FIELD"], config["LABEL_FIELD"] + config["LIST_SUFFIX"]
        self.dropout_prob, self.routing, self.n_groups = config["dropout_prob"], config["routing"], config["n_groups"]
        (item_rows, item_count), (user_rows, user_count) = map(_in_one_table, _features(dataset))
        self.register_buffer("item_rows", item_rows, persistent=False)
        self.register_buffer("user_rows", user_rows, persistent=False)
        size = config["embedding_size"]
        width, user_width = size * item_rows.shape[1], size * user_rows.shape[1]
        self.item_embedding, self.user_embedding = nn.Embedding(item_count, size), nn.Embedding(user_count, size)
        self.item_embedding.weight.data[item_rows[0]] = 0
        hidden, output = nn.Linear(self.add_encoder(config, width, user_width), _HEAD_SIZE), nn.Linear(_HEAD_SIZE, 1)
        self.head = nn.ModuleDict({"hidden": hidden, "output": output})
        if config["past_labels"]:  # It starts as the user's own click rate, and the network learns the rest.
            self.head["past"] = nn.Linear(SUMMARIES, 1, bias=False)
            self.head["past"].weight.data = torch.eye(1, SUMMARIES)
        self.sequence_users = self.classify(config)

    def add_encoder(self, config: ClickSettings, width: int, user_width: int) -> int:
        """Creates the modules between the embeddings and the head. Returns the width of `head_input`."""
        llama = config["backbone"] == "LLaMA"
        self.position_embedding = None if llama else nn.Embedding(self.max_seq_length, width)
        self.blocks = nn.ModuleList(Block(config, width, user_width) for _ in range(config["n_layers"]))
        self.final_norm = nn.RMSNorm(width) if llama else nn.LayerNorm(width)
        return 2 * width + user_width

    def classify(self, config: ClickSettings) -> dict[str, str]:
        """Each parameter as private, group or public. One that fits no rule is an error, not a default."""
        owners = {}
        for name, _ in self.named_parameters():
            part = name.split(".")[2 if name.startswith("blocks.") else 0]
            if part not in _OWNERS:
                raise BadModel(f"The parameter {name} is neither private, group nor public.")
            owners[name] = "private" if part == "head" and config["private_head"] else _OWNERS[part]
            if config["federation"] == "local":
                owners[name] = "private"
            elif config["federation"] == "central" and owners[name] == "private":
                owners[name] = "public"
        return owners

    def item_vectors(self, w: ClientWeights, items: Tensor) -> Tensor:
        """(C, L) to (C, L, D)."""
        return w.look_up("item_embedding", self.item_rows[items]).flatten(2)

    def user_vectors(self, w: ClientWeights, users: Tensor) -> Tensor:
        """(C) to (C, 1, U)."""
        return w.look_up("user_embedding", self.user_rows[users]).flatten(1)[:, None]

    def encode(
        self, w: ClientWeights, batch: ClickBatch, drop: Drop = no_dropout, fixed: Tensor | None = None
    ) -> Encoded:
        """Groups that are `fixed` (C, layers) take the place of the gates' choices."""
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

    def head_input(self, w: ClientWeights, states: Tensor, items: Tensor, user: Tensor, drop: Drop) -> Tensor:
        """From three tensors (C, n, ...) to one."""
        return torch.cat([states, items, user], -1)

    def logits(
        self,
        w: ClientWeights,
        states: Tensor,
        user: Tensor,
        candidates: Tensor,
        summaries: Tensor,
        drop: Drop = no_dropout,
    ) -> Tensor:
        """(C, n) for candidates (C, n). States and summaries have n positions or 1."""
        count = candidates.shape[1]
        parts = states.expand(-1, count, -1), self.item_vectors(w, candidates), user.expand(-1, count, -1)
        out = w.linear("head.output", w.linear("head.hidden", self.head_input(w, *parts, drop)).relu())
        return (out + w.linear("head.past", summaries.to(out)) if "past" in self.head else out).squeeze(-1)

    def click_losses(
        self, w: ClientWeights, batch: ClickBatch, drop: Drop, fixed: Tensor | None = None
    ) -> tuple[Tensor, Encoded]:
        """(C) each row's mean binary cross-entropy over its real positions."""
        encoded = self.encode(w, batch, drop, fixed)
        logits = self.logits(w, encoded.states, encoded.user, batch.candidates, batch.summaries, drop)
        losses = F.binary_cross_entropy_with_logits(logits, batch.labels.to(logits), reduction="none")
        return (losses * batch.real).sum(1) / batch.real.sum(1), encoded

    def last_logits(
        self, w: ClientWeights, batch: ClickBatch, candidates: Tensor | None = None, drop: Drop = no_dropout
    ) -> Tensor:
        """(C, n) after each whole row, for `candidates` (C, n) or for the row's own last one."""
        encoded = self.encode(w, batch, drop)
        asked = batch.last(batch.candidates) if candidates is None else candidates
        return self.logits(w, batch.last(encoded.states), encoded.user, asked, batch.last(batch.summaries), drop)

    # RecBole's interface. Its trainer knows no clients, so this is one model on all the data.

    def _logits_of(self, interaction: Any, candidates: Tensor) -> Tensor:
        items, lengths = interaction[self.ITEM_SEQ], interaction[self.ITEM_SEQ_LEN]
        real = torch.arange(items.shape[1], device=items.device) < lengths[:, None]
        summaries = torch.zeros(*items.shape, SUMMARIES, device=items.device)
        if "past" in self.head:
            starts = np.arange(len(items)) * items.shape[1]
            past = ClickSummaries(interaction[self.LABEL_SEQ].flatten().cpu().numpy())
            summaries += torch.from_numpy(past.over(starts, starts + lengths.cpu().numpy())).to(items.device)[:, None]
        drop: Drop = no_dropout
        if self.training:
            drop = KeyedDropout(torch.randint(2**62, (len(items),)).numpy(), self.dropout_prob)
        batch = ClickBatch(interaction[self.USER_ID], items, real, items, summaries, real.float())
        return self.last_logits(ClientWeights(dict(self.named_parameters())), batch, candidates, drop)

    def calculate_loss(self, interaction: Any) -> Tensor:
        logits = self._logits_of(interaction, interaction[self.ITEM_ID][:, None])[:, 0]
        return F.binary_cross_entropy_with_logits(logits, interaction[self.LABEL].float())

    def predict(self, interaction: Any) -> Tensor:
        return self._logits_of(interaction, interaction[self.ITEM_ID][:, None])[:, 0].sigmoid()

    def full_sort_predict(self, interaction: Any) -> Tensor:
        users = interaction[self.USER_ID]
        items = torch.arange(self.n_items, device=users.device).expand(len(users), -1)
        return self._logits_of(interaction, items).sigmoid()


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
