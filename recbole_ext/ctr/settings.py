"""The settings of MRFF and its baselines, which all have the same settings."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from recbole_ext.config.kinds import (
    Count,
    CountOrZero,
    Mark,
    Needs,
    NonNegative,
    Number,
    Positive,
    Text,
    Unless,
    one_of,
)
from recbole_ext.config.schema import UsualModelSettings
from recbole_ext.data.settings import LogSettings, log_conflicts
from recbole_ext.federated.settings import PrivacySettings, engine_conflicts, privacy_conflicts, protections

_NOT_IN_NCF = {"backbone": "SASRec", "public_ffns": 1, "private_ffn": False, "n_groups": 0}  # With their defaults.
_GATE = Needs("n_groups"), Unless("routing", "random")
_FEDERATED = Needs("federation", "federated")


class ClickSettings(LogSettings, PrivacySettings, UsualModelSettings):
    """properties/ctr.yaml describes each of these."""

    LABEL_FIELD: Annotated[Text, Mark.PROTOCOL]
    threshold: Annotated[
        Annotated[dict[Text, Number], Field(min_length=1, max_length=1)] | None, Mark.PROTOCOL, Mark.CHOICE
    ]
    item_features: list[Text] | None
    user_features: list[Text] | None
    embed_item_id: bool
    max_feature_values: Count
    valid_metric: Annotated[str, one_of("AUC", "LogLoss"), Mark.PROTOCOL]
    backbone: Annotated[str, one_of("SASRec", "HSTU", "LLaMA")]
    ffn_size: Annotated[Count | None, Mark.SIZE]
    past_labels: bool
    public_ffns: Annotated[CountOrZero, Mark.SIZE, Mark.DEPTH]
    private_ffn: bool
    private_head: bool
    n_groups: Annotated[CountOrZero, Mark.SIZE, Mark.DEPTH]
    routing: Annotated[str, one_of("gate", "straight_through", "random"), Needs("n_groups")]
    balance_weight: Annotated[NonNegative, *_GATE]
    balance_form: Annotated[str, one_of("paper", "code"), *_GATE]
    federation: Annotated[str, one_of("federated", "local", "central")]
    private_learning_rate: Annotated[Positive | None, _FEDERATED]
    server_adam: Annotated[bool, _FEDERATED]
    gate_learning_rate: Annotated[Positive | None, *_GATE]
    gate_centring: Annotated[bool, *_GATE]
    central_learning_rate: Annotated[Positive, Needs("federation", "central")]
    local_epochs: Count
    local_learning_rate: Annotated[Positive, _FEDERATED, Needs("server_adam"), Unless("local_epochs", 1)]
    proximal_weight: NonNegative


def check(settings: ClickSettings) -> Iterator[str]:
    yield from engine_conflicts(settings, centralised=settings["federation"] == "central")
    yield from log_conflicts(settings)
    yield from privacy_conflicts(settings)
    if settings["tie_order"] == "basket":
        yield "a click model predicts each event from the ones before it, so tie_order cannot be basket"
    used = (["n_groups"] if settings["n_groups"] else []) + protections(settings)
    if used and settings["federation"] != "federated":
        yield f"federation {settings['federation']} has no use for {', '.join(used)}. Try FedSASRec"
    if settings["proximal_weight"] and (settings["local_epochs"] == 1 or settings["federation"] != "federated"):
        yield "proximal_weight needs federation: federated and local_epochs above 1, as it is zero in the first step"
    if settings["local_epochs"] > 1 and settings["federation"] == "central":
        yield "federation central has no clients, so it has no use for local_epochs. A round is one epoch"
    if settings.get("model") == "FedNCF" and (
        changed := [k for k, value in _NOT_IN_NCF.items() if settings.get(k) != value]
    ):
        yield f"FedNCF has no sequence blocks, so it has no use for {', '.join(changed)}"
    if set(settings["eval_args"]["mode"].values()) != {"full"}:
        yield "a click model is scored on its labels, so eval_args.mode does not apply"
