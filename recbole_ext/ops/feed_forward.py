"""Two linear maps with a GELU between them, whose hidden units fall into X gated experts.

Both forms take x (M, D), up (I, D), up_bias (I), down (D, I) and gates (M, X), and return (M, D). The CPU kernel
takes a tile of rows through a panel of hidden units at a time, and never holds (M, I).
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops.cpu.kernel import Floats, kernel_helper, share, workers
from recbole_ext.ops.cpu.matmul import ADD, fits_products, multiply, multiplying_kernel
from recbole_ext.ops.cpu.simd import LANES, fma, load, load_splat, normal, splat, store, total
from recbole_ext.ops.precision import product_mode

_TILE, _PANEL = 96, 64
_MIN_ROWS = 256  # Below this, repacking the weights costs more than the kernel saves.


def reference_feed_forward(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, gates: Tensor) -> Tensor:
    hidden = F.gelu(F.linear(x, up, up_bias)).unflatten(1, (gates.shape[1], -1)) * gates[:, :, None]
    return F.linear(hidden.flatten(1), down)


def feed_forward(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, gates: Tensor) -> Tensor:
    aligned = x.shape[1] % LANES == len(down) % LANES == len(up) // gates.shape[1] % _PANEL == 0
    matches = (x.shape[1], len(x), len(up), len(up)) == (up.shape[1], len(gates), up_bias.numel(), down.shape[1])
    fused = aligned and matches and len(x) >= _MIN_ROWS and fits_products(x)
    return (_FusedFeedForward.apply if fused else reference_feed_forward)(x, up, up_bias, down, gates)


@kernel_helper
def _hidden(x: Floats, rows: int, width: int, up: Floats, bias: Floats, panel: int, h: Floats, mode: int) -> None:
    """h (rows, PANEL), before the GELU."""
    for r in range(rows):
        for j in range(0, _PANEL, LANES):
            store(h, r * _PANEL + j, load(bias, panel * _PANEL + j))
    multiply(x, width, 1, up + panel * width * _PANEL, _PANEL, h, _PANEL, rows, _PANEL, width, mode | ADD)


@multiplying_kernel
def _forward(
    worker: int,
    workers: int,
    x: Floats,
    up: Floats,
    bias: Floats,
    gates: Floats,
    count: int,
    width: int,
    out: int,
    panels: int,
    experts: int,
    mode: int,
    down: Floats,
    scratch: Floats,
    y: Floats,
) -> None:
    """up is (panels, width, PANEL), down (I, out), and scratch (W, TILE, PANEL)."""
    h, (begin, end) = scratch + worker * _TILE * _PANEL, share(count, worker, workers)
    for start in range(begin, end, _TILE):
        rows = min(_TILE, end - start)
        for panel in range(panels):
            _hidden(x + start * width, rows, width, up, bias, panel, h, mode)
            expert = panel * experts // panels
            for r in range(rows):
                gate = load_splat(gates, (start + r) * experts + expert)
                for j in range(r * _PANEL, (r + 1) * _PANEL, LANES):
                    store(h, j, load(h, j) * gate * normal(load(h, j))[0])
            weights = down + panel * _PANEL * out
            multiply(h, _PANEL, 1, weights, out, y + start * out, out, rows, out, _PANEL, mode | (ADD * (panel > 0)))


@multiplying_kernel
def _backward(
    worker: int,
    workers: int,
    x: Floats,
    up: Floats,
    bias: Floats,
    gates: Floats,
    count: int,
    width: int,
    out: int,
    panels: int,
    experts: int,
    mode: int,
    up_rows: Floats,
    down: Floats,
    scratch: Floats,
    dy: Floats,
    dx: Floats,
    dgates: Floats,
    dup: Floats,
    dbias: Floats,
    ddown: Floats,
) -> None:
    """down is (panels, out, PANEL), up_rows (I, width), and scratch (W, 2, TILE, PANEL).

    dup, dbias and ddown have a slice for each worker.
    """
    h, dh = scratch + 2 * worker * _TILE * _PANEL, scratch + (2 * worker + 1) * _TILE * _PANEL
    begin, end = share(count, worker, workers)
    for start in range(begin, end, _TILE):
        rows, inputs, doutputs = min(_TILE, end - start), x + start * width, dy + start * out
        for panel in range(panels):
            first, own, expert = panel * _PANEL, (worker * panels + panel) * _PANEL, panel * experts // panels
            _hidden(inputs, rows, width, up, bias, panel, h, mode)
            multiply(doutputs, out, 1, down + first * out, _PANEL, dh, _PANEL, rows, _PANEL, out, mode)
            for r in range(rows):
                gate, dgate = load_splat(gates, (start + r) * experts + expert), splat(0)
                for j in range(0, _PANEL, LANES):
                    value, upstream = load(h, r * _PANEL + j), load(dh, r * _PANEL + j)
                    below, density = normal(value)
                    dgate = fma(upstream, value * below, dgate)
                    dvalue = upstream * gate * fma(value, density, below)
                    store(h, r * _PANEL + j, value * below * gate)
                    store(dh, r * _PANEL + j, dvalue)
                    store(dbias, own + j, load(dbias, own + j) + dvalue)
                dgates[(start + r) * experts + expert] += total(dgate)
            multiply(h, 1, _PANEL, doutputs, out, ddown + own * out, out, _PANEL, out, rows, mode | ADD)
            multiply(dh, 1, _PANEL, inputs, width, dup + own * width, width, _PANEL, width, rows, mode | ADD)
            weights, dinputs = up_rows + first * width, dx + start * width
            multiply(dh, _PANEL, 1, weights, width, dinputs, width, rows, width, _PANEL, mode | (ADD * (panel > 0)))


def _panels(rows: Tensor) -> Tensor:
    """(I, D) to (panels, D, PANEL)."""
    return rows.unflatten(0, (-1, _PANEL)).mT.contiguous()


class _FusedFeedForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, gates: Tensor) -> Tensor:
        inputs = x.contiguous(), _panels(up), up_bias.contiguous(), gates.contiguous()
        ctx.save_for_backward(up, down, *inputs)
        ctx.sizes = *x.shape, len(down), len(up) // _PANEL, gates.shape[1], product_mode()
        count, y = workers(), torch.empty(len(x), len(down))
        _forward(count, *inputs, *ctx.sizes, down.T.contiguous(), torch.empty(count, _TILE, _PANEL), y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        up, down, *inputs = ctx.saved_tensors
        count, dx, dgates = workers(), torch.empty(inputs[0].shape), torch.zeros(inputs[3].shape)
        dup, dbias, ddown = (torch.zeros(count, *like.shape) for like in (up, inputs[2], down.T))
        others = up.contiguous(), _panels(down.T), torch.empty(count, 2, _TILE, _PANEL), dy.contiguous()
        _backward(count, *inputs, *ctx.sizes, *others, dx, dgates, dup, dbias, ddown)
        return dx, dup.sum(0), dbias.sum(0), ddown.sum(0).T.contiguous(), dgates
