"""One round of a click model: what C clients compute, and how the server averages it.

Every tensor of the clients has the client axis first.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext.ctr.data import ClickBatch
from recbole_ext.ctr.layers import ClientWeights, Drop
from recbole_ext.ctr.mrff import MRFF, Encoded, balance_loss
from recbole_ext.ctr.settings import ClickSettings
from recbole_ext.federated.privacy import clipped, with_gaussian_noise
from recbole_ext.federated.strategy import Tensors, Upload
from recbole_ext.ops.cpu.kernel import Floats, fits_kernels, kernel, share, workers

SHARES = "group shares"  # (layers, groups) of the last round's participants; zeros before the first.
SERVER_ONLY = "kept: "  # Names that start like this are never broadcast.
MEMBERSHIP = SERVER_ONLY + "group membership"  # (clients, layers) as last reported, or -1. Not kept under noise.
MOMENTS = SERVER_ONLY + "moments of "  # (2, ...) Adam's, for a weight whose uploads are gradients.
BETAS = 0.9, 0.999
# Under Gaussian noise the groups' sizes need noise too, because the shares and the divisors come from them. A client's
# choice of groups takes this fraction of the squared norm that `clip_update` allows, and its update takes the rest.
_FOR_GROUP_SIZES = 0.1
_ADAM_EPS = 1e-8


def update_limit(settings: ClickSettings) -> float | None:
    """The L2 norm to which a client's update is clipped."""
    if settings["clip_update"] and settings["noise_multiplier"] and settings["n_groups"]:
        return settings["clip_update"] * (1 - _FOR_GROUP_SIZES) ** 0.5
    return settings["clip_update"]


class GroupAveraging:
    """One round's aggregation of the uploads of click clients."""

    def __init__(
        self, server: Tensors, layer_of: dict[str, int], expected: float, round_: int, settings: ClickSettings
    ) -> None:
        """`layer_of` names the parameters that have a row for each group. `expected` is the mean number of uploads."""
        self._server, self._layer_of, self._expected = server, layer_of, expected
        self._round, self._settings = round_, settings
        weights = (name for name in server if not name.startswith((SHARES, SERVER_ONLY)))
        self._sums = {name: torch.zeros_like(server[name]) for name in weights}
        self._members, self._membership = torch.zeros_like(server[SHARES]), server[MEMBERSHIP].clone()
        self._count = self._compared = self._switched = 0

    def add(self, upload: Upload) -> None:
        groups, noisy = upload.metadata.get("groups"), self._settings["noise_multiplier"]
        # A site can override its settings, so the guarantee does not rely on the clients' own clipping.
        for name, update in clipped(upload.updates, update_limit(self._settings) if noisy else None).items():
            if groups is not None and name in self._layer_of:
                self._sums[name].index_add_(0, groups[:, self._layer_of[name]], update)
            else:
                self._sums[name] += update.sum(0)
        self._count += len(upload.clients)
        if groups is not None:
            self._members += torch.nn.functional.one_hot(groups, self._members.shape[1]).sum(0)
        if groups is not None and not noisy:
            before = self._membership[upload.clients]
            self._compared += int((before >= 0).sum())
            self._switched += int(((before >= 0) & (before != groups)).sum())
            self._membership[upload.clients] = groups

    def _adam(self, moments: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """The new moments, and the step."""
        first, second = moments[0].lerp(gradient, 1 - BETAS[0]), moments[1].lerp(gradient.square(), 1 - BETAS[1])
        size = (second / (1 - BETAS[1] ** self._round)).sqrt() + 1e-8
        step = -self._settings["learning_rate"] * first / (1 - BETAS[0] ** self._round) / size
        return torch.stack([first, second]), step

    def _noisy_members(self) -> Tensor:
        """(layers, groups) the groups' sizes with Gaussian noise. A client adds 1 to one group in each layer."""
        if not self._members.numel():
            return self._members
        weight = (self._settings["clip_update"] or 0) * (_FOR_GROUP_SIZES / len(self._members)) ** 0.5
        return with_gaussian_noise({SHARES: weight * self._members}, self._settings)[SHARES] / weight

    def finish(self) -> tuple[Tensors, dict[str, Any]]:
        count: float = self._count
        members = divisors = self._members
        if self._settings["noise_multiplier"]:  # No exact count may reach the server's state.
            count, members = self._expected, self._noisy_members().clamp(min=1)
            divisors = members.clamp(min=count / max(1, members.shape[1]))  # A small one would magnify the noise.
        server = self._server | {MEMBERSHIP: self._membership}
        for name, total in with_gaussian_noise(self._sums, self._settings).items():
            senders = total.new_tensor(count)
            if name in self._layer_of:
                senders = divisors[self._layer_of[name]].view(-1, *[1] * (total.ndim - 1))
            change = total / senders.where(senders > 0, 1)
            if MOMENTS + name in server:
                server[MOMENTS + name], change = self._adam(server[MOMENTS + name], change)
            server[name] = server[name] + torch.where(senders > 0, change, 0)
        if not members.any():
            return server, {}
        server[SHARES] = members / members.sum(1, keepdim=True)
        switching = round(self._switched / self._compared, 4) if self._compared else None
        shares = server[SHARES].double().round(decimals=4).tolist()
        return server, {"group_shares": shares, "group_switching": switching}


@kernel
def _signs(worker: int, workers: int, gradient: Floats, size: int, rate: Floats, out: Floats) -> None:
    (begin, end), factor = share(size, worker, workers), -rate[0]
    for i in range(begin, end):
        out[i] = gradient[i] / (abs(gradient[i]) + np.float32(_ADAM_EPS)) * factor


def fresh_adam_step(gradient: Tensor, rate: float) -> Tensor:
    """The first step of a new Adam: about the rate times the gradient's sign."""
    if not fits_kernels(gradient):
        return gradient / (gradient.abs() + _ADAM_EPS) * -rate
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
        size = (self._second / (1 - BETAS[1] ** self._count)).sqrt_().add_(_ADAM_EPS)
        return self._first / size * (-self._rate / (1 - BETAS[0] ** self._count))


class LocalTraining:
    """`local_epochs` steps on one batch. A client stays in the groups that its gates chose in the first step."""

    def __init__(self, model: MRFF, settings: ClickSettings) -> None:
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
        gradients = torch.autograd.grad(total, list(weights.used.values()))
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
