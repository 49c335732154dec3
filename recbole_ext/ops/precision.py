"""Keeps chosen operations in float32 under autocast, whose own lists of such operations differ by device."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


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
