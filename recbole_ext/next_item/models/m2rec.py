"""M2Rec (arXiv 2505.04445): Mamba4Rec with a Fourier filter, frozen item text and a gate.

This follows the paper. The authors' code has none of the three in working form; see docs/models.md.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from torch import Tensor, nn

from recbole_ext.config.kinds import Needs, Unless, one_of
from recbole_ext.errors import InputError
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.inputs import has_times, text_of
from recbole_ext.next_item.models.interface import Loss
from recbole_ext.next_item.models.layers.filters import FilteredMamba, FilterSettings, gaps_in_seconds
from recbole_ext.next_item.models.layers.text import TextGate, TextProjection
from recbole_ext.next_item.models.mamba4rec import Mamba4Rec
from recbole_ext.ops.layers import pick

_GAP_BUCKETS = 32  # Powers of two of seconds. One more stands for the first position.


class M2RecSettings(FilterSettings):
    """properties/model/M2Rec.yaml describes each of these."""

    text_in_items: Annotated[bool, Needs("use_text")]
    text_fusion: Annotated[str, one_of("output", "input", "none"), Needs("use_text")]
    text_gate: Annotated[str, one_of("scalar", "position", "fixed"), Needs("use_text"), Unless("text_fusion", "none")]


class M2Rec(Mamba4Rec):
    """Mamba4Rec with a filter in each Mamba block, and a gate that mixes in item text."""

    Settings = M2RecSettings

    @staticmethod
    def check_settings(settings: M2RecSettings) -> Iterator[str]:
        if settings["use_text"] and settings["text_fusion"] == "none" and not settings["text_in_items"]:
            yield "with text_fusion none and text_in_items false, nothing reads the text. Set use_text false"

    def __init__(self, config: M2RecSettings, dataset: Any) -> None:
        super().__init__(config, dataset)
        width, mode, std = config["hidden_size"], config["filter_mode"], config["initializer_range"]
        self.causal = mode != "circular"
        self.needs_times = mode == "time"
        if self.needs_times and not has_times(config, dataset):
            raise InputError(f"filter_mode time needs timestamps, and {config['dataset']} has none.")
        self.gap_embedding = nn.Embedding(_GAP_BUCKETS + 1, width) if self.needs_times else None
        self.fusion = config["text_fusion"] if config["use_text"] else "none"
        if self.fusion != "none":
            self.text_branch = TextProjection(text_of(config, dataset), width, config["text_learning_rate"])
            self.gate = TextGate(width, config["text_gate"])
        self.initialise(std, config["mamba_init"])

    def wants_text_in_items(self, config: M2RecSettings) -> bool:
        return config["use_text"] and config["text_in_items"]

    def mixer(self, config: M2RecSettings) -> nn.Module:
        return FilteredMamba(config)

    def encode(self, batch: Batch) -> Tensor:
        x = self.embed_batch(batch)
        if self.fusion == "input":
            x = self.gate(self.text_branch(batch.items), x)
        if self.gap_embedding:
            buckets = np.minimum(np.log2(1 + gaps_in_seconds(batch)).astype(np.int64), _GAP_BUCKETS - 1)
            buckets[batch.layout.offsets[:-1]] = _GAP_BUCKETS
            x = x + self.gap_embedding(batch.layout.tensor(buckets))
        states = self.run_layers(x, batch)
        return self.gate(self.text_branch(pick(batch.items, batch.at)), states) if self.fusion == "output" else states

    def batch_loss(self, batch: Batch) -> Loss:
        loss = super().batch_loss(batch)
        return loss if self.fusion == "none" else Loss(loss.total, {"text_gate": self.gate.weights.clone()})
