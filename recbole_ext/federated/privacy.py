"""Clipping and noise. docs/federated.md says what they do and do not protect."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext.federated.messages import Tensors
from recbole_ext.federated.settings import PrivacySettings
from recbole_ext.federated.strategy import client_keys

_LAPLACE_STREAM, _GAUSSIAN_STREAM = 2, 3


def protect(updates: Tensors, clients: np.ndarray, round_: int, settings: PrivacySettings) -> Tensors:
    """Add Laplace noise to the clients' updates (C, ...) and clip them. Clipping comes last, so its bound holds."""
    if not updates or not (settings["laplace_noise"] or settings["clip_update"]):
        return updates
    flat = torch.cat([value.flatten(1) for value in updates.values()], dim=1)
    if scale := settings["laplace_noise"]:
        generators = map(np.random.default_rng, client_keys(settings["seed"], round_, clients, _LAPLACE_STREAM))
        pairs = torch.from_numpy(np.stack([g.standard_exponential((2, flat.shape[1]), np.float32) for g in generators]))
        flat += scale * (pairs[:, 0] - pairs[:, 1]).to(flat)  # The difference of two exponentials is Laplace.
    if limit := settings["clip_update"]:
        flat *= limit / flat.norm(dim=1, keepdim=True).clamp(min=limit)
    parts = flat.split([value[0].numel() for value in updates.values()], dim=1)
    return {name: part.reshape(value.shape) for (name, value), part in zip(updates.items(), parts, strict=True)}


def with_gaussian_noise(sums: Tensors, round_: int, settings: PrivacySettings) -> Tensors:
    """Add Gaussian noise, on the server, to the sums of clipped updates."""
    if not settings["noise_multiplier"]:
        return sums
    generator = np.random.default_rng([settings["seed"], round_, _GAUSSIAN_STREAM])
    deviation = settings["noise_multiplier"] * (settings["clip_update"] or 0)

    def noise(like: Tensor) -> Tensor:
        return torch.from_numpy(generator.normal(0, deviation, like.shape)).to(like)

    return {name: value + noise(value) for name, value in sums.items()}


def guarantee(settings: PrivacySettings, rounds: int) -> dict[str, Any]:
    """The differential privacy guarantee after this many rounds, as result.json records it."""
    if not settings["noise_multiplier"]:
        return {"mechanism": "laplace" if settings["laplace_noise"] else "none", "guarantee": "none", "epsilon": None}
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    for _ in range(rounds):
        accountant.step(noise_multiplier=settings["noise_multiplier"], sample_rate=settings["client_fraction"])
    with warnings.catch_warnings(action="ignore"):  # It warns when its bound may be loose, which is still a bound.
        epsilon = float(accountant.get_epsilon(settings["privacy_delta"]))
    return {
        "mechanism": "gaussian",
        "guarantee": "per user, for the shared weights, with a trusted server; not for groups, losses or scores",
        "epsilon": round(epsilon, 4),
        "delta": settings["privacy_delta"],
    }
