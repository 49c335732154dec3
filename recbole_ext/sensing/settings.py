"""The settings of the sensing task. Those of a single strategy are declared beside its class."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from recbole_ext.config import kinds
from recbole_ext.config.kinds import (
    Count,
    CountOrZero,
    Mark,
    Needs,
    Positive,
    Probability,
    Seed,
    Size,
    Text,
    Texts,
    Unless,
    one_of,
)
from recbole_ext.config.schema import UsualModelSettings
from recbole_ext.federated.settings import PrivacySettings, engine_conflicts, privacy_conflicts, protections

HOLDOUTS = ("holdout_subjects", "holdout_positions", "holdout_devices")
# The strategies that cannot honour a privacy setting, and why.
_WITHOUT_PRIVACY = {
    "FedProto": "its clients upload class means and counts, which are not clipped and get no noise",
    "FedPAC": "its clients upload class means, counts and heads, which are not clipped and get no noise",
    "LocalOnly": "its clients upload nothing",
    "Centralised": "it pools the samples of all clients",
}


class SensingSettings(PrivacySettings, UsualModelSettings):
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
    image_patches: Annotated[Size, Unless("patch_size")]
    drop_path: Probability
    local_epochs: Count
    train_batch_size: Size
    pretrain_epochs: CountOrZero
    pretrain_dataset: Annotated[Text | None, Needs("pretrain_epochs")]
    pretrain_learning_rate: Annotated[Positive, Needs("pretrain_epochs")]


def _privacy_conflicts(settings: SensingSettings) -> Iterator[str]:
    model = str(settings.get("model"))
    if model in _WITHOUT_PRIVACY and (used := protections(settings)):
        yield f"{model} cannot honour {', '.join(used)}, because {_WITHOUT_PRIVACY[model]}. Try FedAvg or FedPer"
        return
    yield from privacy_conflicts(settings)
    if not settings["noise_multiplier"]:
        return
    if settings.get("bank_merge") == "kmeans":
        yield "noise_multiplier needs --set bank_merge=average, because k-means would read the banks without noise"
    on_clients_data = settings["pretrain_dataset"] in (None, settings["dataset"]) and not settings["flower_address"]
    if settings["pretrain_epochs"] and on_clients_data:
        yield "pre-training has no noise, so with noise_multiplier it needs another, public pretrain_dataset"


def check(settings: SensingSettings) -> Iterator[str]:
    yield from _privacy_conflicts(settings)
    yield from engine_conflicts(settings, centralised=settings.get("model") == "Centralised")
    if settings["flower_address"]:
        if settings["pretrain_epochs"] and not settings["pretrain_dataset"]:
            yield "the server has no samples of the sites, so pretrain_epochs needs a pretrain_dataset"
        if held := [key for key in HOLDOUTS if settings.get(key)]:
            yield f"the server does not know the sites' clients, so give {held[0]} to `recx flower node`"
