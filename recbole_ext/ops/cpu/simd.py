"""A vector of 16 floats for Numba kernels.

LLVM does not vectorise loops that call `exp`, and does not block matrix products into registers, so
the kernels vectorise explicitly with this type. LLVM lowers it to the host's own instructions: one
AVX-512 register, two AVX2 registers or four NEON registers.

`load` and `store` take a pointer to floats and an offset in elements, and check no bounds.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
LOG2_E = np.float32(np.log2(np.e))

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)
LANE_NUMBERS = ir.Constant(_INTS, list(range(LANES)))

# 2^f = 1 + f·p(f) on [-1/2, 1/2], to a relative error of 3e-7. Lowest power first.
_EXP2_SERIES = [1.0, 0.69314718, 0.24022349, 0.05550381, 0.0096663685, 0.0013381303]
# Results stop at 2^-72, far below float32 rounding, so that their products are not slow denormals.
_EXP2_FLOOR = -72.0
# The normal's tail, from Abramowitz and Stegun 26.2.17.
_TAIL_SCALE, _TAIL_SERIES = 0.2316419, [0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429]
# Adding this rounds to an integer and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23
_FLUSH_TO_ZERO = 1 << 15  # In the register MXCSR.


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="RecxVector")


vector = _Vector()


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def padded(tensor: torch.Tensor, rows: int = 1, columns: int = LANES) -> torch.Tensor:
    """A contiguous matrix, with zeros added up to multiples of `rows` and `columns`."""
    extra = (0, -tensor.shape[1] % columns, 0, -tensor.shape[0] % rows)
    tensor = tensor.detach()
    return (torch.nn.functional.pad(tensor, extra) if any(extra) else tensor).contiguous()


def _constant(value: float) -> Any:
    return ir.Constant(FLOATS, [float(value)] * LANES)


def _address(builder: Any, args: Any) -> Any:
    return builder.bitcast(builder.gep(args[0], [args[1]]), FLOATS.as_pointer())


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(function, [a, b, c])


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    """A NaN in `a` is propagated."""
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(builder, args), align=4)

    return vector(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(builder, args), align=4)

    return types.void(array, types.intp, vector), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, _INT(0), _INT(2), _INT(1)])  # To read, into the second-level cache, as data.


def emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, _INT(0))
    return builder.shuffle_vector(first, first, ir.Constant(_INTS, [0] * LANES))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """One number in every lane."""
    return vector(types.float32), lambda _, builder, __, args: emit_splat(builder, args[0])


@intrinsic
def load_splat(_: Any, array: Any, offset: Any) -> Any:
    """One element of an array in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_address(builder, args), _FLOAT.as_pointer())
        return emit_splat(builder, builder.load(address))

    return vector(array, types.intp), emit


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c."""
    return vector(vector, vector, vector), lambda _, builder, __, args: emit_fma(builder, *args)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return vector(vector, vector), lambda _, builder, __, args: _maximum(builder, *args)


@intrinsic
def at_least(_: Any, value: Any, limit: Any, yes: Any, no: Any) -> Any:
    """Lane by lane, `yes` if value >= limit, and otherwise `no`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">=", args[0], args[1]), args[2], args[3])

    return vector(vector, vector, vector, vector), emit


@intrinsic
def first_lanes(_: Any, value: Any, count: Any, others: Any) -> Any:
    """The first `count` lanes of `value`, and the rest from `others`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counts = emit_splat(builder, builder.trunc(args[1], _INT))
        return builder.select(builder.icmp_signed("<", LANE_NUMBERS, counts), args[0], args[2])

    return vector(vector, types.intp, vector), emit


def _control(builder: Any, name: str, word: Any) -> None:
    function = ir.FunctionType(ir.VoidType(), [word.type])
    builder.call(cgutils.get_or_insert_function(builder.module, function, f"llvm.x86.sse.{name}"), [word])


@intrinsic
def flush_denormals(_: Any, flush: Any) -> Any:
    """Sets whether this thread rounds denormal results to zero, and returns whether it did. On x86 they are slow."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not binding.get_process_triple().startswith("x86"):
            return args[0]
        _control(builder, "stmxcsr", word := cgutils.alloca_once(builder, _INT))
        before, bit = builder.load(word), _INT(_FLUSH_TO_ZERO)
        builder.store(builder.select(args[0], builder.or_(before, bit), builder.and_(before, builder.not_(bit))), word)
        _control(builder, "ldmxcsr", word)
        return cgutils.is_true(builder, builder.and_(before, bit))

    return types.boolean(types.boolean), emit


def _reduced(builder: Any, lanes: Any, join: Callable[[Any, Any], Any]) -> Any:
    width = LANES
    while width > 1:
        width //= 2
        kind = ir.VectorType(_INT, width)
        low, high = (ir.Constant(kind, list(range(start, start + width))) for start in (0, width))
        lanes = join(*(builder.shuffle_vector(lanes, lanes, half) for half in (low, high)))
    return builder.extract_element(lanes, _INT(0))


@intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes."""
    return types.float32(vector), lambda _, builder, __, args: _reduced(builder, args[0], builder.fadd)


@intrinsic
def highest(_: Any, value: Any) -> Any:
    """The maximum of the lanes."""
    return types.float32(vector), lambda _, builder, __, args: _reduced(builder, args[0], partial(_maximum, builder))


def _series(builder: Any, coefficients: list[float], x: Any) -> Any:
    value = _constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = emit_fma(builder, value, x, _constant(coefficient))
    return value


def _exp2(builder: Any, value: Any) -> Any:
    x = _maximum(builder, value, _constant(_EXP2_FLOOR))
    shifted = builder.fadd(x, _constant(_ROUNDER))
    fraction = builder.fsub(x, builder.fsub(shifted, _constant(_ROUNDER)))
    power = builder.shl(builder.bitcast(shifted, _INTS), ir.Constant(_INTS, [23] * LANES))
    # Adding to the exponent's bits leaves the multipliers free.
    series = _series(builder, _EXP2_SERIES, fraction)
    return builder.bitcast(builder.add(builder.bitcast(series, _INTS), power), FLOATS)


@intrinsic
def exp2(_: Any, value: Any) -> Any:
    """2^x for x below 127. NaN is propagated."""
    return vector(vector), lambda _, builder, __, args: _exp2(builder, args[0])


@intrinsic
def normal(_: Any, value: Any) -> Any:
    """The standard normal's cumulative distribution function, accurate to 2e-7, and its density."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = args[0]
        slope, offset = _constant(-float(LOG2_E) / 2), _constant(-np.log2(2 * np.pi) / 2)
        exponent = emit_fma(builder, builder.fmul(x, x), slope, offset)
        density, size = _exp2(builder, exponent), _maximum(builder, x, builder.fneg(x))
        t = builder.fdiv(_constant(1.0), emit_fma(builder, size, _constant(_TAIL_SCALE), _constant(1.0)))
        tail = builder.fmul(builder.fmul(density, t), _series(builder, _TAIL_SERIES, t))
        below = builder.select(builder.fcmp_ordered("<", x, _constant(0.0)), tail, builder.fsub(_constant(1.0), tail))
        return context.make_tuple(builder, signature.return_type, [below, density])

    return types.UniTuple(vector, 2)(vector), emit


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def choose(_: Any) -> Any:
        return lambda a, b: vector if a == b == vector else None

    lower_builtin(function, vector, vector)(lambda _, builder, __, args: getattr(builder, instruction)(*args))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
