"""The server's side of DP-FedAvg (McMahan et al., ICLR 2018)."""

from collections.abc import Callable
from typing import Any

import torch

from recbole_ext.federated.messages import Tensors, Upload
from recbole_ext.federated.privacy import clipped, with_gaussian_noise
from recbole_ext.federated.settings import PrivacySettings


class NoisyAveraging:
    """One round's unweighted sum of clipped changes, with Gaussian noise, over the expected number of uploads.

    Nothing else in an upload reaches the server's state, and a round with no uploads gets its noise too.
    """

    def __init__(
        self,
        server: Tensors,
        changes: Callable[[Tensors, Upload], Tensors],
        moved: Callable[[Tensors, Tensors], Tensors],
        expected: float,
        settings: PrivacySettings,
    ) -> None:
        """`changes` turns an upload into each client's change of the server's state, and `moved` applies a change."""
        self._server, self._changes, self._moved = server, changes, moved
        self._expected, self._settings = expected, settings
        self._sums = {name: torch.zeros_like(value) for name, value in server.items()}

    def add(self, upload: Upload) -> None:
        # A site can override its settings, so the guarantee does not rely on the clients' own clipping.
        for name, change in clipped(self._changes(self._server, upload), self._settings["clip_update"]).items():
            self._sums[name] += change.sum(0)

    def finish(self) -> tuple[Tensors, dict[str, Any]]:
        sums = with_gaussian_noise(self._sums, self._settings)
        return self._moved(self._server, {name: total / self._expected for name, total in sums.items()}), {}
