"""What a target is ranked against."""

from dataclasses import dataclass
from typing import Any

from recbole_ext.config.kinds import Mark
from recbole_ext.config.schema import schema_of
from recbole_ext.data.dataset import MANY_REPEATS, Dataset, Part
from recbole_ext.next_item.evaluation.cases import EVERY_CASE
from recbole_ext.next_item.settings import NextItemSettings


@dataclass(frozen=True)
class Protocol:
    """The candidates of a ranking: all items or sampled negatives, with or without the user's seen items."""

    mode: str  # full, uniN or popN.
    mask_seen: bool = False
    sampler: str | None = None  # distinct or recbole; None for full ranking.

    @classmethod
    def of(cls, settings: NextItemSettings, phase: str) -> "Protocol":
        """The protocol that the settings ask for in the phase `valid` or `test`."""
        mode = settings["eval_args"]["mode"]["valid" if phase == "valid" else "test"]
        return cls(mode, settings["mask_seen"], None if mode == "full" else settings["sampler"])

    @property
    def negatives(self) -> int:
        return int(self.mode[3:])

    @property
    def masks(self) -> bool:
        """Distinct negatives are unseen, so `mask_seen` changes nothing there."""
        return self.mask_seen and self.sampler != "distinct"

    @property
    def name(self) -> str:
        """As in the columns of ranks.csv."""
        name = f"{self.mode}_recbole" if self.sampler == "recbole" else self.mode
        return f"{name}_masked" if self.masks else name

    def describe(self, data: Dataset, settings: NextItemSettings, part: Part = Part.TEST) -> dict[str, Any]:
        sampled = {"sampler": self.sampler, "eval_seed": settings["eval_seed"]} if self.sampler else {}
        pool: dict[str, Any] = {} if data.domains is None else {"candidates": settings["candidates"]}
        ties = {"tie_order": settings["tie_order"]} if settings["tie_order"] != "file" else {}
        controls = {key: on for key in schema_of(settings["model"]).marked(Mark.CONTROL) if (on := settings.get(key))}
        pool |= {key: value for key, usual in EVERY_CASE.items() if (value := settings.get(key, usual)) != usual}
        if data.allowed is not None:
            pool["allowed_items"] = int(data.allowed[1:].sum())
        if self.masks and data.repeated[data.targets(part)].any():
            pool["repeats"] = "missed"
        if part == Part.VALID:  # Validation scores are of the first model.
            controls.pop("fit_validation", None)
        return {"split": data.split, "mode": self.mode, "mask_seen": self.mask_seen} | sampled | pool | ties | controls


_SAMPLED = [Protocol(mode, sampler=sampler) for sampler in ("distinct", "recbole") for mode in ("uni100", "pop100")]
_STANDARD = (Protocol("full"), Protocol("full", mask_seen=True), *_SAMPLED)


def table_protocols(settings: NextItemSettings) -> list[Protocol]:
    """The test protocol of the settings, then the other standard ones."""
    chosen = Protocol.of(settings, "test")
    return [chosen, *(protocol for protocol in _STANDARD if protocol.name != chosen.name)]


def repeats_advice(share: float) -> str:
    """Which protocol suits a log in which this share of the events are repeats."""
    if share < MANY_REPEATS:
        suits = "Masking seen items (--set mask_seen=true) suits this data, and scores what `recommend` lists"
    else:
        suits = (
            "A masked list misses them all. Keeping seen items suits this data (--set mask_seen=false, and "
            "--keep-seen for lists), unless you want to show new items only"
        )
    return f"{share:.1%} of the events are repeats of an item in the user's history. {suits}."
