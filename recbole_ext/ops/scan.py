"""Mamba's selective scan over packed sequences (Gu and Dao, arXiv 2312.00752, Algorithm 2).

    h_t = exp(delta_t · a) · h_{t-1} + delta_t · u_t · b_t,    y_t = h_t · c_t

Every form takes u, delta (T, E); a (E, N); b, c (T, N), and returns y (T, E). The state is zero at
the start of each sequence. The fused kernel needs delta · a <= 0, which Mamba guarantees.
"""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recbole_ext import progress
from recbole_ext.errors import first_line
from recbole_ext.machine import uses_kernels
from recbole_ext.ops.cpu import scan
from recbole_ext.ops.cpu.kernel import workers
from recbole_ext.ops.cpu.simd import LANES, padded
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.precision import in_float32

SCANS = "fused-cpu", "mamba-ssm", "triton", "reference"
_DOUBLINGS = 12  # Enough for 4,096 tokens.
_MAX_STATES = 256  # The most states per call on a GPU. It is mamba-ssm's limit, and keeps Triton's states in registers.


@cache
def _mamba_ssm_problem() -> str | None:
    """It can be installed without its CUDA extension, or with one that was built for another PyTorch."""
    try:
        import_module("selective_scan_cuda")
        import_module("mamba_ssm.ops.selective_scan_interface")
    except (ImportError, OSError) as error:
        return str(error)
    return None


@cache
def _triton_problem() -> str | None:
    """Its first launch builds an extension, which needs a C compiler and Python's headers. Only a launch can tell."""
    if not find_spec("triton"):
        return "Triton is not installed"
    try:
        from recbole_ext.ops.cuda.scan import triton_scan

        ones, layout = torch.ones(2, 2, device="cuda"), Layout([2], "cuda")
        triton_scan(ones, ones, -ones, ones, ones, layout).cpu()
    except Exception as error:  # The compiler and the driver fail in many ways.
        problem = f"Triton cannot run a kernel ({first_line(error)})"
        progress.CURRENT.get().warn(f"{problem}. It needs a C compiler and Python.h, unlike the slow reference scan.")
        return problem
    return None


def scan_problem(device: torch.device, name: str) -> str | None:
    """Why this form cannot be used on this device, if it cannot."""
    if name in ("auto", "reference"):
        return None
    if device.type != (needed := "cpu" if name == "fused-cpu" else "cuda"):
        return f"it needs --device {needed}"
    if name == "triton":
        return _triton_problem()
    return f"it does not load ({problem})" if name == "mamba-ssm" and (problem := _mamba_ssm_problem()) else None


def scan_name(device: torch.device, wanted: str = "auto") -> str:
    """Which form `selective_scan` uses for float32 tensors: the first that works, of `wanted` and then SCANS."""
    usable = (name for name in (wanted, *SCANS) if name != "auto" and not scan_problem(device, name))
    return next(usable) if uses_kernels() else "reference"


@in_float32
def selective_scan(
    u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, layout: Layout, form: str = "auto"
) -> Tensor:
    if torch.jit.is_tracing():
        return doubling_scan(u, delta, a, b, c)
    name = scan_name(u.device, form)
    if name == "reference" or u.dtype != torch.float32:
        return reference_scan(u, delta, a, b, c, layout)
    if name == "fused-cpu":
        return _FusedScan.apply(u, delta, a, b, c, layout)
    if a.shape[1] > _MAX_STATES:  # States do not interact, so the outputs of groups of them add up.
        groups = zip(*(x.split(_MAX_STATES, 1) for x in (a, b, c)), strict=True)
        return torch.stack([selective_scan(u, delta, a, b, c, layout, form) for a, b, c in groups]).sum(0)
    if name == "mamba-ssm":
        return _package_scan(u, delta, a, b, c, layout)
    from recbole_ext.ops.cuda.scan import triton_scan

    return triton_scan(u, delta, a, b, c, layout)


def _package_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, layout: Layout) -> Tensor:
    """mamba-ssm takes u, delta (b, E, l) and b, c (b, N, l). Padding on the right changes no real token."""
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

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


def doubling_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """For one sequence, in steps that do not depend on its length, so that it can be traced."""
    decay, state = torch.exp(delta[:, :, None] * a), (delta * u)[:, :, None] * b[:, None, :]
    for reach in (2**step for step in range(_DOUBLINGS)):
        earlier_decay, earlier = (torch.cat([0 * x[:reach], x[:-reach]]) for x in (decay, state))
        decay, state = decay * earlier_decay, state + decay * earlier
    return (state * c[:, None, :]).sum(2)


class _FusedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, layout: Layout) -> Tensor:
        count, rates = workers(), padded(a.T)
        ctx.save_for_backward(*(inputs := (padded(u), padded(delta), rates, b.contiguous(), c.contiguous())))
        ctx.places = layout.offsets, np.searchsorted(layout.offsets, np.linspace(0, len(u), count + 1)), *rates.shape
        ctx.longest, y = int(layout.lengths.max()), torch.empty(len(u), rates.shape[1])
        scan.forward(count, *inputs, *ctx.places, torch.empty(count, len(rates), LANES), y)
        return y[:, : u.shape[1]]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        u, _, rates, b, _ = inputs = ctx.saved_tensors
        count, channels = len(ctx.places[1]) - 1, dy.shape[1]
        du, ddelta, db, dc = (torch.empty(like.shape) for like in (u, u, b, b))
        da, scratch = torch.zeros(count, *rates.shape), torch.empty(count, 4 * ctx.longest + 2, len(rates), LANES)
        scan.backward(count, *inputs, *ctx.places, ctx.longest, scratch, padded(dy), du, ddelta, da, db, dc)
        return du[:, :channels], ddelta[:, :channels], da.sum(0).T[:channels], db, dc, None
