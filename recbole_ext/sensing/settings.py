"""The settings of the sensing task. Those of a single strategy are declared beside its class."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator, Field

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
from recbole_ext.user_models.importing import is_users

HOLDOUTS = ("holdout_subjects", "holdout_positions", "holdout_devices")
SCORES = ("personalization", "generalization", "global")
# Only the transformer has these settings, so giving one of them chooses it.
OF_THE_TRANSFORMER = ("inner_size", "n_heads", "patch_size", "image_patches", "drop_path", "pretrain_epochs")
_TRANSFORMER = Needs("network", "transformer")
# The strategies that cannot honour a privacy setting, and why.
_WITHOUT_PRIVACY = {
    "FedProto": "its clients upload class means and counts, which are not clipped and get no noise",
    "FedPAC": "its clients upload class means, counts and heads, which are not clipped and get no noise",
    "SCAFFOLD": "its clients upload their controls, which are not clipped and get no noise",
    "FedRidge": "its clients upload sums of features, which are not clipped and get no noise",
    "LocalOnly": "its clients upload nothing",
    "Centralised": "it pools the samples of all clients",
}


def _network(name: str) -> str:
    if not is_users(name) and (name := name.lower()) not in ("convolutions", "transformer"):
        raise ValueError("should be convolutions, transformer, or your own module:Class")
    return name


class SensingSettings(PrivacySettings, UsualModelSettings):
    """properties/sensing.yaml and network.yaml describe each of these."""

    valid_metric: Annotated[str, one_of("mean", *SCORES), Mark.PROTOCOL]
    mean_of: Annotated[list[Annotated[str, one_of(*SCORES)]], kinds.ONE_OR_MORE, Mark.PROTOCOL]
    baseline: Annotated[bool, Mark.MACHINE, Mark.RESUME, Mark.PROTOCOL]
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
    network: Annotated[Text, AfterValidator(_network)]
    derived_channels: bool
    head_size: Size
    inner_size: Annotated[Size, _TRANSFORMER]
    n_heads: Annotated[Size, _TRANSFORMER]
    patch_size: Annotated[Annotated[Count, Field(le=4096)] | None, _TRANSFORMER]
    image_patches: Annotated[Size, _TRANSFORMER, Unless("patch_size")]
    drop_path: Annotated[Probability, _TRANSFORMER]
    local_epochs: Count
    train_batch_size: Size
    label_smoothing: Probability
    server_adam: bool
    local_learning_rate: Annotated[Positive, Needs("server_adam")]
    lr_decay_round: Count | None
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
    if settings.get("pretrain_epochs") and settings["network"] != "transformer":
        yield "pretrain_epochs hides patches, so it needs network: transformer"
    if settings["flower_address"]:
        if settings.get("pretrain_epochs") and not settings["pretrain_dataset"]:
            yield "the server has no samples of the sites, so pretrain_epochs needs a pretrain_dataset"
        if held := [key for key in HOLDOUTS if settings.get(key)]:
            yield f"the server does not know the sites' clients, so give {held[0]} to `recx flower node`"
