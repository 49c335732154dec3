"""Model names and their classes. Nothing here imports a model until it is asked for."""

import importlib
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from recbole_ext import compat
from recbole_ext.errors import InputError, quoted, suggestion
from recbole_ext.user_models import importing


@dataclass(frozen=True)
class Entry:
    """A model's name, where its class is, and its task."""

    name: str
    target: str  # module:Class
    summary: str
    origin: Literal["recx", "recbole", "user"]
    task: str = "next_item"  # The package that trains it.
    counting: bool = False  # Whether it is fitted in one step, with no gradients.

    def load(self) -> Any:
        module, _, name = self.target.partition(":")
        if self.origin != "recx":
            compat.import_sequential_models()
        if self.origin != "user":
            return getattr(importlib.import_module(module), name)
        from recbole.model.abstract_recommender import SequentialRecommender

        if str(Path.cwd()) not in sys.path:  # Last, so that it shadows nothing.
            sys.path.append(str(Path.cwd()))
        importing.packages.add(module.partition(".")[0])
        try:
            found = getattr(importlib.import_module(module), name)
        except Exception as error:  # The user's module can fail in any way.
            raise InputError(f"Cannot import {self.target}: {importing.describe(error)}") from error
        if not (isinstance(found, type) and issubclass(found, SequentialRecommender)):
            raise InputError(f"{self.target} is not a subclass of RecBole's SequentialRecommender.")
        return found


def _ours(name: str, summary: str) -> Entry:
    module = {"AutoCDSRPlus": "autocdsr", "SIGMA": "mamba4rec"}.get(name, name.lower())
    module = "transformer" if name in ("SASRec", "BERT4Rec", "LinRec") else module
    module = "baselines.popularity" if name == "Pop" else f"models.{module}"
    return Entry(name, f"recbole_ext.next_item.{module}:{name}", summary, "recx")


MODELS = (
    _ours("STARRec", "Preference-aware attention beside Mamba, then experts (arXiv 2505.03484)"),
    _ours("M2Rec", "Mamba with a Fourier filter and item text (arXiv 2505.04445)"),
    _ours("AutoCDSR", "Transformer with a Pareto-weighted penalty on cross-domain attention (arXiv 2505.21811)"),
    _ours("AutoCDSRPlus", "AutoCDSR with a stream for each domain, joined by bottleneck tokens"),
    _ours("Mamba4Rec", "Mamba with a feed-forward layer (arXiv 2403.03900)"),
    _ours("SASRec", "Causal transformer, at RecBole's sizes"),
    _ours("BERT4Rec", "Bidirectional transformer, trained on masked items"),
    _ours("GRU4Rec", "Recurrent network"),
    _ours("LinRec", "SASRec with linear attention (arXiv 2411.01537)"),
    _ours("SIGMA", "Gated Mamba over a partly reversed history, with a GRU (arXiv 2408.11451)"),
    _ours("HSTU", "Pointwise attention with a bias for positions and times (arXiv 2402.17152)"),
    _ours("eSASRec", "SASRec with gated blocks and uniform negatives (arXiv 2508.06450)"),
    _ours("BSARec", "Attention beside a frequency filter, on prefixes (arXiv 2312.10325)"),
    _ours("Pop", "Items by their counts in training"),
)
COUNTING_MODELS = tuple(
    Entry(name, f"recbole_ext.next_item.baselines.item_to_item:{name}", summary, "recx", counting=True)
    for name, summary in {
        "RecentPop": "Items by their counts in the last days of training",
        "ItemKNN": "Items that share users with the history's items",
        "EASE": "A linear item-to-item model, solved in closed form (arXiv 1905.03375)",
        "PCTM": "Counts of transitions between nearby events (arXiv 2608.19833)",
    }.items()
)
FEDERATED_MODELS = tuple(
    Entry(name, f"recbole_ext.ctr.{target}", summary, "recx", "ctr")
    for name, target, summary in (
        ("MRFF", "mrff:MRFF", "Federated clicks, with private and group feed-forward layers (arXiv 2412.16969)"),
        *(
            (f"Fed{name}", "mrff:MRFF", f"Federated clicks by one shared {name}")
            for name in ("SASRec", "HSTU", "LLaMA")
        ),
        ("FedNCF", "mrff:FedNCF", "Federated clicks by neural collaborative filtering, which ignores the history"),
    )
)
SENSING_MODELS = tuple(
    Entry(name, f"recbole_ext.sensing.strategies.{module}:{name}", summary, "recx", "sensing")
    for name, module, summary in (
        ("FedAli", "fedali", "Federated activities or images, aligned with prototypes (arXiv 2411.10595)"),
        ("FedAvg", "fedavg", "Federated activities or images, by averaged weights"),
        ("FedProx", "baselines", "FedAvg with a proximal term"),
        ("FedPer", "baselines", "FedAvg with a private head"),
        ("MOON", "baselines", "FedAvg with a contrast between the server's features and the client's last ones"),
        ("FedProto", "baselines", "Private weights, and shared mean features of the classes"),
        ("FedPAC", "baselines", "A shared encoder, shared mean features, and a mix of heads for each client"),
        ("LocalOnly", "baselines", "FedAvg's control: each client learns alone"),
        ("Centralised", "baselines", "FedAvg's control: one model on all the samples"),
    )
)
RECBOLE_MODELS = tuple(
    Entry(name, f"recbole.model.sequential_recommender.{name.lower()}:{name}", "RecBole's own, on prefixes", "recbole")
    for name in (
        *("Caser", "CORE", "FEARec", "FOSSIL", "FPMC", "GCSAN", "HGN", "HRM", "LightSANs"),
        *("NARM", "NextItNet", "NPE", "RepeatNet", "SHAN", "SINE", "SRGNN", "STAMP", "TransRec"),
        *("FDSA", "GRU4RecF", "SASRecF"),
    )
)
ALL_MODELS = MODELS + COUNTING_MODELS + FEDERATED_MODELS + SENSING_MODELS + RECBOLE_MODELS
_SPELLINGS = {"local": "localonly", "central": "centralised", "centralized": "centralised"}
_NOT_SUPPORTED = {
    **dict.fromkeys(("dien", "din"), "predicts clicks, and needs RecBole's own loader of labelled samples"),
    **dict.fromkeys(("gru4reckg", "ksr"), "needs a knowledge graph, which recx does not load"),
    "s3rec": "needs a separate stage of pre-training, which only RecBole's own trainer runs",
}


def find(name: str) -> Entry:
    """The model of this name, in any letter case and with or without hyphens; or `package.module:Class`."""
    if re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        return Entry(name, name, "", "user")
    plain = name.lower().replace("-", "")
    for entry in ALL_MODELS:
        if entry.name.lower() == _SPELLINGS.get(plain, plain):
            return entry
    if plain in _NOT_SUPPORTED:
        raise InputError(f"RecBole's {name} {_NOT_SUPPORTED[plain]}.")
    hint = suggestion(name, (entry.name for entry in ALL_MODELS))
    raise InputError(f"There is no model {quoted(name)}.{hint} See `recx models`, or give package.module:Class.")
