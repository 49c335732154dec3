"""HSTU (Zhai et al., arXiv 2402.17152): attention with no softmax, and a bias for positions and times."""

from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.config.kinds import Count, Mark
from recbole_ext.data.dataset import SECONDS
from recbole_ext.errors import BadArgument, BadSetting
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.models.inputs import has_times
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.attention import heads_first
from recbole_ext.ops.layers import Dropout, pick
from recbole_ext.ops.layout import Layout, on_host

_TIME_BUCKETS, _BUCKET_WIDTH = 129, 0.301  # The width is in natural logarithms of seconds.
_EXTRA_SLOTS = 11  # The published runs divide by the window plus this.


class HSTUSettings(NextItemSettings):
    """properties/model/HSTU.yaml describes each of these."""

    head_size: Annotated[Count | None, Mark.SIZE]
    time_bias: bool
    use_target_time: Annotated[bool, Mark.CONTROL]


def time_buckets(batch: Batch, from_target: bool) -> list[Tensor]:
    """One (b, l, l) per bucket of the layout: the class of the time from each key to each query, or to its target."""
    if batch.seconds is None:
        raise BadArgument("This model reads when each event happened, so a history needs its times. See --times.")
    layout, asked = batch.layout, batch.seconds
    if from_target:
        asked = np.roll(batch.seconds, -1)
        ends = np.searchsorted(on_host(batch.at), layout.offsets[1:] - 1)
        ends = ends if batch.target_rows is None else np.searchsorted(batch.target_rows, ends)
        asked[layout.offsets[1:] - 1] = batch.target_columns[SECONDS][ends]
    found = []
    for tokens, _ in layout.for_attention.host_buckets:
        gaps: Any = abs(asked[tokens][:, :, None] - batch.seconds[tokens][:, None, :])
        if torch.jit.is_tracing():  # The times are then a tensor.
            found.append((gaps.float().clamp(min=1).log() / _BUCKET_WIDTH).clamp(max=_TIME_BUCKETS - 1).long())
            continue
        classes = np.minimum(np.log(np.maximum(gaps.astype(np.float32), 1)) / _BUCKET_WIDTH, _TIME_BUCKETS - 1)
        found.append(layout.tensor(classes.astype(np.int64)))
    return found


class HSTUBlock(nn.Module):
    """One projection gives the gate, values, queries and keys. The heads share the two tables of biases."""

    def __init__(self, config: HSTUSettings, timed: bool) -> None:
        super().__init__()
        width, self.heads, length = config["hidden_size"], config["n_heads"], config["MAX_ITEM_LIST_LENGTH"]
        inner = self.heads * (config["head_size"] or width // self.heads)
        self.eps, self.divisor = config["layer_norm_eps"], length + _EXTRA_SLOTS
        self.projection, self.output = nn.Linear(width, 4 * inner, bias=False), nn.Linear(inner, width)
        self.by_distance = nn.Parameter(config["initializer_range"] * torch.randn(length))
        self.by_time = nn.Parameter(config["initializer_range"] * torch.randn(_TIME_BUCKETS)) if timed else None
        self.dropout = Dropout(config["dropout_prob"])
        nn.init.normal_(self.projection.weight, std=config["initializer_range"])
        nn.init.xavier_uniform_(self.output.weight)

    def forward(self, x: Tensor, layout: Layout, times: list[Tensor], at: Tensor | None) -> Tensor:
        """(T, D) to (T, D), or to (M, D) at the given tokens."""
        gate, *parts = F.silu(self.projection(F.layer_norm(x, [self.output.out_features], eps=self.eps))).chunk(
            4, dim=1
        )
        buckets, outputs = (heads_first(part.unflatten(1, (self.heads, -1)), layout) for part in parts), []
        for index, (value, query, key) in enumerate(zip(*buckets, strict=True)):
            places = torch.arange(layout.for_attention.buckets[index].tokens.shape[1], device=x.device)
            together, most = layout.for_attention.buckets[index].together, len(self.by_distance) - 1
            bias = self.by_distance[(places[:, None] - places).abs().clamp_(max=most)]
            if self.by_time is not None:
                bias = bias + self.by_time.index_select(0, times[index].flatten()).view_as(times[index])[:, None]
            weights = F.silu(query @ key.mT + bias).tril()
            outputs.append(((weights if together is None else weights * together) @ value).transpose(1, 2))
        mixed = pick(layout.for_attention.collect(outputs).flatten(1), at) / self.divisor
        gated = pick(gate, at) * F.layer_norm(mixed, [self.output.in_features], eps=self.eps)
        return pick(x, at) + self.output(self.dropout(gated))


class HSTU(PackedRecommender):
    """A stack of HSTU blocks. Its defaults score by cosine, against uniform negatives."""

    Settings = HSTUSettings

    def __init__(self, config: HSTUSettings, dataset: Any) -> None:
        super().__init__(config, dataset)
        self.needs_times = config["time_bias"] and has_times(config, dataset)
        self.reads_target_time = config["use_target_time"]
        if self.reads_target_time and not self.needs_times:
            raise BadSetting("use_target_time needs time_bias, and data with timestamps.")
        self.initialise(config["initializer_range"])  # The layers below have initial values of their own.
        self.position_embedding = nn.Embedding(self.max_seq_length, config["hidden_size"])
        nn.init.xavier_normal_(self.position_embedding.weight)
        self.dropout = Dropout(config["dropout_prob"])
        self.layers = nn.ModuleList(HSTUBlock(config, self.needs_times) for _ in range(config["n_layers"]))

    def encode(self, batch: Batch) -> Tensor:
        x = self.embed_batch(batch)
        x = self.dropout(x * x.shape[1] ** 0.5 + self.position_embedding(batch.layout.positions))
        times = time_buckets(batch, self.reads_target_time) if self.needs_times else []
        for layer in self.layers:
            x = layer(x, batch.layout, times, batch.at if layer is self.layers[-1] else None)
        return x
