"""bf16 training. A GPU uses autocast, with chosen operations kept in float32. On the CPU the kernels round factors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from recbole_ext.ops.cpu.matmul import BF16, bf16_instructions

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


_IN_BF16 = ContextVar("bf16 products", default=False)


@contextmanager
def bf16_training(device: torch.device, enabled: bool) -> Iterator[None]:
    """The context of a forward pass. The backward pass follows it."""
    token = _IN_BF16.set(enabled)
    try:
        with torch.autocast(device.type, torch.bfloat16) if enabled and device.type != "cpu" else nullcontext():
            yield
    finally:
        _IN_BF16.reset(token)


def product_mode() -> int:
    """The `mode` of a CPU kernel's large products."""
    return BF16 if _IN_BF16.get() and bf16_instructions() else 0


def widened(x: Tensor) -> Tensor:
    """16-bit floats as float32. Any other tensor is returned as it is."""
    return x.float() if x.dtype in (torch.bfloat16, torch.float16) else x


def in_float32(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run with autocast off, and with the tensors among the arguments widened."""

    def cast(value: Any) -> Any:
        return widened(value) if isinstance(value, Tensor) else value

    @wraps(function)
    def wrapped(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        device = next(x.device for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        with torch.autocast(device.type, enabled=False):
            return function(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})

    return wrapped
