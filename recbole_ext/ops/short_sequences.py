"""Layers of a transformer on B samples of so few tokens Z that PyTorch's calls cost more than the sums do.

Each has a CPU kernel for training, and gives its reference's values, gradients and dropout masks.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops.cpu.kernel import Floats, fits_kernels, kernel, kernel_helper, share, workers
from recbole_ext.ops.cpu.simd import (
    LANES,
    LOG2_E,
    exp2,
    first_lanes,
    fma,
    highest,
    load,
    load_splat,
    maximum,
    splat,
    store,
    total,
)
from recbole_ext.ops.dropout import dropout, new_seed, stays_vector, threshold_of


def _fits(x: Tensor) -> bool:
    """Without gradients the reference runs, which ONNX can trace."""
    return x.requires_grad and x.shape[-1] % LANES == 0 and fits_kernels(x)


def _masks(p: float) -> tuple[int, int]:
    return new_seed() if p else 0, threshold_of(p)


@kernel_helper
def _kept(first: int, seed: int, threshold: int) -> Any:
    return stays_vector(first, seed, threshold) * splat(2**32 / (2**32 - threshold))


@kernel_helper
def _transpose(rows: Floats, count: int, stride: int, width: int, out: Floats) -> None:
    """To (width, LANES). The lanes from `count` on stay as they are."""
    for row in range(count):
        for d in range(width):
            out[d * LANES + row] = rows[row * stride + d]


@kernel_helper
def _products(x: Floats, transposed: Floats, width: int) -> Any:
    even, odd = splat(0), splat(0)
    for d in range(0, width, 2):
        even = fma(load_splat(x, d), load(transposed, d * LANES), even)
        odd = fma(load_splat(x, d + 1), load(transposed, (d + 1) * LANES), odd)
    return even + odd


@kernel_helper
def _mix(weights: Floats, step: int, rows: Floats, count: int, stride: int, width: int, out: Floats) -> None:
    """The sum of some rows, whose weights lie `step` apart."""
    for d in range(0, width, LANES):
        sums = splat(0)
        for row in range(count):
            sums = fma(load_splat(weights, row * step), load(rows, row * stride + d), sums)
        store(out, d, sums)


@kernel
def _attend(
    worker: int,
    workers: int,
    stacked: Floats,
    samples: int,
    tokens: int,
    heads: int,
    width: int,
    seed: int,
    threshold: int,
    scratch: Floats,
    weights: Floats,
    out: Floats,
) -> None:
    """Keys lie along the lanes. `weights` (B, H, Z, LANES) gets those before dropout. `scratch` starts at 0."""
    keys, side, scale = scratch + worker * (width + LANES) * LANES, heads * width, splat(LOG2_E / np.sqrt(width))
    dropped, (begin, end) = keys + width * LANES, share(samples * heads, worker, workers)
    for pair in range(begin, end):
        first, head = pair // heads * tokens * side, pair % heads * width
        own = stacked + (3 * first + head)
        _transpose(own + side, tokens, 3 * side, width, keys)
        for i in range(tokens):
            logits = first_lanes(_products(own + 3 * i * side, keys, width) * scale, tokens, splat(-np.inf))
            odds = first_lanes(exp2(logits - splat(highest(logits))), tokens, splat(0))
            row, shares = pair * tokens + i, odds * splat(np.float32(1) / total(odds))
            store(weights, row * LANES, shares)
            store(dropped, i * LANES, shares * _kept(row * tokens, seed, threshold))
        for i in range(tokens):
            _mix(dropped + i * LANES, 1, own + 2 * side, tokens, 3 * side, width, out + (first + i * side + head))


@kernel
def _attend_backward(
    worker: int,
    workers: int,
    stacked: Floats,
    samples: int,
    tokens: int,
    heads: int,
    width: int,
    seed: int,
    threshold: int,
    scratch: Floats,
    weights: Floats,
    dout: Floats,
    dstacked: Floats,
) -> None:
    values, side, scale = scratch + worker * (width + 2 * LANES) * LANES, heads * width, splat(1 / np.sqrt(width))
    dropped, dlogits = values + width * LANES, values + (width + LANES) * LANES
    begin, end = share(samples * heads, worker, workers)
    for pair in range(begin, end):
        first, head = pair // heads * tokens * side, pair % heads * width
        own, down, upstream = stacked + (3 * first + head), dstacked + (3 * first + head), dout + (first + head)
        _transpose(own + 2 * side, tokens, 3 * side, width, values)
        for i in range(tokens):
            shares, kept = (
                load(weights, (pair * tokens + i) * LANES),
                _kept((pair * tokens + i) * tokens, seed, threshold),
            )
            dshares = _products(upstream + i * side, values, width) * kept
            store(dropped, i * LANES, shares * kept)
            store(dlogits, i * LANES, shares * (dshares - splat(total(shares * dshares))) * scale)
        for i in range(tokens):
            _mix(dlogits + i * LANES, 1, own + side, tokens, 3 * side, width, down + 3 * i * side)
            _mix(dlogits + i, LANES, own, tokens, 3 * side, width, down + (3 * i + 1) * side)
            _mix(dropped + i, LANES, upstream, tokens, side, width, down + (3 * i + 2) * side)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stacked: Tensor, p: float) -> Tensor:
        samples, tokens, _, heads, width = stacked.shape
        weights, out = torch.empty(samples, heads, tokens, LANES), torch.empty(samples, tokens, heads * width)
        ctx.numbers, scratch = (samples, tokens, heads, width, *_masks(p)), torch.zeros(workers(), width + LANES, LANES)
        ctx.save_for_backward(stacked := stacked.contiguous(), weights)
        _attend(len(scratch), stacked, *ctx.numbers, scratch, weights, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        stacked, weights = ctx.saved_tensors
        scratch, dstacked = torch.zeros(workers(), stacked.shape[-1] + 2 * LANES, LANES), torch.empty_like(stacked)
        _attend_backward(len(scratch), stacked, *ctx.numbers, scratch, weights, dout.contiguous(), dstacked)
        return dstacked, None


def reference_attention(stacked: Tensor, p: float) -> Tensor:
    query, key, value = stacked.permute(2, 0, 3, 1, 4).contiguous()
    weights = dropout((query @ key.mT * int(stacked.shape[-1]) ** -0.5).softmax(-1), p)
    return (weights @ value).transpose(1, 2).flatten(2)


def attention(stacked: Tensor, p: float) -> Tensor:
    """Queries, keys and values (B, Z, 3, H, d) to (B, Z, H x d), with dropout of the weights."""
    return (_Attention.apply if _fits(stacked) and stacked.shape[1] <= LANES else reference_attention)(stacked, p)


@kernel
def _swish(
    worker: int, workers: int, x: Floats, size: int, seed: int, threshold: int, slopes: Floats, out: Floats
) -> None:
    begin, end = share(size // LANES, worker, workers)
    for i in range(begin * LANES, end * LANES, LANES):
        own = load(x, i)
        sigmoid = splat(1) / (splat(1) + exp2(maximum(own, splat(-80)) * splat(-LOG2_E)))
        kept = sigmoid * _kept(i, seed, threshold)
        store(out, i, own * kept)
        store(slopes, i, kept * fma(own, splat(1) - sigmoid, splat(1)))


class _Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        ctx.save_for_backward(slopes := torch.empty(x.shape))
        _swish(workers(), x.contiguous(), x.numel(), *_masks(p), slopes, out := torch.empty(x.shape))
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream * ctx.saved_tensors[0], None


def reference_swish(x: Tensor, p: float) -> Tensor:
    return dropout(F.silu(x), p)


def swish(x: Tensor, p: float) -> Tensor:
    """With dropout after it."""
    return (_Swish.apply if _fits(x) else reference_swish)(x, p)


@kernel
def _convolve(
    worker: int,
    workers: int,
    x: Floats,
    taps: Floats,
    samples: int,
    tokens: int,
    width: int,
    length: int,
    direction: int,
    out: Floats,
) -> None:
    """`taps` is (length, width). The `direction` -1 reads them backwards, which gives the gradient of `x`."""
    begin, end = share(samples, worker, workers)
    for first in range(begin * tokens, end * tokens, tokens):
        for t in range(tokens):
            for d in range(0, width, LANES):
                sums = splat(0)
                for s in range(max(0, t - length // 2), min(tokens, t + length // 2 + 1)):
                    tap = direction * (s - t) + length // 2
                    sums = fma(load(taps, tap * width + d), load(x, (first + s) * width + d), sums)
                store(out, (first + t) * width + d, sums)


@kernel
def _correlate(
    worker: int,
    workers: int,
    x: Floats,
    dout: Floats,
    samples: int,
    tokens: int,
    width: int,
    length: int,
    dtaps: Floats,
) -> None:
    for tap in range(worker, length, workers):
        shift = tap - length // 2
        for d in range(0, width, LANES):
            sums = splat(0)
            for first in range(0, samples * tokens, tokens):
                for t in range(first + max(0, -shift), first + min(tokens, tokens - shift)):
                    sums = fma(load(dout, t * width + d), load(x, (t + shift) * width + d), sums)
            store(dtaps, tap * width + d, sums)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Tensor) -> Tensor:
        taps, out = kernels.T.repeat_interleave(x.shape[2] // len(kernels), 1).contiguous(), torch.empty(x.shape)
        ctx.save_for_backward(x := x.contiguous(), taps)
        ctx.kernels = len(kernels)
        _convolve(workers(), x, taps, *x.shape, len(taps), 1, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor]:
        (x, taps), dout = ctx.saved_tensors, dout.contiguous()
        _convolve(workers(), dout, taps, *x.shape, len(taps), -1, dx := torch.empty_like(x))
        _correlate(workers(), x, dout, *x.shape, len(taps), dtaps := torch.empty_like(taps))
        return dx, dtaps.view(len(taps), ctx.kernels, -1).sum(2).T


def reference_convolution(x: Tensor, kernels: Tensor) -> Tensor:
    count, length = x.shape[1], kernels.shape[1]
    places = torch.arange(count, device=x.device)
    taps = places - places[:, None] + length // 2 + count  # With so few tokens, a banded matrix is fastest.
    bands = F.pad(kernels, (count, count))[:, taps]
    return torch.einsum("kts,bskc->btkc", bands, x.unflatten(2, (len(kernels), -1))).flatten(2)


def convolution(x: Tensor, kernels: Tensor) -> Tensor:
    """x (B, Z, D), same-padded and depthwise. Each of the kernels (K, odd length) has D / K neighbouring channels."""
    return (_Convolution.apply if _fits(x) else reference_convolution)(x, kernels)
