"""AutoCDSR (arXiv 2505.21811): a transformer with a penalty on attention between domains.

Domains enter the penalty only, so prediction is the backbone's own. training/pareto.py chooses the weight.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from recbole_ext.config.settings import Settings
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.interface import Loss
from recbole_ext.next_item.models.layers.cross_domain import (
    attention_entropy,
    attention_share,
    cross_domain_pairs,
    random_pairs,
)
from recbole_ext.next_item.models.transformer import TransformerRecommender
from recbole_ext.next_item.models.view import Domains


class AutoCDSR(TransformerRecommender):
    def __init__(self, config: Settings, dataset: Any, *, causal: bool | None = None) -> None:
        super().__init__(config, dataset, masked=config["backbone"] == "BERT4Rec", causal=causal)
        self.domains = Domains(config, dataset)
        self.fixed_weight = None if isinstance(config["penalty_weight"], str) else config["penalty_weight"]
        self.warmup_epochs, self.warming_up = config["penalty_warmup"], False
        self.penalty_kind = config["penalty"] if "penalty" in config else "domains"  # noqa: SIM401

    def start_epoch(self, epoch: int) -> None:
        self.warming_up = epoch <= self.warmup_epochs

    def pack(self, interaction: Any) -> Batch:
        batch = super().pack(interaction)
        domains, of_targets = self.domains.of_interaction(interaction, batch)
        return replace(batch, domains=domains, target_domains=of_targets)

    def penalty(self, batch: Batch, maps: list[Tensor], share: Tensor) -> Tensor:
        """The other two kinds are controls: if they do as well, the gain is mere regularisation."""
        assert batch.domains is not None
        if self.penalty_kind == "entropy":
            return attention_entropy(maps, batch.layout, self.max_seq_length + 1)
        if self.penalty_kind == "random_pairs":
            pairs = random_pairs(cross_domain_pairs(batch.domains, batch.layout), batch.layout)
            return attention_share(maps, pairs, len(batch.items))
        return share

    def batch_loss(self, batch: Batch) -> Loss:
        maps: list[Tensor] = []
        batch = self.cloze.for_training(batch) if self.cloze else batch
        main = self.recommendation_loss(batch, maps)
        share = self.cross_domain_share(batch, maps)
        penalty = self.penalty(batch, maps, share)
        logs = {"recommendation_loss": main, "penalty_loss": penalty, "cross_domain_attention": share}
        weight = 0.0 if self.warming_up else self.fixed_weight
        if weight is None:
            return Loss(main, logs, penalty)
        return Loss(main + weight * penalty if weight else main, logs | {"penalty_weight": main.new_full((), weight)})
