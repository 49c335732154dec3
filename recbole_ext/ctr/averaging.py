"""How a site sums the uploads of click clients, and how the server applies the sums."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ctr.settings import ClickSettings
from recbole_ext.ctr.training import ADAM_EPS, BETAS, SHARES
from recbole_ext.federated.messages import SERVER_ONLY, USED, Tensors, Totals, Upload
from recbole_ext.federated.privacy import with_gaussian_noise
from recbole_ext.federated.strategy import MOMENTS, adam_step

GROUPS = "groups"  # In an upload: (C, layers) each client's choices.
MEMBERSHIP = "group membership"  # In the private state: (layers) the client's last groups, or -1.
_MEMBERS, _COMPARED, _SWITCHED = "members of the groups", "choices compared", "choices switched"
# Under Gaussian noise the groups' sizes need noise too, because the shares and the divisors come from them. A client's
# choice of groups takes this fraction of the squared norm that `clip_update` allows, and its update takes the rest.
_FOR_GROUP_SIZES = 0.1


def update_limit(settings: ClickSettings) -> float | None:
    """The L2 norm to which a client's update is clipped."""
    if settings["clip_update"] and settings["noise_multiplier"] and settings["n_groups"]:
        return settings["clip_update"] * (1 - _FOR_GROUP_SIZES) ** 0.5
    return settings["clip_update"]


class GroupAveraging:
    """Public weights are averaged over all clients, and a group's weights over that group's members."""

    def __init__(self, owners: dict[str, str], settings: ClickSettings) -> None:
        self._layer_of = {name: int(name.split(".")[1]) for name, owner in owners.items() if owner == "group"}
        self._settings = settings

    def add(self, upload: Upload, totals: Totals) -> None:
        groups, count = upload.metadata.get(GROUPS), self._settings["n_groups"]
        for name, update in upload.updates.items():
            if groups is not None and name in self._layer_of:
                total = totals.sums.setdefault(name, update.new_zeros(count, *update.shape[1:]))
                total.index_add_(0, groups[:, self._layer_of[name]], update)
            else:
                totals.add({name: update.sum(0)})
        if groups is not None:
            totals.add({_MEMBERS: F.one_hot(groups, count).sum(0)})

    def count_switches(self, before: Tensor, groups: Tensor, totals: Totals) -> None:
        """Both are (C, layers). The counts have no noise, so a run with a privacy guarantee does without them."""
        if not self._settings["noise_multiplier"]:
            totals.add({_COMPARED: (before >= 0).sum(), _SWITCHED: ((before >= 0) & (before != groups)).sum()})

    def _noisy_members(self, members: Tensor) -> Tensor:
        """(layers, groups) the groups' sizes with Gaussian noise. A client adds 1 to one group in each layer."""
        if not members.numel():
            return members
        weight = (self._settings["clip_update"] or 0) * (_FOR_GROUP_SIZES / len(members)) ** 0.5
        return with_gaussian_noise({SHARES: weight * members}, self._settings)[SHARES] / weight

    def applied(self, server: Tensors, totals: Totals, expected: float, round_: int) -> tuple[Tensors, dict[str, Any]]:
        """The server's next state, and what to log. `expected` is the mean number of uploads."""

        def total_of(name: str, like: Tensor) -> Tensor:
            return totals.sums.get(name, torch.zeros_like(like)).to(like)

        sums = {name: total_of(name, x) for name, x in server.items() if not name.startswith((SHARES, SERVER_ONLY))}
        count, server = totals.number(USED), dict(server)
        members = divisors = total_of(_MEMBERS, server[SHARES])
        if self._settings["noise_multiplier"]:  # No exact count may reach the server's state.
            count, members = expected, self._noisy_members(members).clamp(min=1)
            divisors = members.clamp(min=count / max(1, members.shape[1]))  # A small one would magnify the noise.
        for name, total in with_gaussian_noise(sums, self._settings).items():
            senders = total.new_tensor(count)
            if name in self._layer_of:
                senders = divisors[self._layer_of[name]].view(-1, *[1] * (total.ndim - 1))
            change = total / senders.where(senders > 0, 1)
            if (key := MOMENTS + name) in server:
                rate = self._settings["learning_rate"]
                server[key], change = adam_step(server[key], change, rate, round_, BETAS, ADAM_EPS)
            server[name] = server[name] + torch.where(senders > 0, change, 0)
        if not members.any():
            return server, {}
        server[SHARES], compared = members / members.sum(1, keepdim=True), totals.number(_COMPARED)
        switching = round(totals.number(_SWITCHED) / compared, 4) if compared else None
        return server, {
            "group_shares": server[SHARES].double().round(decimals=4).tolist(),
            "group_switching": switching,
        }
