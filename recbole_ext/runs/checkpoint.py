"""Weights and training state as safetensors files."""

import hashlib
import itertools
import json
import mmap
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from recbole_ext.files import replacing
from recbole_ext.runs.folder import explaining, reading
from recbole_ext.runs.migrate import tensor_name

Weights = dict[str, Tensor]


@dataclass
class State:
    """What training has done so far. Each epoch is seeded anew, so only a `position` holds random states."""

    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: Weights = field(default_factory=dict)
    position: dict[str, Any] | None = None  # Where the next epoch stands, if it has begun.


def snapshot(model: nn.Module) -> Weights:
    """A copy on the CPU in which tied weights share no memory, as safetensors requires."""
    return {name: value.detach().cpu().contiguous().clone() for name, value in model.state_dict().items()}


def save_weights(path: Path, weights: Weights, **metadata: str) -> None:
    """Straight from the tensors' memory: many clients' models may not fit in it twice."""
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors makes its files private, whatever the umask.
        try:
            safetensors.torch.save_file(weights, partial, metadata or None)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(mode)


def read_weights(path: Path) -> Weights:
    with reading(path):
        return {tensor_name(name): value for name, value in safetensors.torch.load_file(path).items()}


def load_weights(path: Path, model: nn.Module) -> None:
    with explaining(path):
        model.load_state_dict(read_weights(path))


def section(tensors: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def write_state(path: Path, current: Weights, state: State) -> None:
    """One file holds it all, the best weights too, so that no crash can leave parts that disagree."""
    apart = {} if state.best_weights is current else state.best_weights
    best = {f"best/{name}": value for name, value in apart.items()}
    record = {"history": state.history, "best_epoch": state.best_epoch}
    save_weights(
        path, current | best, state=json.dumps(record | ({"position": state.position} if state.position else {}))
    )


def read_state(path: Path) -> tuple[Weights, State]:
    with reading(path), safetensors.safe_open(path, "pt") as file:
        tensors = {tensor_name(name): file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        current = {name: value for name, value in tensors.items() if not name.startswith("best/")}
        state = State(**json.loads(file.metadata()["state"]), best_weights=section(tensors, "best/"))
    if state.best_epoch and not state.best_weights:  # They were the current ones, and are not stored twice.
        state.best_weights = current
    return current, state


def save_state(
    path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, state: State, average: Weights | None = None
) -> None:
    tensors = {f"model/{name}": value for name, value in snapshot(model).items()}
    tensors |= {f"average/{name}": value.cpu().contiguous() for name, value in (average or {}).items()}
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": value.cpu().contiguous() for name, value in moments.items()}
    write_state(path, tensors, state)


def load_state(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, average: Weights | None = None) -> State:
    current, state = read_state(path)
    with reading(path):
        model.load_state_dict(section(current, "model/"))
        for name, value in (average or {}).items():
            value.copy_(current[f"average/{name}"])
        moments: dict[int, Weights] = {}
        for key, value in section(current, "optimizer/").items():
            index, name = key.split("/")
            moments.setdefault(int(index), {})[name] = value
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    return state


def share_memory(model: nn.Module, folder: Path) -> None:
    """Maps the model's tensors from files that are named by their content, so that processes hold them once.

    A tensor whose file cannot be written stays as it is.
    """
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.device.type == "cpu" and tensor.nbytes >= mmap.PAGESIZE:
            content = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
            path = folder / hashlib.sha256(content.data).hexdigest()
            with suppress(OSError):
                folder.mkdir(exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=folder) as file, suppress(FileExistsError):
                    content.tofile(file.name)
                    os.link(file.name, path)
                tensor.data = torch.from_numpy(np.memmap(path, np.uint8, "c")).view(tensor.dtype).view(tensor.shape)
