"""What every click model has: embeddings of the features, a head, an owner for each weight, and RecBole's interface.

The module holds one set of initial weights. Its computation reads `ClientWeights`, so many clients run at once.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from recbole.model.abstract_recommender import SequentialRecommender
from recbole.utils import InputType
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.stateless import _reparametrize_module

from recbole_ext import registry
from recbole_ext.ctr.data import SUMMARIES, ClickBatch, ClickSummaries
from recbole_ext.ctr.layers import ClientWeights, Drop, KeyedDropout, no_dropout
from recbole_ext.ctr.settings import ClickSettings
from recbole_ext.data.view import DatasetView
from recbole_ext.errors import BadModel, quoted

_HEAD_SIZE = 32


@dataclass(frozen=True)
class Encoded:
    """What the encoder makes of a batch of C clients."""

    states: Tensor  # (C, L, D)
    user: Tensor  # (C, 1, U)
    groups: Tensor  # (C, layers), or (C, 0) with no groups.
    probabilities: Tensor | None = None  # (C, layers, groups) the gates' outputs.
    centre_steps: dict[str, Tensor] = field(default_factory=dict)  # (C, D + U) from each centre to the gate's input.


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


class ClickModel(SequentialRecommender, nn.Module):
    """A subclass makes its modules in `build`, and encodes a history in `forward`. docs/own-federated.md has more."""

    recx_task = registry.CLICKS
    input_type = InputType.POINTWISE
    private: tuple[str, ...] = ()  # The modules that stay on the client, beside the user's embedding.
    n_groups = 0
    n_items: int
    max_seq_length: int
    item_rows: Tensor
    user_rows: Tensor

    def __init__(self, config: ClickSettings, dataset: Any) -> None:
        super().__init__(config, dataset)
        self.LABEL, self.LABEL_SEQ = config["LABEL_FIELD"], config["LABEL_FIELD"] + config["LIST_SUFFIX"]
        self.dropout_prob = config["dropout_prob"]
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

    def build(self, config: ClickSettings, width: int) -> None:
        """Creates the modules that `forward` uses. An item's vector has this width."""

    def forward(self, items: Tensor) -> Tensor:
        """(B, L, D) item vectors to (B, L, D) states. The state at a position must not read later positions."""
        return items

    def add_encoder(self, config: ClickSettings, width: int, user_width: int) -> int:
        """Creates the modules between the embeddings and the head. Returns the width of `head_input`."""
        self.build(config, width)
        if changing := sorted(self.state_dict().keys() - dict(self.named_parameters(remove_duplicate=False)).keys()):
            raise BadModel(
                f"{type(self).__name__} has the buffer {changing[0]}, and clients exchange only parameters. Use "
                "LayerNorm in place of BatchNorm, and register a constant with persistent=False."
            )
        return 2 * width + user_width

    def owner(self, name: str) -> str:
        """Who holds a parameter: `private`, `group` or `public`."""
        prefixes = tuple(f"{part}." for part in ("user_embedding", *self.private))
        return "private" if f"{name}.".startswith(prefixes) else "public"

    def classify(self, config: ClickSettings) -> dict[str, str]:
        """Each parameter's owner under these settings."""
        known = {name for name, _ in (*self.named_modules(), *self.named_parameters())}
        if unknown := [part for part in self.private if part not in known]:
            raise BadModel(f"`private` names {quoted(unknown[0])}, which is no module of {type(self).__name__}.")
        owners = {}
        for name, _ in self.named_parameters():
            owners[name] = "private" if name.startswith("head.") and config["private_head"] else self.owner(name)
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
        """Calls `forward` for one client at a time, with that client's weights and random numbers.

        Groups that are `fixed` (C, layers) are for a model with gates, and take the place of their choices.
        """
        items, user, states = self.item_vectors(w, batch.items), self.user_vectors(w, batch.users), []
        shared = ("item_embedding.", "user_embedding.", "head.")
        weights = {name: w(name).unbind() for name in self.sequence_users if not name.startswith(shared)}
        seeds, was_training = drop.seeds() if isinstance(drop, KeyedDropout) else [], self.training
        self.train(bool(seeds))
        with torch.random.fork_rng(devices=[items.device] if items.is_cuda else []):
            for row, (own, length) in enumerate(zip(items.unbind(), batch.real.sum(1), strict=True)):
                if seeds:
                    torch.manual_seed(seeds[row])
                chosen = {name: rows[row % len(rows)] for name, rows in weights.items()}
                with _reparametrize_module(self, chosen, tie_weights=True):  # `functional_call` cannot be exported.
                    found = self(own[None, :length])
                if not isinstance(found, Tensor) or found.shape != own[None, :length].shape:
                    raise BadModel(
                        f"The forward of {type(self).__name__} should keep the shape (B, L, D) of its input."
                    )
                states.append(torch.cat([found[0], own[length:] * 0]))
        self.train(was_training)
        return Encoded(torch.stack(states), user, batch.items[:, :0])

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
