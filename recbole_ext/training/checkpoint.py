"""Weights and training state as safetensors files."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from recbole_ext.files import write_atomically
from recbole_ext.training.run import FORMAT, reading

Weights = dict[str, Tensor]


@dataclass
class State:
    """What training has done so far. Random numbers depend only on seed and epoch, so none are kept."""

    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: Weights = field(default_factory=dict)


def snapshot(model: nn.Module) -> Weights:
    """A copy on the CPU in which tied weights share no memory, as safetensors requires."""
    return {name: value.detach().cpu().contiguous().clone() for name, value in model.state_dict().items()}


def save_weights(path: Path, weights: Weights) -> None:
    write_atomically(path, safetensors.torch.save(weights, {"format": str(FORMAT)}))


def load_weights(path: Path, model: nn.Module, new_items: int = 0) -> None:
    """If the model has `new_items` more items than the file, their rows are zero."""
    with reading(path):
        weights = safetensors.torch.load_file(path)
        for name in weights.keys() & {"item_embedding.weight", "cloze.item_bias"} if new_items else ():
            weights[name] = nn.functional.pad(weights[name], (0, 0, 0, new_items))
        model.load_state_dict(weights)


def save_state(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, state: State) -> None:
    """One file holds it all, the best weights too, so that no crash can leave parts that disagree."""
    tensors = {f"model/{name}": value for name, value in snapshot(model).items()}
    tensors |= {f"best/{name}": value for name, value in state.best_weights.items()}
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": value.cpu().contiguous() for name, value in moments.items()}
    record = json.dumps({"history": state.history, "best_epoch": state.best_epoch})
    write_atomically(path, safetensors.torch.save(tensors, {"format": str(FORMAT), "state": record}))


def load_state(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> State:
    with reading(path), safetensors.safe_open(path, "pt") as file:

        def section(prefix: str) -> Weights:
            names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
            return {name.removeprefix(prefix): file.get_tensor(name).clone() for name in names}

        model.load_state_dict(section("model/"))
        moments: dict[int, Weights] = {}
        for key, value in section("optimizer/").items():
            index, name = key.split("/")
            moments.setdefault(int(index), {})[name] = value
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        return State(**json.loads(file.metadata()["state"]), best_weights=section("best/"))
