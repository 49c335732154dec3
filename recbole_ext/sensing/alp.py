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
    ) -> None:
        super().__init__()
        known = matching in ("sinkhorn", "cosine"), update in ("soft", "hard"), inference_bank in ("local", "global")
        if not all(known):
            raise ValueError(
                "matching is sinkhorn or cosine; update is soft or hard; inference_bank is local or global"
            )
        self.beta, self.decay, self.epsilon, self.iterations = beta, decay, epsilon, iterations
        self.matching, self.update, self.inference_bank = matching, update, inference_bank
        self.plan = fused_plan if fused else pot_plan
        self.glu = nn.Linear(width, 2 * width) if glu else None
        self.register_buffer("local_bank", torch.randn(prototypes, width))
        self.register_buffer("global_bank", torch.randn(prototypes, width))

    def forward(self, x: Tensor) -> Tensor:
        """(..., D) to (..., D)."""
        tokens = x.reshape(-1, x.shape[-1])
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            bank, matches = self._match(tokens.to(self.local_bank.dtype))
        used, places = matches.unique(return_inverse=True)  # Tokens share prototypes, so each is gated once.
        chosen = bank.index_select(0, used)
        gated = self.beta * (F.glu(self.glu(chosen)) if self.glu else chosen)
        mixed = torch.add(gated.to(x.dtype).index_select(0, places), tokens, alpha=1 - self.beta)
        return unit_vectors(mixed).view_as(x)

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
            counts = torch.bincount(chosen, minlength=len(affinity))[:, None]
            sums = torch.zeros_like(self.local_bank).index_add_(0, chosen, tokens)
            return torch.where(counts > 0, sums / counts, self.local_bank)
        weights, best = best_tokens(affinity, -(-len(tokens) // len(affinity)))
        return F.embedding_bag(best, tokens, mode="sum", per_sample_weights=weights / weights.sum(1, keepdim=True))
