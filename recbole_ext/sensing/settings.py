"""The settings of the sensing task. Those of a single strategy are declared beside its class."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from recbole_ext.config import kinds
from recbole_ext.config.general import UsualModelSettings
from recbole_ext.config.kinds import Count, CountOrZero, Mark, Positive, Probability, Seed, Size, Text, Texts, one_of
from recbole_ext.federated.settings import FederatedSettings, engine_conflicts

HOLDOUTS = ("holdout_subjects", "holdout_positions", "holdout_devices")


class SensingSettings(FederatedSettings, UsualModelSettings):
    """properties/sensing.yaml describes each of these."""

    valid_metric: Annotated[str, one_of("mean", "personalization", "generalization", "global"), Mark.PROTOCOL]
    partition: Annotated[str, one_of("auto", "dirichlet"), Mark.PROTOCOL]
    n_clients: Annotated[Size, Field(le=100_000), Mark.PROTOCOL]
    dirichlet_alpha: Annotated[kinds.Number, Field(ge=1e-3), Mark.PROTOCOL]
    min_client_samples: Annotated[Count, Mark.PROTOCOL]
    partition_seed: Annotated[Seed, Mark.PROTOCOL]
    test_share: Annotated[Probability, Field(gt=0), Mark.PROTOCOL]
    valid_share: Annotated[Probability, Mark.PROTOCOL]
    holdout_subjects: Annotated[Texts | None, Mark.PROTOCOL]
    holdout_positions: Annotated[Texts | None, Mark.PROTOCOL]
    holdout_devices: Annotated[Texts | None, Mark.PROTOCOL]
    head_size: Size
    patch_size: Annotated[Count, Field(le=4096)] | None
    image_patches: Size
    drop_path: Probability
    local_epochs: Count
    train_batch_size: Size
    pretrain_epochs: CountOrZero
    pretrain_dataset: Text | None
    pretrain_learning_rate: Positive


def check(settings: SensingSettings) -> Iterator[str]:
    yield from engine_conflicts(settings, centralised=settings.get("model") == "Centralised")
    if settings["flower_address"]:
        if settings["pretrain_epochs"] and not settings["pretrain_dataset"]:
            yield "the server has no samples of the sites, so pretrain_epochs needs a pretrain_dataset"
        if held := [key for key in HOLDOUTS if settings.get(key)]:
            yield f"the server does not know the sites' clients, so give {held[0]} to `recx flower node`"
