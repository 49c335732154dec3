"""The settings of every federated task."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from recbole_ext import distributed, registry
from recbole_ext.config.kinds import (
    Count,
    Mark,
    Needs,
    NonNegative,
    Positive,
    Probability,
    Share,
    Size,
    Text,
    Unless,
    one_of,
)
from recbole_ext.config.schema import RunSettings

_DEFAULT_DELTA = 1e-5
_IN_ONE_ROUND = [entry.name for entry in registry.ALL_MODELS if entry.counting]


class FederatedSettings(RunSettings):
    """The rounds, and the engine that runs them."""

    preset: Annotated[Annotated[str, one_of("paper")] | None, Mark.PROTOCOL]
    rounds: Annotated[Count, Mark.RESUME, Unless("model", *_IN_ONE_ROUND)]
    rounds_per_checkpoint: Annotated[Count, Mark.MACHINE, Mark.RESUME]
    client_fraction: Annotated[Share, Field(gt=0)]
    client_dropout: Probability
    clients_at_once: Size
    engine: Annotated[str, one_of("local", "flower"), Mark.PROTOCOL]
    flower_address: Annotated[Text | None, Mark.PROTOCOL]
    flower_sites: Annotated[Count, Field(le=1000), Mark.PROTOCOL, Needs("engine", "flower")]
    flower_timeout: Annotated[Positive, Mark.PROTOCOL, Mark.RESUME, Needs("engine", "flower")]
    flower_certificates: Annotated[Text | None, Mark.PROTOCOL, Mark.RESUME, Mark.PATH]
    flower_insecure: Annotated[bool, Mark.PROTOCOL]


class PrivacySettings(FederatedSettings):
    """Clipping and noise."""

    laplace_noise: NonNegative
    clip_update: Positive | None
    noise_multiplier: NonNegative
    privacy_delta: Annotated[Probability, Field(gt=0)]


def protections(settings: PrivacySettings) -> list[str]:
    """The settings for clipping and noise that are turned on."""
    return [key for key in ("laplace_noise", "clip_update", "noise_multiplier") if settings.get(key)]


def privacy_conflicts(settings: PrivacySettings) -> Iterator[str]:
    if settings["noise_multiplier"] and not settings["clip_update"]:
        yield "noise_multiplier needs clip_update, which bounds what one client can change"


def privacy_warnings(settings: PrivacySettings) -> Iterator[str]:
    """Warnings about settings that do less than their names suggest."""
    if settings["laplace_noise"]:
        yield "laplace_noise is the MRFF paper's noise on uploads. It gives no privacy guarantee."
    if settings["privacy_delta"] != _DEFAULT_DELTA and not settings["noise_multiplier"]:
        yield "privacy_delta has no effect without noise_multiplier, and this run has no privacy guarantee."


def engine_conflicts(settings: FederatedSettings, *, centralised: bool) -> Iterator[str]:
    if settings["device"] == "mps":
        yield "federated models sum in float64, which mps does not have. Use --device cpu"
    if distributed.size() > 1:
        yield "torchrun trains only centralised models. Run without it; --engine flower spreads clients over processes"
    if settings["rounds_per_checkpoint"] > 1 and (settings["engine"] == "flower" or settings.get("noise_multiplier")):
        yield "with Flower or noise_multiplier no round may be repeated, so rounds_per_checkpoint must be 1"
    if not settings["flower_address"]:
        if settings["flower_certificates"] or settings["flower_insecure"]:
            yield "--root-certificates and --insecure go with --address"
    elif settings["engine"] != "flower":
        yield "--address goes with --engine flower"
    elif centralised:
        yield "a centralised model needs all the data in one place, so it cannot run on real sites"
