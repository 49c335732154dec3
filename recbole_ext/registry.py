"""Model names, with their classes and their tasks. Nothing here imports one until it is asked for."""

import pkgutil
from dataclasses import dataclass
from typing import Any, Literal

from recbole_ext import compat
from recbole_ext.errors import BadModel, NotFound, Unsupported, quoted, suggestion
from recbole_ext.user_models import importing

NEXT_ITEM = "recbole_ext.next_item.task:NextItemTask"
CLICKS = "recbole_ext.ctr.task:ClickTask"
SENSING = "recbole_ext.sensing.task:SensingTask"
TASKS = NEXT_ITEM, CLICKS, SENSING


@dataclass(frozen=True)
class Entry:
    """A model's name, where its class is, and its task."""

    name: str
    target: str  # module:Class
    summary: str
    origin: Literal["recx", "recbole", "user"] = "recx"
    listed_task: str = NEXT_ITEM
    counting: bool = False  # Whether it is fitted in one step, with no gradients.
    seeded: bool = False  # Whether a seed changes it, although it is a counting model.
    learns: bool = True  # Whether it has weights that training changes.
    personal: bool = True  # Whether it relates items to other items.

    @property
    def task(self) -> str:
        """A user's class is imported for this, and says it in `recx_task`."""
        return getattr(self.load(), "recx_task", NEXT_ITEM) if self.origin == "user" else self.listed_task

    @property
    def is_fixed(self) -> bool:
        """Whether no seed changes it."""
        return self.counting and not self.seeded

    def load(self) -> Any:
        if self.origin == "user":
            return _users_model(self.target)
        if self.origin == "recbole":
            compat.import_sequential_models()
        return pkgutil.resolve_name(self.target)


def _users_model(target: str) -> Any:
    if not hasattr(found := importing.import_class(target), "recx_task"):
        from recbole.model.abstract_recommender import SequentialRecommender

        if not issubclass(found, SequentialRecommender):
            raise BadModel(
                f"{target} is not a subclass of RecBole's SequentialRecommender, or of recbole_ext's SensingStrategy "
                "or ClickModel. For a sensing network, use --network.",
                model=target,
            )
    return found


def _ours(package: str, *rows: tuple[str, str], **shared: Any) -> tuple[Entry, ...]:
    """Each row has `module:Class` and a summary."""
    return tuple(Entry(path.partition(":")[2], f"recbole_ext.{package}.{path}", text, **shared) for path, text in rows)


MODELS = _ours(
    "next_item.models",
    ("starrec:STARRec", "Preference-aware attention beside Mamba, then experts (arXiv 2505.03484)"),
    ("m2rec:M2Rec", "Mamba with a Fourier filter and item text (arXiv 2505.04445)"),
    ("autocdsr:AutoCDSR", "Transformer with a Pareto-weighted penalty on cross-domain attention (arXiv 2505.21811)"),
    ("autocdsr:AutoCDSRPlus", "AutoCDSR with a stream for each domain, joined by bottleneck tokens"),
    ("mamba4rec:Mamba4Rec", "Mamba with a feed-forward layer (arXiv 2403.03900)"),
    ("transformer:SASRec", "Causal transformer, at RecBole's sizes"),
    ("transformer:BERT4Rec", "Bidirectional transformer, trained on masked items"),
    ("gru4rec:GRU4Rec", "Recurrent network"),
    ("transformer:LinRec", "SASRec with linear attention (arXiv 2411.01537)"),
    ("mamba4rec:SIGMA", "Gated Mamba over a partly reversed history, with a GRU (arXiv 2408.11451)"),
    ("hstu:HSTU", "Pointwise attention with a bias for positions and times (arXiv 2402.17152)"),
    ("esasrec:eSASRec", "SASRec with gated blocks and uniform negatives (arXiv 2508.06450)"),
    ("bsarec:BSARec", "Attention beside a frequency filter, on prefixes (arXiv 2312.10325)"),
) + _ours("next_item.baselines", ("popularity:Pop", "Items by their counts in training"), learns=False, personal=False)
COUNTING_MODELS = _ours(
    "next_item.baselines",
    ("popularity:RecentPop", "Items by their counts in the last days of training"),
    ("simple:PersonalPop", "The user's own most frequent items, and then recent best sellers"),
    ("simple:Trending", "Items by their decayed counts, with a half-life that validation chooses"),
    counting=True,
    learns=False,
    personal=False,
) + _ours(
    "next_item.baselines",
    ("simple:TIFUKNN", "The user's decayed item frequencies, mixed with those of similar users (SIGIR 2020)"),
    ("item_to_item:ItemKNN", "Items that share users with the history's items"),
    ("item_to_item:EASE", "A linear item-to-item model, solved in closed form (arXiv 1905.03375)"),
    ("item_to_item:PCTM", "Counts of transitions between nearby events (arXiv 2608.19833)"),
    counting=True,
    learns=False,
)
CLICK_MODELS = tuple(
    Entry(name, f"recbole_ext.ctr.mrff:{target}", summary, listed_task=CLICKS)
    for name, target, summary in (
        ("MRFF", "MRFF", "Federated clicks, with private and group feed-forward layers (arXiv 2412.16969)"),
        *((f"Fed{name}", "MRFF", f"Federated clicks by one shared {name}") for name in ("SASRec", "HSTU", "LLaMA")),
        ("FedNCF", "FedNCF", "Federated clicks by neural collaborative filtering, from past labels and no past items"),
    )
)
SENSING_MODELS = _ours(
    "sensing.strategies",
    ("fedali:FedAli", "Federated activities or images, aligned with prototypes (arXiv 2411.10595)"),
    ("fedavg:FedAvg", "Federated activities or images, by averaged weights"),
    ("baselines:FedProx", "FedAvg with a proximal term"),
    ("baselines:FedPer", "FedAvg with a private head"),
    ("baselines:Ditto", "FedAvg, and on each client a personal model that stays near the server's"),
    ("baselines:SCAFFOLD", "FedAvg with control variates, which correct the clients' drift"),
    ("baselines:MOON", "FedAvg with a contrast between the server's features and the client's last ones"),
    ("baselines:FedProto", "Private weights, and shared mean features of the classes"),
    ("baselines:FedPAC", "A shared encoder, shared mean features, and a mix of heads for each client"),
    ("baselines:LocalOnly", "FedAvg's control: each client learns alone"),
    ("baselines:Centralised", "FedAvg's control: one model on all the samples"),
    listed_task=SENSING,
) + _ours(
    "sensing.strategies",
    ("fedridge:FedRidge", "Federated activities or images in one round, by ridge regression on random convolutions"),
    listed_task=SENSING,
    counting=True,
    seeded=True,
    learns=False,
)
RECBOLE_MODELS = tuple(
    Entry(name, f"recbole.model.sequential_recommender.{name.lower()}:{name}", "RecBole's own, on prefixes", "recbole")
    for name in (
        *("Caser", "CORE", "FEARec", "FOSSIL", "FPMC", "GCSAN", "HGN", "HRM", "LightSANs"),
        *("NARM", "NextItNet", "NPE", "RepeatNet", "SHAN", "SINE", "SRGNN", "STAMP", "TransRec"),
        *("FDSA", "GRU4RecF", "SASRecF"),
    )
)
ALL_MODELS = MODELS + COUNTING_MODELS + CLICK_MODELS + SENSING_MODELS + RECBOLE_MODELS
_SPELLINGS = {"local": "localonly", "central": "centralised", "centralized": "centralised"}
_NOT_SUPPORTED = {
    **dict.fromkeys(("dien", "din"), "predicts clicks, and needs RecBole's own loader of labelled samples"),
    **dict.fromkeys(("gru4reckg", "ksr"), "needs a knowledge graph, which recx does not load"),
    "s3rec": "needs a separate stage of pre-training, which only RecBole's own trainer runs",
}


def find(name: str) -> Entry:
    """The model of this name, in any letter case and with or without hyphens; or `package.module:Class`."""
    if importing.is_users(name):
        return Entry(name, name, "", "user")
    plain = name.lower().replace("-", "")
    for entry in ALL_MODELS:
        if entry.name.lower() == _SPELLINGS.get(plain, plain):
            return entry
    if plain in _NOT_SUPPORTED:
        raise Unsupported(f"RecBole's {name} {_NOT_SUPPORTED[plain]}.", name=name)
    advice = "See `recx models`, or give package.module:Class."
    hint = suggestion(name, (entry.name for entry in ALL_MODELS))
    raise NotFound(f"There is no model {quoted(name)}.{hint}", advice, name=name)
