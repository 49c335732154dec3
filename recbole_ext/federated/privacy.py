"""Clipping and noise. docs/privacy.md says what they do and do not protect."""

import secrets

import numpy as np
import torch
from torch import Tensor

from recbole_ext.federated.settings import PrivacySettings
from recbole_ext.federated.strategy import Tensors


def secret_generator() -> np.random.Generator:
    """The source of all noise and of the Poisson sample. Its seed comes from the operating system and is never kept."""
    return np.random.default_rng(secrets.randbits(128))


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
