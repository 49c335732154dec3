"""FedAli's layer: alignment with prototypes (arXiv 2411.10595). M tokens meet K prototypes of width D."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.ops.layers import unit_vectors
from recbole_ext.ops.transport import best_prototypes, best_tokens, fused_plan, pot_plan


class ALP(nn.Module):
    """Mixes each token with a gated prototype, and scales it to unit length. Put it before attention.

    The two banks are buffers. Training matches tokens to `global_bank` and moves `local_bank` towards them;
    inference matches them to `local_bank`. With `matching="cosine"` a token ignores the others in its batch.
    With `rescale`, the output has the length √D that a layer norm gives, in place of 1.
    """

    local_bank: Tensor
    global_bank: Tensor

    def __init__(
        self,
        width: int,
        prototypes: int,
        *,
        beta: float = 0.2,
        decay: float = 0.999,
        epsilon: float = 0.05,
        iterations: int = 3,
        matching: str = "sinkhorn",
        update: str = "soft",
        glu: bool = True,
        inference_bank: str = "local",
        fused: bool = True,
        rescale: bool = False,
    ) -> None:
        super().__init__()
        known = matching in ("sinkhorn", "cosine"), update in ("soft", "hard"), inference_bank in ("local", "global")
        if not all(known):
            raise ValueError(
                "matching is sinkhorn or cosine; update is soft or hard; inference_bank is local or global"
            )
        self.beta, self.decay, self.epsilon, self.iterations = beta, decay, epsilon, iterations
        self.matching, self.update, self.inference_bank = matching, update, inference_bank
        self.plan, self.rescale = fused_plan if fused else pot_plan, rescale
        self.glu = nn.Linear(width, 2 * width) if glu else None
        self.register_buffer("local_bank", torch.randn(prototypes, width))
        self.register_buffer("global_bank", torch.randn(prototypes, width))

    def forward(self, x: Tensor) -> Tensor:
        """(..., D) to (..., D)."""
        tokens = x.reshape(-1, x.shape[-1])
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            bank, matches = self._match(tokens.to(self.local_bank.dtype))
        if len(bank) > len(tokens):  # Gate the tokens' prototypes or the whole bank, whichever has fewer rows.
            gated = self._gated(bank.index_select(0, matches))
        else:
            gated = self._gated(bank.clone()).index_select(0, matches)  # A later call may change the bank in place.
        mixed = unit_vectors(torch.add(gated.to(x.dtype), tokens, alpha=1 - self.beta)).view_as(x)
        return mixed * x.shape[-1] ** 0.5 if self.rescale else mixed

    def _gated(self, prototypes: Tensor) -> Tensor:
        return self.beta * (F.glu(self.glu(prototypes)) if self.glu else prototypes)

    def _affinity(self, bank: Tensor, tokens: Tensor) -> Tensor:
        """(K, M) the matching weight of each prototype and token."""
        bank, tokens = unit_vectors(bank), unit_vectors(tokens)
        if self.matching == "cosine":
            return (bank @ tokens.T).sub_(1).div_(self.epsilon).exp_()
        return self.plan(bank, tokens, self.epsilon, self.iterations)

    def _match(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The bank in use, and each token's row in it (M)."""
        if not self.training:
            bank = self.local_bank if self.inference_bank == "local" else self.global_bank
            return bank, best_prototypes(self._affinity(bank, tokens))
        of_local, of_global = self._affinity(torch.cat([self.local_bank, self.global_bank]), tokens).chunk(2)
        self.local_bank.lerp_(self._targets(of_local, tokens), 1 - self.decay)
        return self.global_bank, best_prototypes(of_global)

    def _targets(self, affinity: Tensor, tokens: Tensor) -> Tensor:
        """(K, D) where each local prototype moves: to its best tokens or, if hard, to those that chose it."""
        if self.update == "hard":
            chosen = best_prototypes(affinity)
            counts = tokens.new_zeros(len(affinity), 1).index_add_(0, chosen, tokens.new_ones(len(tokens), 1))
            sums = torch.zeros_like(self.local_bank).index_add_(0, chosen, tokens)
            return torch.where(counts > 0, sums / counts, self.local_bank)
        weights, best = best_tokens(affinity, -(-len(tokens) // len(affinity)))
        return F.embedding_bag(best, tokens, mode="sum", per_sample_weights=weights / weights.sum(1, keepdim=True))
