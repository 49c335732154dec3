"""AutoCDSR (arXiv 2505.21811): a transformer with a penalty on attention between domains.

Domains enter the penalty only, so prediction is the backbone's own. ../training/pareto.py chooses the weight.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor

from recbole_ext.config.kinds import Added, Count, CountOrZero, Needs, NonNegative, one_of, word_or
from recbole_ext.data.dataset import DOMAINS
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.inputs import Domains
from recbole_ext.next_item.models.interface import Loss
from recbole_ext.next_item.models.layers import cross_domain
from recbole_ext.next_item.models.transformer import TransformerRecommender, TransformerSettings


class AutoCDSRSettings(TransformerSettings):
    """properties/model/AutoCDSR.yaml describes each of these."""

    backbone: Annotated[str, one_of("SASRec", "BERT4Rec")]
    penalty: Annotated[str, one_of("domains", "random_pairs", "entropy")]
    penalty_weight: Annotated[Any, word_or(NonNegative, "a number of at least 0", "pareto", "mgda")]
    penalty_warmup: CountOrZero
    preference_count: Annotated[Count, Field(le=100), Added(2, 2), Needs("penalty_weight", "pareto")]
    preference_index: Annotated[CountOrZero | None, Added(2, None), Needs("penalty_weight", "pareto")]
    pareto_item_table: Annotated[bool, Needs("penalty_weight", "pareto", "mgda")]
    pareto_rescale: Annotated[bool, Needs("penalty_weight", "pareto", "mgda")]


class AutoCDSR(TransformerRecommender):
    """SASRec or BERT4Rec, with a second loss whose weight is fixed or chosen at each step."""

    Settings: ClassVar[type] = AutoCDSRSettings

    @staticmethod
    def check_settings(settings: AutoCDSRSettings) -> Iterator[str]:
        if (settings["preference_index"] or 0) > settings["preference_count"]:
            yield "preference_index cannot be more than preference_count"

    def __init__(self, config: AutoCDSRSettings, dataset: Any, *, causal: bool | None = None) -> None:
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
        batch.columns[DOMAINS] = domains
        batch.target_columns.update({} if of_targets is None else {DOMAINS: of_targets})
        return batch

    def penalty(self, batch: Batch, maps: list[Tensor], share: Tensor) -> Tensor:
        """The other two kinds are controls: if they do as well, the gain is mere regularisation."""
        assert batch.domains is not None
        if self.penalty_kind == "entropy":
            return cross_domain.attention_entropy(maps, batch.layout, self.max_seq_length + 1)
        if self.penalty_kind == "random_pairs":
            real = cross_domain.cross_domain_pairs(batch.domains, batch.layout)
            pairs = cross_domain.random_pairs(real, batch.layout)
            return cross_domain.attention_share(maps, pairs, len(batch.items))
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
