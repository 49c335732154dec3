"""Depthwise convolution within each packed sequence.

Every form takes a signal (T, E) and a kernel (L, E) whose row j weighs the token j places back, and returns (T, E).
Only the short form takes sequences longer than L.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.arrays import ranges
from recbole_ext.ops.cpu.kernel import Floats, Longs, fits_kernels, share, workers
from recbole_ext.ops.cpu.kernel import kernel as cpu_kernel
from recbole_ext.ops.cpu.simd import LANES, fma, load, padded, splat, store
from recbole_ext.ops.layout import Layout, is_accelerator
from recbole_ext.ops.precision import in_float32


@in_float32
def reference_circular_convolution(signal: Tensor, kernel: Tensor, layout: Layout, length: int | None = None) -> Tensor:
    """By FFTs of sequences that are padded with zeros to `length`, which is L by default."""
    length = length or len(kernel)
    spectrum = torch.fft.rfft(layout.pad(signal, length), dim=1) * torch.fft.rfft(kernel, length, dim=0)
    return layout.unpad(torch.fft.irfft(spectrum, length, dim=1))


def reference_convolution(signal: Tensor, kernel: Tensor, layout: Layout) -> Tensor:
    """Causal convolution, by FFTs that are long enough to avoid wrap-around."""
    longest = int(layout.lengths.max())
    return reference_circular_convolution(signal, kernel[:longest], layout, 2 * longest)


@in_float32
def _long_convolution(signal: Tensor, kernel: Tensor, layout: Layout, circular: bool) -> Tensor:
    if torch.jit.is_tracing():  # Of one sequence. ONNX has no complex numbers.
        backs = layout.positions[:, None] - layout.positions
        taps = kernel[(backs + len(kernel)) % len(kernel)]
        return ((taps if circular else taps * (backs >= 0)[..., None]) * signal).sum(1)
    if layout.lengths.max() > len(kernel):
        raise ValueError("a sequence is longer than the kernel")
    if fits_kernels(signal):
        return _DirectSum.apply(signal, kernel, layout, circular)
    return (reference_circular_convolution if circular else reference_convolution)(signal, kernel, layout)


def causal_convolution(signal: Tensor, kernel: Tensor, layout: Layout) -> Tensor:
    return _long_convolution(signal, kernel, layout, False)


def circular_convolution(signal: Tensor, kernel: Tensor, layout: Layout) -> Tensor:
    """The token j places ahead wraps around, and is weighed by the kernel's row L - j."""
    return _long_convolution(signal, kernel, layout, True)


def shifted_sum(signal: Tensor, kernel: Tensor, layout: Layout) -> Tensor:
    """Causal convolution, by one shifted copy for each tap."""
    out, earlier = signal * kernel[0], F.pad(signal, (0, 0, len(kernel) - 1, 0))
    for back in range(1, len(kernel)):
        shifted = earlier[len(kernel) - 1 - back : -back]
        out = torch.addcmul(out, shifted * (layout.positions >= back)[:, None].to(out.dtype), kernel[back])
    return out


def gathered_sum(signal: Tensor, kernel: Tensor, layout: Layout) -> Tensor:
    """The same in few operations, for an accelerator. A tap that reaches before its sequence reads a row of zeros."""
    backs, positions = np.arange(len(kernel)), ranges(np.zeros_like(layout.lengths), layout.lengths)[:, None]
    sources = np.where(backs <= positions, np.arange(1, len(signal) + 1)[:, None] - backs, 0)
    taps = F.pad(signal, (0, 0, 1, 0)).index_select(0, layout.tensor(sources.ravel()))
    return (taps.unflatten(0, sources.shape) * kernel).sum(1)


def short_convolution(signal: Tensor, kernel: Tensor, layout: Layout) -> Tensor:
    """Causal convolution, for a kernel of a few taps."""
    if fits_kernels(signal):
        return _DirectSum.apply(signal, kernel, layout, False)
    return (gathered_sum if is_accelerator(signal.device) else shifted_sum)(signal, kernel, layout)


@cpu_kernel
def _forward(
    worker: int,
    workers: int,
    signal: Floats,
    kernel: Floats,
    taps: int,
    channels: int,
    offsets: Longs,
    sequences: int,
    circular: int,
    out: Floats,
) -> None:
    begin, end = share(sequences, worker, workers)
    for sequence in range(begin, end):
        for t in range(offsets[sequence], offsets[sequence + 1]):
            for e in range(0, channels, LANES):
                total = splat(0)
                for s in range(max(offsets[sequence], t + 1 - taps), offsets[sequence + 1] if circular else t + 1):
                    tap = (t - s + taps * (s > t)) * channels + e
                    total = fma(load(kernel, tap), load(signal, s * channels + e), total)
                store(out, t * channels + e, total)


@cpu_kernel
def _backward(
    worker: int,
    workers: int,
    signal: Floats,
    kernel: Floats,
    taps: int,
    channels: int,
    offsets: Longs,
    sequences: int,
    circular: int,
    dout: Floats,
    dsignal: Floats,
    dkernels: Floats,
) -> None:
    """Fill dsignal, and add to dkernels (W, L, E)."""
    (begin, end), dkernel = share(sequences, worker, workers), dkernels + worker * taps * channels
    for sequence in range(begin, end):
        for e in range(0, channels, LANES):
            for s in range(offsets[sequence], offsets[sequence + 1]):
                value, total = load(signal, s * channels + e), splat(0)
                for t in range(offsets[sequence] if circular else s, min(offsets[sequence + 1], s + taps)):
                    upstream, tap = load(dout, t * channels + e), (t - s + taps * (s > t)) * channels + e
                    total = fma(load(kernel, tap), upstream, total)
                    store(dkernel, tap, fma(value, upstream, load(dkernel, tap)))
                store(dsignal, s * channels + e, total)


class _DirectSum(torch.autograd.Function):
    """Histories are short, so summing directly is faster than padding them all for an FFT."""

    @staticmethod
    def forward(ctx: Any, signal: Tensor, kernel: Tensor, layout: Layout, circular: bool) -> Tensor:
        ctx.save_for_backward(rows := padded(signal), taps := padded(kernel))
        ctx.sizes, out = (*taps.shape, layout.offsets, len(layout.lengths), circular), torch.empty(rows.shape)
        _forward(workers(), rows, taps, *ctx.sizes, out)
        return out[:, : signal.shape[1]]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        rows, taps = ctx.saved_tensors
        dsignal, dkernels = torch.empty(rows.shape), torch.zeros(workers(), *taps.shape)
        _backward(len(dkernels), rows, taps, *ctx.sizes, padded(dout), dsignal, dkernels)
        return dsignal[:, : dout.shape[1]], dkernels.sum(0)[:, : dout.shape[1]], None, None
