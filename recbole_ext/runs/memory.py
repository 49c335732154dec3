"""Refuses settings that cannot fit in memory. Each estimate is a lower bound, so what passes may still not fit."""

import gc
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from recbole_ext import distributed, machine, registry
from recbole_ext.config.settings import Settings, resolve
from recbole_ext.ctr.mrff import MRFF
from recbole_ext.errors import InputError
from recbole_ext.next_item.batches import groups
from recbole_ext.next_item.models.base import PackedRecommender
from recbole_ext.next_item.models.layers.attention import SelfAttention
from recbole_ext.next_item.models.layers.mamba import Mamba
from recbole_ext.next_item.models.linrec import LinearAttention
from recbole_ext.next_item.training.loop import Trainer, seed_epoch
from recbole_ext.sensing.network import Network

_FLOAT = 4
_REPEATS = ("n_layers", "num_layers", "shared_layers", "public_ffns", "n_groups")  # Weights grow linearly with each.
_WIDTHS = ["hidden_size", "embedding_size", "inner_size", "ffn_size", "head_size", "n_experts", "n_heads", "d_state"]
_WIDTHS += ["d_conv", "expand", "bottleneck_tokens", "prototypes", "MAX_ITEM_LIST_LENGTH"]
_MODEL = (*_WIDTHS, *_REPEATS)
_BATCH = ("train_batch_size", "clients_at_once", "image_patches", *_MODEL)
_MANY, _WIDE = 32, 1024  # Above these, building a model only to refuse it could take minutes.
_MOMENTS = {"adam": 2, "adamw": 2, "adagrad": 1, "rmsprop": 1, "sgd": 0}
_BATCHES_SEEN = 1000
_NO_MEMORY = re.compile("DefaultCPUAllocator|out of memory|size calculation overflowed|bad_alloc")

Build = Callable[[Settings], nn.Module]


class TooLarge(InputError):
    """The settings do not fit in memory."""


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _advice(settings: Settings, keys: Iterable[str]) -> str:
    """Names those of `keys` that were raised above their defaults, the furthest first; or else all that can fall."""
    defaults = resolve([{key: settings[key] for key in ("model", "dataset")}])
    values = {key: value for key in keys if isinstance(value := settings.get(key), int) and value > 1}
    growth = {key: value / (defaults.get(key) or 1) for key, value in values.items()}
    chosen = sorted((key for key in values if growth[key] > 1), key=lambda key: -growth[key]) or values
    return f"Lower {' or '.join(f'{key} ({values[key]:,})' for key in chosen) or 'the size of the model'}."


def _require(size: float, what: str, keys: Iterable[str], settings: Settings, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    limit = torch.cuda.get_device_properties(device).total_memory if on_gpu else machine.memory_limit()
    if size > limit:
        raise TooLarge(
            f"These settings need at least {size / 2**30:,.1f} GB of memory for {what}, and "
            f"{'the GPU has' if on_gpu else 'this process may use'} {limit / 2**30:,.1f} GB. {_advice(settings, keys)}"
        )


@contextmanager
def allocating(settings: Settings) -> Iterator[None]:
    """Turns an allocation that fails into a refusal."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        advice = _advice(settings, _BATCH)
        raise TooLarge(f"These settings need more memory than this process can get. {advice}") from error


class _Uninitialised(TorchFunctionMode):
    """Draws no initial weights, so their pages are never touched."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def _copies(settings: Settings, device: torch.device) -> int:
    """How many times training holds each weight."""
    if registry.find(settings["model"]).origin != "recx":  # It may hold weights that never get a gradient.
        return 1 if device.type == "cuda" else 2
    return 2 + _MOMENTS.get(settings.get("learner", ""), 0)


@contextmanager
def building(build: Build, settings: Settings, device: torch.device) -> Iterator[None]:
    """The context to seed and build a model in. Its weights are counted before they are initialised.

    `build` makes the same model on the CPU. A very wide or deep one is first weighed with it, at two small depths.
    """
    copies, alive, total = _copies(settings, device), set[int](), 0

    def require(size: float) -> None:
        _require(size * copies, "the weights and their copies in training", _MODEL, settings, device)

    def forget(key: int, size: int) -> None:
        nonlocal total
        alive.remove(key)
        total -= size

    def count(module: nn.Module, name: str, weight: Tensor) -> None:
        nonlocal total
        if id(weight) not in alive and not nn.parameter.is_lazy(weight):  # A weight may be tied, or replaced.
            alive.add(id(weight))
            total += weight.nbytes
            weakref.finalize(weight, forget, id(weight), weight.nbytes)
            require(total)

    def weigh(changes: Settings) -> int:
        with _Uninitialised():
            size = _bytes(weight for weight in build(settings | changes).parameters() if id(weight) in alive)
        gc.collect()  # A model that refers to itself would go on being counted.
        return size

    def above(keys: Iterable[str], least: int) -> list[str]:
        return [key for key in keys if isinstance(settings.get(key), int) and settings[key] > least]

    with allocating(settings), nn.modules.module.register_module_parameter_registration_hook(count):
        few = dict.fromkeys(above(_REPEATS, _MANY), 2)
        if few or above(_WIDTHS, _WIDE):
            base = weigh(few)
            require(base + sum((settings[key] - 2) * (weigh(few | {key: 3}) - base) for key in few))
        yield


def _kept(trainer: Trainer) -> tuple[float, float]:
    """Floats that a forward pass keeps for each token, and on the CPU for each pair of tokens in a sequence."""
    by_token, by_pair = 0.0, 0.0
    for module in trainer.model.modules():
        if isinstance(module, Mamba):
            by_token += module.in_proj.out_features + module.x_proj.out_features
        elif isinstance(module, SelfAttention):
            by_token += 4 * module.query.in_features  # Its input, queries, keys and values.
            by_pair += module.heads * (not isinstance(module, LinearAttention))
        elif isinstance(module, nn.GRU):
            by_token += module.hidden_size * module.num_layers
        elif type(module).__name__ == "MultiHeadAttention":  # RecBole's, whose module is slow to import.
            by_pair += getattr(module, "num_attention_heads", 0)
    if isinstance(table := getattr(getattr(trainer.model, "inner", trainer.model), "item_embedding", 0), nn.Embedding):
        by_token += table.embedding_dim
    if "bottleneck" in trainer.settings:  # Each domain attends within its own stream.
        by_pair /= len(trainer.data.domain_tokens)
    return by_token, by_pair * (trainer.device.type == "cpu")


def check_batches(trainer: Trainer) -> None:
    """The costliest of a next-item model's first batches, or its longest window alone."""
    settings, windows = trainer.settings, trainer.windows
    lengths = (windows.end - windows.start).astype(np.float64)
    if not isinstance(trainer.model, PackedRecommender) and hasattr(trainer.model, "inner"):  # Its rows are padded.
        lengths[:] = settings["MAX_ITEM_LIST_LENGTH"]
    by_token, by_pair = _kept(trainer)
    floats = lengths * (by_token + by_pair * lengths)
    order = seed_epoch(settings["seed"], 1).permutation(len(windows)) if settings["shuffle"] else np.arange(len(floats))
    batches = islice(groups(windows.n_targets[order], settings["train_batch_size"]), _BATCHES_SEEN)
    most = max(floats.max(), *(floats[order[batch]].sum() / distributed.size() for batch in batches))
    _require(_bytes(trainer.model.parameters()) + _FLOAT * most, "one batch", _BATCH, settings, trainer.device)


def check_clients(private: Iterable[Tensor], clients: int, settings: Settings, device: torch.device) -> None:
    """Every client's `private` state, and a checkpoint's copy of it, which is on the CPU."""
    size = _bytes(private) * clients * (1 if device.type == "cuda" else 2)
    dealt = ("n_clients",) if settings.get("n_clients") == clients else ()
    _require(size, f"the private weights of {clients:,} clients", (*dealt, *_MODEL), settings, device)


def _taking_part(clients: int, settings: Settings) -> int:
    """How many clients one process expects in a round."""
    sites = settings["flower_sites"] if settings["engine"] == "flower" else 1
    return max(1, int(clients * settings["client_fraction"] * (1 - settings["client_dropout"]) / sites))


def check_click_batches(model: MRFF, lengths: np.ndarray, settings: Settings, device: torch.device) -> None:
    """`lengths` are the windows of the clients that train, ascending. A batch is padded to its longest."""
    lengths = lengths[np.linspace(0, len(lengths) - 1, _taking_part(len(lengths), settings)).astype(np.int64)]
    starts = np.arange(0, len(lengths), settings["clients_at_once"])
    ends = np.append(starts[1:], len(lengths))
    longest, width = lengths[ends - 1].astype(np.float64), model.final_norm.normalized_shape[0]
    ffns = settings["public_ffns"] + settings["private_ffn"] + bool(model.n_groups)
    floats = settings["n_layers"] * longest * (4 * width + ffns * (settings["ffn_size"] or 0) + longest)
    gradients = sum(
        weight.nbytes / (model.n_groups if model.owners[name] == "group" else 1)
        for name, weight in model.named_parameters()
    )
    size = ((ends - starts) * (_FLOAT * floats + gradients * (settings["federation"] != "central"))).max()
    _require(size, "one batch of clients", _BATCH, settings, device)


def check_sensing_batches(network: Network, samples: np.ndarray, settings: Settings, device: torch.device) -> None:
    """`samples` counts those of each client that trains."""
    patches, weights = network.patches.count, _bytes(network.state_dict().values())
    rows = int((samples // -(-samples // settings["train_batch_size"])).max(initial=0))  # Batches are of even sizes.
    by_token = len(network.blocks) * (3 * settings["hidden_size"] + settings["inner_size"])
    by_token += len(network.blocks) * settings["n_heads"] * patches
    floats = rows * patches * max(by_token, 2 * settings.get("prototypes", 0))
    _require(weights + _FLOAT * floats, "one batch", _BATCH, settings, device)
    # Their trained weights, and those again in one stack.
    at_once = min(settings["clients_at_once"], _taking_part(len(samples), settings))
    _require(2 * at_once * weights, "one batch of clients", ("clients_at_once", *_MODEL), settings, device)
