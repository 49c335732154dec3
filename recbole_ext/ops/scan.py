"""Mamba's selective scan over packed sequences (Gu and Dao, arXiv 2312.00752, Algorithm 2).

    h_t = exp(delta_t · a) · h_{t-1} + delta_t · u_t · b_t,    y_t = h_t · c_t

Every form takes u, delta (T, E); a (E, N); b, c (T, N), and returns y (T, E). The state is zero at
the start of each sequence. The fused kernel needs delta · a <= 0, which Mamba guarantees.
"""

from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext.errors import RecxError
from recbole_ext.ops import scan_cpu
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.precision import in_float32
from recbole_ext.ops.simd import padded, workers

_MAX_STATES = 256  # The most states per call on a GPU. It is mamba-ssm's limit, and keeps Triton's states in registers.


@cache
def _cuda_scan_name() -> str:
    if find_spec("mamba_ssm") and find_spec("selective_scan_cuda"):  # It can be installed without its kernel.
        return "mamba-ssm"
    return "triton" if find_spec("triton") else "reference"  # PyTorch installs Triton on Linux only.


def scan_name(device: torch.device) -> str:
    """Which form `selective_scan` uses for float32 tensors on this device."""
    if device.type == "cuda":
        return _cuda_scan_name()
    return "fused-cpu" if device.type == "cpu" else "reference"


@in_float32
def selective_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, layout: Layout) -> Tensor:
    name = scan_name(u.device)
    if name == "reference" or u.dtype != torch.float32:
        return reference_scan(u, delta, a, b, c, layout)
    if name == "fused-cpu":
        return _FusedScan.apply(u, delta, a, b, c, layout)
    if a.shape[1] > _MAX_STATES:  # States do not interact, so the outputs of groups of them add up.
        groups = zip(*(x.split(_MAX_STATES, 1) for x in (a, b, c)), strict=True)
        return torch.stack([selective_scan(u, delta, a, b, c, layout) for a, b, c in groups]).sum(0)
    if name == "mamba-ssm":
        return _package_scan(u, delta, a, b, c, layout)
    from recbole_ext.ops.scan_triton import triton_scan

    return triton_scan(u, delta, a, b, c, layout)


def _package_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, layout: Layout) -> Tensor:
    """mamba-ssm takes u, delta (b, E, l) and b, c (b, N, l). Padding on the right changes no real token."""
    try:
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
    except ImportError as error:
        advice = "Rebuild it for this PyTorch, or uninstall it."
        raise RecxError(f"mamba-ssm is installed but does not load ({error}). {advice}") from error
    outputs = []
    for bucket in zip(*map(layout.spread, (u, delta, b, c)), strict=True):
        u_l, delta_l, b_l, c_l = (x.mT.contiguous() for x in bucket)
        outputs.append(selective_scan_fn(u_l, delta_l, a.contiguous(), b_l, c_l).mT)
    return layout.collect(outputs)


def reference_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, layout: Layout) -> Tensor:
    """One PyTorch step per position, over the sequences that are still running."""
    longest_first = np.argsort(-layout.lengths, kind="stable")
    lengths, starts = layout.lengths[longest_first], layout.offsets[longest_first]
    steps = [starts[lengths > t] + t for t in range(lengths[0])]
    order = layout.tensor(np.concatenate(steps))
    sizes = [len(step) for step in steps]
    state = u.new_zeros(sizes[0], *a.shape)
    outputs = []
    by_step = (x.index_select(0, order).split(sizes) for x in (u, delta, b, c))
    for u_t, delta_t, b_t, c_t in zip(*by_step, strict=True):
        decay = torch.exp(delta_t[:, :, None] * a)
        state = decay * state[: len(u_t)] + (delta_t * u_t)[:, :, None] * b_t[:, None, :]
        outputs.append((state @ c_t[:, :, None]).squeeze(-1))
    return torch.cat(outputs).index_select(0, order.argsort())


def _kernel_inputs(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, layout: Layout) -> tuple:
    shares = np.searchsorted(layout.offsets, np.linspace(0, len(u), workers() + 1))
    arrays = padded(u), padded(delta), padded(a.T), padded(b, columns=1), padded(c, columns=1)
    return *arrays, layout.offsets, shares


class _FusedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, layout: Layout) -> Tensor:
        ctx.save_for_backward(u, delta, a, b, c)
        ctx.layout = layout
        inputs = _kernel_inputs(u, delta, a, b, c, layout)
        y = torch.empty(inputs[0].shape)
        scan_cpu.forward(*inputs, y.numpy())
        return y[:, : u.shape[1]]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        u, delta, a, b, c = ctx.saved_tensors
        inputs = _kernel_inputs(u, delta, a, b, c, ctx.layout)
        du, ddelta = torch.empty(inputs[0].shape), torch.empty(inputs[0].shape)
        da = torch.zeros(len(inputs[-1]) - 1, *inputs[2].shape)
        db, dc = torch.zeros(b.shape), torch.zeros(c.shape)
        gradients = tuple(x.numpy() for x in (du, ddelta, da, db, dc))
        scan_cpu.backward(inputs, int(ctx.layout.lengths.max()), padded(dy), gradients)
        channels = u.shape[1]
        return du[:, :channels], ddelta[:, :channels], da.sum(0).T[:channels], db, dc, None
