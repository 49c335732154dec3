"""Dropout. PyTorch's own is the reference, and on the CPU spends most of its time generating random numbers."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.machine import uses_kernels
from recbole_ext.ops.cpu.kernel import Floats, Kernel, Longs, fits_kernels, kernel, kernel_helper, share, workers
from recbole_ext.ops.cpu.simd import FLOATS, LANE_NUMBERS, LANES, emit_splat, load, splat, store, vector

_LOW = 2**32 - 1


def _emit_hash(builder: Any, index: Any, seed: Any) -> Any:
    """32 random bits for each lane of `index`, which is 32 bits wide. `_hashed_tensor` is the plain form."""

    def constant(value: int) -> Any:
        return ir.Constant(index.type, [value] * LANES)

    low, high = (
        emit_splat(builder, builder.trunc(builder.lshr(seed, seed.type(n)), index.type.element)) for n in (0, 32)
    )
    bits = builder.add(index, low)
    for shift, factor, salt in ((16, 0x85EBCA6B, high), (13, 0xC2B2AE35, constant(0)), (16, 0x9E3779B1, constant(0))):
        bits = builder.xor(builder.mul(builder.xor(bits, builder.lshr(bits, constant(shift))), constant(factor)), salt)
    return bits


@intrinsic
def _hashed(_: Any, index: Any, seed: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = LANE_NUMBERS.type.element
        bits = _emit_hash(builder, emit_splat(builder, builder.trunc(args[0], word)), args[1])
        return builder.zext(builder.extract_element(bits, word(0)), args[0].type)

    return types.int64(types.int64, types.int64), emit


@intrinsic
def stays_vector(_: Any, first: Any, seed: Any, threshold: Any) -> Any:
    """1 or 0 for each of the 16 entries from `first` on. An entry's fate depends on the seed and its index alone."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, limit = (emit_splat(builder, builder.trunc(args[i], LANE_NUMBERS.type.element)) for i in (0, 2))
        bits = _emit_hash(builder, builder.add(start, LANE_NUMBERS), args[1])
        return builder.uitofp(builder.icmp_unsigned(">=", bits, limit), FLOATS)

    return vector(types.int64, types.int64, types.int64), emit


@kernel_helper
def _drop_span(x: Floats, begin: int, end: int, seed: int, threshold: int, out: Floats) -> None:
    scale, whole = splat(2**32 / (2**32 - threshold)), end - (end - begin) % LANES
    for i in range(begin, whole, LANES):
        store(out, i, load(x, i) * (stays_vector(i, seed, threshold) * scale))
    for i in range(whole, end):
        out[i] = x[i] * np.float32(2**32 / (2**32 - threshold) * (_hashed(i, seed) >= threshold))


@kernel
def _drop(worker: int, workers: int, x: Floats, size: int, seed: int, threshold: int, out: Floats) -> None:
    begin, end = share(size, worker, workers)
    _drop_span(x, begin, end, seed, threshold, out)


@kernel
def _drop_keyed(
    worker: int,
    workers: int,
    x: Floats,
    clients: int,
    rows: int,
    columns: int,
    keys: Longs,
    site: int,
    threshold: int,
    out: Floats,
) -> None:
    for client in range(worker, clients, workers):
        for row in range(rows):
            seed = _hashed(row, keys[client] + (site << 20)) + ((keys[client] >> 32) << 32)
            first = (client * rows + row) * columns
            _drop_span(x + first, 0, columns, seed, threshold, out + first)


class _Masked(torch.autograd.Function):
    """A mask is hashed again for the backward pass, which is faster than reading it from memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, masking: Kernel, *arguments: Any) -> Tensor:
        ctx.arguments, out = (masking, *arguments), torch.empty(x.shape)
        masking(workers(), x.contiguous(), *arguments, out)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _Masked.apply(upstream, *ctx.arguments), *[None] * len(ctx.arguments)


def new_seed() -> int:
    return int(torch.randint(2**62, ()))


def threshold_of(p: float) -> int:
    """An entry is dropped if its hash is below this."""
    return int(p * 2**32)


def dropout(x: Tensor, p: float) -> Tensor:
    """Zero each entry with probability p < 1 and scale the rest. Follows `torch.manual_seed`."""
    if p == 0 or x.device.type != "cpu" or x.dtype != torch.float32:
        return torch.native_dropout(x, p, True)[0] if p and x.device.type in ("cuda", "meta") else F.dropout(x, p)
    if not uses_kernels():  # The same mask.
        bits = _hashed_tensor(torch.arange(x.numel()), torch.tensor(new_seed()))
        return x * (bits >= threshold_of(p)).view(x.shape) / (1 - p)
    return _Masked.apply(x, _drop, x.numel(), new_seed(), threshold_of(p))


def _hashed_tensor(index: Tensor, seed: Tensor) -> Tensor:
    """32 random bits, in int64 tensors. A product may overflow, which leaves its low 32 bits right."""
    bits = (index + seed) & _LOW
    bits = ((bits ^ bits >> 16) * 0x85EBCA6B & _LOW) ^ (seed >> 32 & _LOW)
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _LOW
    return (bits ^ bits >> 16) * 0x9E3779B1 & _LOW


def reference_keyed_dropout(x: Tensor, keys: Tensor, site: int, p: float) -> Tensor:
    """The same masks as the CPU kernel's, made on the device of `x`."""
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[1:])
    seeds = _hashed_tensor(rows, keys[:, None] + (site << 20)) + (keys[:, None] >> 32 << 32)
    return x * (_hashed_tensor(columns, seeds[:, :, None]) >= threshold_of(p)) / (1 - p)


def keyed_dropout(x: Tensor, keys: Tensor, site: int, p: float) -> Tensor:
    """Dropout on (C, rows, columns), in which an entry's fate depends on its key (C), the site and its place alone."""
    if not fits_kernels(x):
        return reference_keyed_dropout(x, keys, site, p)
    return _Masked.apply(x, _drop_keyed, *x.shape, keys, site, threshold_of(p))
