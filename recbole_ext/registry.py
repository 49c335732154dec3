"""Model names and their classes. Nothing here imports a model until it is asked for."""

import importlib
from dataclasses import dataclass
from typing import Any

from recbole_ext.errors import InputError, quoted, suggestion


@dataclass(frozen=True)
class Entry:
    name: str
    target: str  # module:Class
    summary: str

    def load(self) -> Any:
        module, _, name = self.target.partition(":")
        return getattr(importlib.import_module(module), name)


def _ours(name: str, module: str, summary: str) -> Entry:
    return Entry(name, f"recbole_ext.models.{module}:{name}", summary)


MODELS = (
    _ours("STARRec", "starrec", "Preference-aware attention beside Mamba, then experts (arXiv 2505.03484)"),
    _ours("Mamba4Rec", "mamba4rec", "Mamba with a feed-forward layer (arXiv 2403.03900)"),
    _ours("SASRec", "sasrec", "Causal transformer, at RecBole's sizes"),
)


def find(name: str) -> Entry:
    """The model of this name, in any letter case and with or without hyphens."""
    for entry in MODELS:
        if entry.name.lower() == name.lower().replace("-", ""):
            return entry
    hint = suggestion(name, (entry.name for entry in MODELS))
    raise InputError(f"There is no model {quoted(name)}.{hint} `recx models` lists them.")
