"""Depthwise convolution within each packed sequence.

Every form takes a signal (T, E) and a kernel (L, E) whose row j weighs the token j places back, and returns (T, E).
Only the short form takes sequences longer than L.
"""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from numpy import ndarray
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops.layout import Layout
from recbole_ext.ops.precision import in_float32
from recbole_ext.ops.simd import LANES, fits_kernels, fma, load, padded, splat, store, workers


@in_float32
def circular_convolution(signal: Tensor, kernel: Tensor, layout: Layout, length: int | None = None) -> Tensor:
    """Convolve sequences that are padded with zeros to `length` (L by default). Later tokens wrap around."""
    length = length or len(kernel)
    spectrum = torch.fft.rfft(layout.pad(signal, length), dim=1) * torch.fft.rfft(kernel, length, dim=0)
    return layout.unpad(torch.fft.irfft(spectrum, length, dim=1))


def reference_convolution(signal: Tensor, kernel: Tensor, layout: Layout) -> Tensor:
    """Causal convolution, by FFTs that are long enough to avoid wrap-around."""
    longest = int(layout.lengths.max())
    return circular_convolution(signal, kernel[:longest], layout, 2 * longest)


@in_float32
def causal_convolution(signal: Tensor, kernel: Tensor, layout: Layout) -> Tensor:
    if layout.lengths.max() > len(kernel):
        raise ValueError("a sequence is longer than the kernel")
    if signal.device.type == "cpu" and signal.dtype == torch.float32:
        return _DirectSum.apply(signal, kernel, layout)
    return reference_convolution(signal, kernel, layout)


def shifted_sum(signal: Tensor, kernel: Tensor, layout: Layout) -> Tensor:
    """Causal convolution, by one shifted copy for each tap."""
    out, earlier = signal * kernel[0], F.pad(signal, (0, 0, len(kernel) - 1, 0))
    for back in range(1, len(kernel)):
        shifted = earlier[len(kernel) - 1 - back : -back]
        out = torch.addcmul(out, shifted * (layout.positions >= back)[:, None].to(out.dtype), kernel[back])
    return out


def short_convolution(signal: Tensor, kernel: Tensor, layout: Layout) -> Tensor:
    """Causal convolution, for a kernel of a few taps."""
    return (_DirectSum.apply if fits_kernels(signal) else shifted_sum)(signal, kernel, layout)


@njit(parallel=True, cache=True)
def _forward(signal: ndarray, kernel: ndarray, offsets: ndarray, out: ndarray) -> None:
    channels = signal.shape[1]
    for block in prange(channels // LANES):
        e = np.intp(block) * LANES
        for sequence in range(len(offsets) - 1):
            for t in range(offsets[sequence], offsets[sequence + 1]):
                total = splat(0)
                for s in range(max(offsets[sequence], t + 1 - len(kernel)), t + 1):
                    total = fma(load(kernel, (t - s) * channels + e), load(signal, s * channels + e), total)
                store(out, t * channels + e, total)


@njit(parallel=True, cache=True)
def _backward(
    signal: ndarray, kernel: ndarray, offsets: ndarray, dout: ndarray, dsignal: ndarray, dkernel: ndarray
) -> None:
    channels = signal.shape[1]
    for block in prange(channels // LANES):
        e = np.intp(block) * LANES
        for sequence in range(len(offsets) - 1):
            for s in range(offsets[sequence], offsets[sequence + 1]):
                value, total = load(signal, s * channels + e), splat(0)
                for t in range(s, min(offsets[sequence + 1], s + len(kernel))):
                    upstream, tap = load(dout, t * channels + e), (t - s) * channels + e
                    total = fma(load(kernel, tap), upstream, total)
                    store(dkernel, tap, fma(value, upstream, load(dkernel, tap)))
                store(dsignal, s * channels + e, total)


class _DirectSum(torch.autograd.Function):
    """Histories are short, so summing directly is faster than padding them all for an FFT."""

    @staticmethod
    def forward(ctx: Any, signal: Tensor, kernel: Tensor, layout: Layout) -> Tensor:
        ctx.save_for_backward(signal, kernel)
        ctx.offsets = layout.offsets
        rows = padded(signal)
        out = torch.empty(rows.shape)
        workers()
        _forward(rows, padded(kernel), layout.offsets, out.numpy())
        return out[:, : signal.shape[1]]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        signal, kernel = (padded(x) for x in ctx.saved_tensors)
        dsignal, dkernel = torch.empty(signal.shape), torch.zeros(kernel.shape)
        workers()
        _backward(signal, kernel, ctx.offsets, padded(dout), dsignal.numpy(), dkernel.numpy())
        return dsignal[:, : dout.shape[1]], dkernel[:, : dout.shape[1]], None
