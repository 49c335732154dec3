"""An exponential moving average of the weights. It is validated and kept, while training goes on without it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel


class WeightAverage:
    """With a decay of 0 it does nothing. `state` is what a checkpoint holds, and loading one fills it in place."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        named = dict(model.named_parameters()) if decay else {}
        self._decay, self._weights = decay, nn.ParameterList(named.values())
        self._average = AveragedModel(self._weights, multi_avg_fn=self._step)
        self._means = [mean.detach() for mean in self._average.parameters()]
        self.state: dict[str, Tensor] = {f"of {name}": mean for name, mean in zip(named, self._means, strict=True)}
        self.state |= {"steps": self._average.n_averaged} if named else {}

    def _step(self, means: Any, weights: Any, _: object) -> None:
        """With Adam's bias correction, so that the initial weights are no part of the average."""
        torch._foreach_lerp_(means, weights, (1 - self._decay) / (1 - self._decay ** (int(self.state["steps"]) + 1)))

    def update(self) -> None:
        if self.state:
            self._average.update_parameters(self._weights)

    @contextmanager
    def applied(self) -> Iterator[None]:
        pairs = zip(self._weights, self._means, strict=True)
        current = [(weight.detach(), weight.detach().clone(), mean) for weight, mean in pairs]
        try:
            for weight, _, mean in current:
                weight.copy_(mean)
            yield
        finally:
            for weight, saved, _ in current:
                weight.copy_(saved)
