"""MRFF's server: an unweighted mean for public weights, and each group's mean over its own members."""

from typing import Any

import torch
from torch import Tensor

from recbole_ext.ctr.settings import ClickSettings
from recbole_ext.federated.messages import Tensors, Upload
from recbole_ext.federated.privacy import clipped, with_gaussian_noise

SHARES = "group shares"  # (layers, groups) of the last round's participants; zeros before the first.
SERVER_ONLY = "kept: "  # Names that start like this are never broadcast.
MEMBERSHIP = SERVER_ONLY + "group membership"  # (clients, layers) as last reported, or -1. Not kept under noise.
MOMENTS = SERVER_ONLY + "moments of "  # (2, ...) Adam's, for a weight whose uploads are gradients.
BETAS = 0.9, 0.999
# Under Gaussian noise the groups' sizes need noise too, because the shares and the divisors come from them. A client's
# choice of groups takes this fraction of the squared norm that `clip_update` allows, and its update takes the rest.
_FOR_GROUP_SIZES = 0.1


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
