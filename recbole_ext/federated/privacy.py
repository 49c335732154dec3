"""Clipping, noise and the guarantee that they give. docs/privacy.md says what they do and do not protect."""

import secrets
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext.federated.messages import Tensors
from recbole_ext.federated.settings import PrivacySettings

ROUNDS_ALLOWED = "rounds_allowed"  # In the history entry of every round with Gaussian noise.
_NOT_COVERED = (
    "the scores, losses and counts in this result, and the choice of the kept round by them",
    "the clients' private weights and data, which the run folder holds",
    "the number of clients",
)


def secret_generator() -> np.random.Generator:
    """The source of all noise and of the Poisson sample. It is the stream cipher ChaCha20.

    Its key comes from the operating system and is never kept.
    """
    from randomgen import ChaCha

    return np.random.Generator(ChaCha(key=secrets.randbits(256), rounds=20))


def poisson_sample(clients: np.ndarray, fraction: float) -> np.ndarray:
    """Each client independently with this probability, as the accountant assumes."""
    return clients[secret_generator().random(len(clients)) < fraction]


def expected_uploads(settings: PrivacySettings, n_clients: int) -> float:
    """The divisor of a noisy sum. The true number of uploads would reveal who took part."""
    return n_clients * settings["client_fraction"] * (1 - settings["client_dropout"])


def clipped(updates: Tensors, limit: float | None) -> Tensors:
    """Each client's updates (C, ...), scaled down so that their joint L2 norm is at most `limit`."""
    if not (updates and limit):
        return updates
    flat = torch.cat([value.flatten(1) for value in updates.values()], dim=1)
    flat *= limit / flat.norm(dim=1, keepdim=True).clamp(min=limit)
    parts = flat.split([value.shape[1:].numel() for value in updates.values()], dim=1)
    return {name: part.reshape(value.shape) for (name, value), part in zip(updates.items(), parts, strict=True)}


def with_laplace_noise(updates: Tensors, scale: float) -> Tensors:
    """Add Laplace noise, on the clients, to their updates. It must come before clipping, so that the bound holds."""
    if not scale:
        return updates
    generator = secret_generator()

    def noise(like: Tensor) -> Tensor:
        pair = generator.standard_exponential((2, *like.shape), np.float32)
        return scale * torch.from_numpy(pair[0] - pair[1]).to(like)  # The difference of two exponentials is Laplace.

    return {name: value + noise(value) for name, value in updates.items()}


def with_gaussian_noise(sums: Tensors, settings: PrivacySettings) -> Tensors:
    """Add Gaussian noise, on the server, to the sums of clipped updates."""
    if not settings["noise_multiplier"]:
        return sums
    generator, deviation = secret_generator(), settings["noise_multiplier"] * (settings["clip_update"] or 0)

    def noise(like: Tensor) -> Tensor:
        return torch.from_numpy(generator.normal(0, deviation, like.shape)).to(like)

    return {name: value + noise(value) for name, value in sums.items()}


def _epsilon(settings: PrivacySettings, rounds: int) -> float:
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = [(settings["noise_multiplier"], settings["client_fraction"], rounds)]
    with warnings.catch_warnings(action="ignore"):  # It warns when its bound may be loose, which is still a bound.
        return float(accountant.get_epsilon(settings["privacy_delta"]))


def guarantee(
    settings: PrivacySettings, history: Sequence[Mapping[str, Any]], unit: str, not_covered: Sequence[str]
) -> dict[str, Any]:
    """`privacy` in result.json. `unit` is what one client is, and `not_covered` what the task treats as public.

    Early stopping reads scores that have no noise, so epsilon is for the most rounds that the run was ever allowed.
    """
    if not settings["noise_multiplier"]:
        return {"mechanism": "laplace" if settings["laplace_noise"] else "none", "guarantee": "none", "epsilon": None}
    rounds = max([settings["rounds"], *(entry.get(ROUNDS_ALLOWED, 0) for entry in history)])
    return {
        "mechanism": "gaussian",
        "randomness": "secret",
        "guarantee": f"per {unit}, for the server's weights in each of {rounds} allowed rounds, with a trusted server",
        "epsilon": round(_epsilon(settings, rounds), 4),
        "delta": settings["privacy_delta"],
        "rounds": rounds,
        "not_covered": [*_NOT_COVERED, *not_covered],
    }
