"""A fading mean of the weights over steps. It is what is validated and kept, while training goes on without it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_STEPS = "steps"


class WeightAverage:
    def __init__(self, model: nn.Module, decay: float) -> None:
        """With a decay of 0 it does nothing."""
        named = {name: weight.detach() for name, weight in model.named_parameters()} if decay else {}
        self._decay, self._weights = decay, list(named.values())
        self._means = [weight.clone() for weight in self._weights]
        # What a checkpoint holds. Loading one fills these in place.
        self.state: dict[str, Tensor] = {}
        if named:
            self.state = {f"of {name}": mean for name, mean in zip(named, self._means, strict=True)}
            self.state[_STEPS] = torch.zeros((), dtype=torch.long)

    def update(self) -> None:
        """Early steps count for more, so that the initial weights are no part of the mean."""
        if self.state:
            share = (1 - self._decay) / (1 - self._decay ** int(self.state[_STEPS].add_(1)))
            torch._foreach_lerp_(self._means, self._weights, share)

    def _swap(self) -> None:
        for weight, mean in zip(self._weights, self._means, strict=True):
            current = weight.clone()
            weight.copy_(mean)
            mean.copy_(current)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()
