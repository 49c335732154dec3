"""Refuses a model whose weights cannot fit in memory, and says what to lower when an allocation fails."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from recbole_ext import machine
from recbole_ext.config.kinds import Mark
from recbole_ext.config.schema import schema_of
from recbole_ext.errors import InputError

_CPU_FAILURES = ("DefaultCPUAllocator", "size calculation overflowed")  # PyTorch has no error class for these.


class TooLarge(InputError):
    """The settings do not fit in memory."""


def _growth(settings: Mapping[str, Any]) -> dict[str, float]:
    """Each size that can be lowered, as a multiple of its default. The largest comes first."""
    schema = schema_of(settings["model"])
    sizes = [key for key in schema.marked(Mark.SIZE) if (settings.get(key) or 0) > 1]
    growth = {key: settings[key] / (schema.defaults.get(key) or 1) for key in sizes}
    return dict(sorted(growth.items(), key=lambda pair: -pair[1]))


def _advice(settings: Mapping[str, Any]) -> str:
    growth = _growth(settings)
    chosen = [key for key in growth if growth[key] > 1] or growth
    return f"Lower {' or '.join(f'{key} ({settings[key]:,})' for key in chosen)}."


def require(size: float, what: str, settings: Mapping[str, Any], device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    limit = torch.cuda.get_device_properties(device).total_memory if on_gpu else machine.memory_limit()
    if size > limit:
        raise TooLarge(
            f"These settings need at least {size / 2**30:,.1f} GB of memory for {what}, and "
            f"{'the GPU has' if on_gpu else 'this process may use'} {limit / 2**30:,.1f} GB. {_advice(settings)}"
        )


def check_weights(
    build: Callable[[Any, torch.device], nn.Module], copies: int, settings: Any, device: torch.device
) -> None:
    """Counts the weights of a model that is larger than its default, on the `meta` device, which allocates nothing.

    Training holds each weight `copies` times. A very deep model is slow to build, so it is counted at two depths.
    """

    def size(changes: dict[str, int]) -> int:
        with torch.device("meta") as meta:
            return sum(value.nbytes for value in {*build(settings | changes, meta).state_dict(keep_vars=True).values()})

    if max(_growth(settings).values(), default=1) > 1:
        shallow = {key: 2 for key in schema_of(settings["model"]).marked(Mark.DEPTH) if settings.get(key, 0) > 3}
        try:
            base = size(shallow)
            total = base + sum((settings[key] - 2) * (size(shallow | {key: 3}) - base) for key in shallow)
        except Exception:  # A constructor may need real values. If it has a fault, the real build reports that.
            return
        require(total * copies, "the weights and their copies in training", settings, device)


@contextmanager
def advice_on_failure(settings: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in _CPU_FAILURES):
            raise TooLarge(f"These settings need more memory than this process can get. {_advice(settings)}") from error
        raise
