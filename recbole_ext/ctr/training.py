"""What C clients of a click model compute in one round.

Every tensor of the clients has the client axis first.
"""

import numpy as np
import torch
from torch import Tensor

from recbole_ext.ctr.base import ClickModel, Encoded
from recbole_ext.ctr.data import ClickBatch
from recbole_ext.ctr.layers import ClientWeights, Drop
from recbole_ext.ctr.mrff import balance_loss
from recbole_ext.ctr.settings import ClickSettings
from recbole_ext.federated.messages import Tensors
from recbole_ext.ops.cpu.kernel import Floats, fits_kernels, kernel, share, workers

BETAS, ADAM_EPS = (0.9, 0.999), 1e-8
SHARES = "group shares"  # (layers, groups) of the last round's participants; zeros before the first.


@kernel
def _signs(worker: int, workers: int, gradient: Floats, size: int, rate: Floats, out: Floats) -> None:
    (begin, end), factor = share(size, worker, workers), -rate[0]
    for i in range(begin, end):
        out[i] = gradient[i] / (abs(gradient[i]) + np.float32(ADAM_EPS)) * factor


def fresh_adam_step(gradient: Tensor, rate: float) -> Tensor:
    """The first step of a new Adam: about the rate times the gradient's sign."""
    if not fits_kernels(gradient):
        return gradient / (gradient.abs() + ADAM_EPS) * -rate
    _signs(workers(), gradient.contiguous(), gradient.numel(), rate, out := torch.empty(gradient.shape))
    return out


class _Adam:
    """One parameter's optimiser, which is new in every round."""

    def __init__(self, rate: float) -> None:
        self._rate, self._count = rate, 0

    def step(self, gradient: Tensor) -> Tensor:
        self._count += 1
        if self._count == 1:  # Most rounds have one step, and need no moments.
            self._first = gradient
            return fresh_adam_step(gradient, self._rate)
        if self._count == 2:
            self._first, self._second = self._first * (1 - BETAS[0]), self._first.square() * (1 - BETAS[1])
        self._first.lerp_(gradient, 1 - BETAS[0])
        self._second.lerp_(gradient.square(), 1 - BETAS[1])
        size = (self._second / (1 - BETAS[1] ** self._count)).sqrt_().add_(ADAM_EPS)
        return self._first / size * (-self._rate / (1 - BETAS[0] ** self._count))


class LocalTraining:
    """`local_epochs` steps on one batch. A client stays in the groups that its gates chose in the first step."""

    def __init__(self, model: ClickModel, settings: ClickSettings) -> None:
        self._model, self._settings = model, settings
        by_server = settings["server_adam"] and settings["federation"] == "federated"
        shared = [
            name for name, owner in model.sequence_users.items() if owner != "private" and not name.endswith(".centre")
        ]
        # For these weights a client uploads the mean of its gradients. For the others it uploads their change.
        self.by_server_adam = {name for name in shared if by_server and not self._is_sgd_gate(name)}

    def _is_sgd_gate(self, name: str) -> bool:
        return ".gate." in name and bool(self._settings["gate_learning_rate"])

    def _gradients(
        self, weights: ClientWeights, batch: ClickBatch, drop: Drop, groups: Tensor | None
    ) -> tuple[Tensor, Encoded, Tensors]:
        losses, encoded = self._model.click_losses(weights, batch, drop, groups)
        total, settings = losses.sum(), self._settings
        if encoded.probabilities is not None:
            shares = weights.constant(SHARES)
            balance = balance_loss(shares, encoded.probabilities, encoded.groups, settings["balance_form"])
            total = total + settings["balance_weight"] * balance.sum()
        gradients = torch.autograd.grad(total, list(weights.used.values()), materialize_grads=True)
        return losses.detach(), encoded, dict(zip(weights.used, gradients, strict=True))

    def _step(self, name: str, gradient: Tensor, optimisers: dict[str, _Adam]) -> Tensor:
        settings = self._settings
        if name in self.by_server_adam:
            return -settings["local_learning_rate"] * gradient
        if self._is_sgd_gate(name):
            return -(settings["gate_learning_rate"] or 0) * gradient
        private = self._model.sequence_users[name] == "private" and settings["federation"] != "local"
        rate = (private and settings["private_learning_rate"]) or settings["learning_rate"]
        return optimisers.setdefault(name, _Adam(rate)).step(gradient)

    def run(self, server: Tensors, private: Tensors, batch: ClickBatch, drop: Drop) -> tuple[Tensors, Tensor, Tensor]:
        """The update of every weight, the losses before the first step (C), and the groups (C, layers)."""
        epochs, clients = self._settings["local_epochs"], len(batch.users)
        start = ClientWeights(server, private, tracked=clients)
        losses, encoded, gradients = self._gradients(start, batch, drop, None)
        as_gradients, optimisers = self.by_server_adam if epochs == 1 else (), dict[str, _Adam]()
        changes = {n: g if n in as_gradients else self._step(n, g, optimisers) for n, g in gradients.items()}
        for _ in range(epochs - 1):
            moved = {name: start.used[name].detach() + change for name, change in changes.items()}
            _, _, gradients = self._gradients(
                ClientWeights(server, moved, tracked=clients), batch, drop, encoded.groups
            )
            for name, gradient in gradients.items():
                weight = 0 if name in private else self._settings["proximal_weight"]
                changes[name] += self._step(name, gradient.add(changes[name], alpha=weight), optimisers)
        for name in self.by_server_adam if epochs > 1 else ():
            changes[name] /= -self._settings["local_learning_rate"] * epochs
        return changes | encoded.centre_steps, losses, encoded.groups
