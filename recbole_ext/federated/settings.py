"""The settings of every federated task."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from recbole_ext.config.general import RunSettings
from recbole_ext.config.kinds import Count, Mark, NonNegative, Positive, Probability, Share, Size, Text, one_of


class FederatedSettings(RunSettings):
    """The rounds, and the engine that runs them."""

    preset: Annotated[Annotated[str, one_of("paper")] | None, Mark.PROTOCOL]
    rounds: Annotated[Count, Mark.RESUME]
    client_fraction: Annotated[Share, Field(gt=0)]
    client_dropout: Probability
    clients_at_once: Size
    engine: Annotated[str, one_of("local", "flower"), Mark.PROTOCOL]
    flower_address: Annotated[Text | None, Mark.PROTOCOL]
    flower_sites: Annotated[Count, Field(le=1000), Mark.PROTOCOL]
    flower_timeout: Annotated[Positive, Mark.PROTOCOL, Mark.RESUME]
    flower_certificates: Annotated[Text | None, Mark.PROTOCOL, Mark.RESUME, Mark.PATH]
    flower_insecure: Annotated[bool, Mark.PROTOCOL]


class PrivacySettings(FederatedSettings):
    """Clipping and noise."""

    laplace_noise: NonNegative
    clip_update: Positive | None
    noise_multiplier: NonNegative
    privacy_delta: Annotated[Probability, Field(gt=0)]


def engine_conflicts(settings: FederatedSettings, *, centralised: bool) -> Iterator[str]:
    if not settings["flower_address"]:
        if settings["flower_certificates"] or settings["flower_insecure"]:
            yield "--root-certificates and --insecure go with --address"
    elif settings["engine"] != "flower":
        yield "--address goes with --engine flower"
    elif centralised:
        yield "a centralised model needs all the data in one place, so it cannot run on real sites"
