"""Linear maps by recx's own CPU product. With AVX-512 it is faster than BLAS, and it can use bf16."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.ops.cpu.kernel import Floats, fits_kernels, kernel_helper, share, workers
from recbole_ext.ops.cpu.matmul import ADD, WINS_ALONE, multiply, multiplying_kernel
from recbole_ext.ops.cpu.simd import LANES, load, splat, store
from recbole_ext.ops.precision import product_mode

_TILE = 96
_LEAST_ROWS, _MOST_WEIGHTS = 256, 2**17  # Outside these, transposing the weights or keeping them in cache costs more.


@multiplying_kernel
def _forward(
    worker: int,
    workers: int,
    x: Floats,
    weights: Floats,
    bias: Floats,
    count: int,
    rows: int,
    inputs: int,
    outputs: int,
    weight_step: int,
    bias_step: int,
    scratch: Floats,
    y: Floats,
    mode: int,
) -> None:
    """x is (count, rows, inputs). A step of 0 gives every matrix the same weights. `bias_step` -1 means no bias."""
    transposed, tiles, ready = scratch + worker * inputs * outputs, (rows + _TILE - 1) // _TILE, -1
    begin, end = share(count * tiles, worker, workers)
    for job in range(begin, end):
        matrix, start = job // tiles, job % tiles * _TILE
        if ready != matrix * weight_step:
            ready = matrix * weight_step
            for i in range(inputs):
                for o in range(outputs):
                    transposed[i * outputs + o] = weights[ready + o * inputs + i]
        first, high = matrix * rows + start, min(_TILE, rows - start)
        out = y + first * outputs
        for r in range(high if bias_step >= 0 else 0):
            for o in range(0, outputs, LANES):
                store(out, r * outputs + o, load(bias, matrix * bias_step + o))
        source, adding = x + first * inputs, mode | (ADD * (bias_step >= 0))
        multiply(source, inputs, 1, transposed, outputs, out, outputs, high, outputs, inputs, adding)


@kernel_helper
def _add_rows(rows: Floats, count: int, width: int, add: bool, out: Floats) -> None:
    for o in range(0, width, LANES):
        total = load(out, o) if add else splat(0)
        for r in range(count):
            total = total + load(rows, r * width + o)
        store(out, o, total)


@multiplying_kernel
def _backward(
    worker: int,
    workers: int,
    x: Floats,
    weights: Floats,
    dy: Floats,
    count: int,
    rows: int,
    inputs: int,
    outputs: int,
    weight_step: int,
    dx: Floats,
    dweights: Floats,
    dbias: Floats,
    mode: int,
) -> None:
    """Fill dx, and a slice of dweights and dbias for each matrix. One matrix alone has a slice for each worker."""
    pieces = count if count > 1 else workers
    begin, end = share(pieces, worker, workers)
    for piece in range(begin, end):
        first, last = share(count * rows, piece, pieces)
        own, down = weights + (piece * weight_step if count > 1 else 0), dweights + piece * outputs * inputs
        for start in range(first, last, _TILE):
            high, upstream = min(_TILE, last - start), dy + start * outputs
            multiply(upstream, outputs, 1, own, inputs, dx + start * inputs, inputs, high, inputs, outputs, mode)
            source, adding = x + start * inputs, mode | (ADD * (start > first))
            multiply(upstream, 1, outputs, source, inputs, down, inputs, outputs, inputs, high, adding)
            _add_rows(upstream, high, outputs, start > first, dbias + piece * outputs)


def _compact(x: Tensor) -> tuple[Tensor, int]:
    """Contiguous, and the distance between its slices. If all are one slice, that is 0."""
    return (x[0].contiguous(), 0) if len(x) == 1 or not x.stride(0) else (x.contiguous(), x[0].numel())


class _FusedLinear(torch.autograd.Function):
    """x (C, L, in), weight (C or 1, out, in) and bias (C or 1, out); or all three without their first axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        batched, (outputs, inputs) = x.ndim == 3, weight.shape[-2:]
        weights, step = _compact(weight) if batched else (weight.contiguous(), 0)
        biases, bias_step = (weights, -1) if bias is None else _compact(bias) if batched else (bias.contiguous(), 0)
        ctx.save_for_backward(x := x.contiguous(), weights)
        ctx.sizes, ctx.mode = (len(x) if batched else 1, x.shape[-2], inputs, outputs, step), product_mode()
        ctx.shapes = weight.shape, None if bias is None else bias.shape
        y, count = torch.empty(*x.shape[:-1], outputs), workers()
        _forward(count, x, weights, biases, *ctx.sizes, bias_step, torch.empty(count, inputs, outputs), y, ctx.mode)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), (matrices, rows, inputs, outputs, _) = ctx.saved_tensors, ctx.sizes
        count = min(workers(), matrices * rows)
        pieces = matrices if matrices > 1 else count
        dx, dweights, dbias = torch.empty(x.shape), torch.empty(pieces, outputs, inputs), torch.empty(pieces, outputs)
        _backward(count, x, weights, dy.contiguous(), *ctx.sizes, dx, dweights, dbias, ctx.mode)
        return dx, *(shape and g.sum_to_size(shape) for g, shape in zip((dweights, dbias), ctx.shapes, strict=True))


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """The kernels check no bounds, so shapes that do not match go to PyTorch, which raises or broadcasts."""
    outputs, inputs = weight.shape[-2:]
    biases = weight.shape[:-1], *([(1, outputs), (len(x), outputs)] if x.ndim == 3 else [])
    matches = weight.ndim == x.ndim and inputs == x.shape[-1] and (bias is None or bias.shape in biases)
    return matches and inputs % LANES == 0 and outputs * inputs <= _MOST_WEIGHTS and WINS_ALONE and fits_kernels(x)


def reference_batched_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight.mT if bias is None else x @ weight.mT + bias[:, None]


def batched_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x (C, L, in) to (C, L, out), by weight (C or 1, out, in) and bias (C or 1, out)."""
    fused = _fits(x, weight, bias) and x.numel() and weight.shape[1] % LANES == 0 and len(weight) in (1, len(x))
    return (_FusedLinear.apply if fused else reference_batched_linear)(x, weight, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.ndim != 2 or len(x) < _LEAST_ROWS or len(weight) < LANES or not _fits(x, weight, bias):
        return F.linear(x, weight, bias)
    if extra := -len(weight) % LANES:
        return linear(x, F.pad(weight, (0, 0, 0, extra)), bias if bias is None else F.pad(bias, (0, extra)))[:, :-extra]
    return _FusedLinear.apply(x, weight, bias)


class Linear(nn.Linear):
    """`nn.Linear`, by the CPU kernel where that is faster."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)
