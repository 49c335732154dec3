"""CPU kernels: functions of pointers and integers, which Numba compiles for this processor at their first call.

    @kernel
    def double(worker: int, workers: int, x: Floats, size: int) -> None:
        for i in range(worker, size, workers):
            x[i] *= 2

    double(workers(), tensor, len(tensor))

A kernel's annotations are its only signature, so it is compiled once. It allocates nothing and checks no bounds, and
`x + i` points i elements into x. Numba compiles such code several times faster than code on arrays. One compiled
launcher starts the workers of every kernel, which saves compiling a parallel loop for each.
"""

import ctypes
import operator
from collections.abc import Callable
from functools import cached_property, partial
from typing import Annotated, Any, TypeVar

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import event
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from recbole_ext import progress
from recbole_ext.machine import uses_kernels
from recbole_ext.ops import SOURCE_DIGEST
from recbole_ext.ops.layout import is_accelerator

# A contiguous tensor or array of this type. In place of `Floats` or `Doubles`, a number is an array of one element.
Floats = Annotated[Any, "float32"]
Doubles = Annotated[Any, "float64"]
Longs = Annotated[Any, "int64"]
Ints = Annotated[Any, "int32"]
Bytes = Annotated[Any, "int8"]

_MOST_ARGUMENTS = 30
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def workers() -> int:
    """As many as PyTorch has threads."""
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def _share_threads() -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(workers())
    if torch.get_num_threads() != threads:  # Numba's first start resizes an OpenMP pool that they share.
        torch.set_num_threads(threads)


def threading_layer() -> str:
    """The library that Numba runs the workers on."""
    _share_threads()
    return numba.threading_layer()


def fits_kernels(x: torch.Tensor) -> bool:
    in_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return in_float32 and not is_accelerator(x.device) and uses_kernels()


def kernel_helper(function: _Function) -> _Function:
    """Makes a function callable from kernels. Its sums may be reordered, so that they are vectorised."""
    return register_jitable(no_cfunc_wrapper=True, fastmath={"reassoc", "contract"}, **_OPTIONS)(function)


@kernel_helper
def share(count: int, worker: int, workers: int) -> tuple[int, int]:
    """The start and the end of a worker's part of range(count)."""
    return count * worker // workers, count * (worker + 1) // workers


@kernel_helper
def dot(a: Floats, b: Floats, width: int) -> float:
    total = np.float32(0)
    for d in range(width):
        total += a[d] * b[d]
    return total  # type: ignore[return-value]


class Pointer(types.CPointer):
    """A type of recx's own, so that `+` changes for nobody else's pointers."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"recx {dtype}*"


register_model(Pointer)(models.PointerModel)


@type_callable(operator.add)
def _type_of_sum(_: Any) -> Any:
    return lambda a, b: a if isinstance(a, Pointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _moved_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.intp)])


class _PlainPointer(np.ndarray):
    """What a kernel gets for a pointer when Python runs it."""

    def __add__(self, offset: Any) -> Any:
        return self[offset:]


def _keyed(function: _Function) -> _Function:
    """Numba's cache notices changes only in a function's own file. Its files are named after the function."""
    function.__qualname__ = f"{function.__name__}_{SOURCE_DIGEST}"
    return function


@intrinsic
def _call(_: Any, address: Any, worker: Any, count: Any, words: Any, size: Any) -> Any:
    """Calls a function with `worker`, `count` and exactly `size` of the 64-bit words."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word, done = args[0].type, builder.append_basic_block()
        first = builder.inttoptr(args[3], word.as_pointer())
        loaded = [builder.load(builder.gep(first, [word(index)])) for index in range(_MOST_ARGUMENTS)]
        switch = builder.switch(args[4], done)
        for own in range(_MOST_ARGUMENTS + 1):
            switch.add_case(own, case := builder.append_basic_block())
            builder.position_at_end(case)
            kind = ir.FunctionType(ir.VoidType(), [word] * (2 + own))
            builder.call(builder.inttoptr(args[0], kind.as_pointer()), [args[1], args[2], *loaded[:own]])
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(*[types.intp] * 5), emit


@numba.njit(parallel=True, cache=True, nogil=True)
@_keyed
def _launch(address: int, count: int, words: int, size: int) -> None:
    for worker in numba.prange(count):
        _call(address, worker, count, words, size)


class _Announcement(event.Listener):
    """Numba runs its compiler's passes only for what is not in its cache."""

    made = False

    def on_start(self, _: Any) -> None:
        if not self.made:
            self.made = True
            progress.CURRENT.get().note("Compiling the kernels that this command needs. Each is compiled only once.")

    def on_end(self, _: Any) -> None:
        pass


_ANNOUNCEMENT = _Announcement()
_WORDS = ctypes.c_int64 * _MOST_ARGUMENTS


def _address(kind: str, value: Any) -> int:
    if isinstance(value, torch.Tensor):
        if value.dtype == getattr(torch, kind) and value.is_cpu and value.is_contiguous():
            return value.data_ptr()
    elif value.dtype == kind and value.flags.c_contiguous:
        return value.ctypes.data
    raise TypeError(f"a kernel needs contiguous {kind} on the CPU, and got {value.dtype} of shape {value.shape}")


def _kinds(function: Callable[..., None]) -> list[str | None]:
    """The element type of each pointer, and None for each integer."""
    hints = [hint for name, hint in function.__annotations__.items() if name != "return"]
    return [hint.__metadata__[0] if hasattr(hint, "__metadata__") else None for hint in hints]


def _signature(function: Callable[..., None]) -> Any:
    return types.void(*(Pointer(getattr(types, kind)) if kind else types.intp for kind in _kinds(function)))


def _compiled(function: Callable[..., None]) -> Any:
    with event.install_listener("numba:run_pass", _ANNOUNCEMENT):
        return numba.cfunc(_signature(function), cache=True, **_OPTIONS)(_keyed(function))


class Routine:
    """A function that kernels call by its name, so that it is compiled once, and not again inside each of them."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, self._name = function, f"recx_{function.__name__}"
        self._compiled: Any = None
        self.call: Any = types.ExternalFunction(self._name, _signature(function))

    def load(self) -> None:
        if not self._compiled:
            self._compiled = _compiled(self._function)
            binding.add_symbol(self._name, self._compiled.address)


class Kernel:
    """Call it with the number of workers, and the arguments that follow `worker` and `workers`."""

    def __init__(self, function: Callable[..., None], needs: Routine | None = None) -> None:
        self._function, self._needs, self._kinds = function, needs, _kinds(function)[2:]
        assert len(self._kinds) <= _MOST_ARGUMENTS

    @cached_property
    def loaded(self) -> Any:
        if self._needs:
            self._needs.load()
        return _compiled(self._function)

    @cached_property
    def _directly(self) -> Any:
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (2 + len(self._kinds)))(self.loaded.address)

    def __call__(self, count: int, *arguments: Any) -> None:
        pairs = zip(self._kinds, arguments, strict=True)
        values = [(kind, np.array([x], kind) if kind and isinstance(x, int | float) else x) for kind, x in pairs]
        words = [_address(kind, x) if kind else operator.index(x) for kind, x in values]
        if count == 1:
            self._directly(0, 1, *words)
        elif count:
            address, packed = self.loaded.address, _WORDS(*words)
            _share_threads()
            _launch(address, count, ctypes.addressof(packed), len(words))

    def in_python(self, *arguments: Any) -> None:
        """The same for one worker, without compiling. It suits a kernel that takes arrays and uses no vectors."""
        pairs = zip(self._kinds, arguments, strict=True)
        self._function(0, 1, *(x.reshape(-1).view(_PlainPointer) if kind else x for kind, x in pairs))


kernel = Kernel


def kernel_with(routine: Routine) -> Callable[[Callable[..., None]], Kernel]:
    """The decorator for a kernel that calls `routine`."""
    return partial(Kernel, needs=routine)
