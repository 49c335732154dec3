"""Two linear maps with a GELU between them, whose hidden units fall into X gated experts.

Both forms take x (M, D), up (I, D), up_bias (I), down (D, I) and gates (M, X), and return (M, D). The CPU kernel
takes a tile of rows through a panel of hidden units at a time, and never holds (M, I).
"""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from numpy import ndarray
from torch import Tensor
from torch.nn import functional as F

from recbole_ext.ops.matmul_cpu import multiply
from recbole_ext.ops.simd import LANES, fits_kernels, fma, load, load_splat, normal, splat, store, total, workers

Arrays = tuple[ndarray, ...]
_TILE, _PANEL = 96, 64
_MIN_ROWS = 256  # Below this, repacking the weights costs more than the kernel saves.


def reference_feed_forward(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, gates: Tensor) -> Tensor:
    hidden = F.gelu(F.linear(x, up, up_bias)).unflatten(1, (gates.shape[1], -1)) * gates[:, :, None]
    return F.linear(hidden.flatten(1), down)


def feed_forward(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, gates: Tensor) -> Tensor:
    aligned = x.shape[1] % LANES == len(down) % LANES == len(up) // gates.shape[1] % _PANEL == 0
    fused = aligned and len(x) >= _MIN_ROWS and fits_kernels(x)
    return (_Fused.apply if fused else reference_feed_forward)(x, up, up_bias, down, gates)


@njit(inline="always")
def _share(rows: int, worker: int, count: int) -> tuple[int, int]:
    return rows * worker // count, rows * (worker + 1) // count


@njit(cache=True)
def _hidden(x: ndarray, start: int, rows: int, up: ndarray, bias: ndarray, panel: int, h: ndarray) -> None:
    """h (rows, PANEL), before the GELU."""
    width = x.shape[1]
    for r in range(rows):
        for j in range(0, _PANEL, LANES):
            store(h, r * _PANEL + j, load(bias, panel * _PANEL + j))
    weights = up, panel * width * _PANEL, _PANEL
    multiply((x, start * width, width), 1, weights, (h, 0, _PANEL), rows, _PANEL, width, True)


@njit(parallel=True, cache=True)
def _forward(x: ndarray, up: ndarray, bias: ndarray, down: ndarray, gates: ndarray, count: int, y: ndarray) -> None:
    """up is (panels, D, PANEL), and down (I, D)."""
    out, experts = y.shape[1], gates.shape[1]
    for worker in prange(count):
        h = np.empty((_TILE, _PANEL), np.float32)
        begin, end = _share(len(x), np.intp(worker), count)
        for start in range(begin, end, _TILE):
            rows = min(_TILE, end - start)
            for panel in range(len(up)):
                _hidden(x, start, rows, up, bias, panel, h)
                expert = panel * experts // len(up)
                for r in range(rows):
                    gate = load_splat(gates, (start + r) * experts + expert)
                    for j in range(r * _PANEL, (r + 1) * _PANEL, LANES):
                        store(h, j, load(h, j) * gate * normal(load(h, j))[0])
                weights = down, panel * _PANEL * out, out
                multiply((h, 0, _PANEL), 1, weights, (y, start * out, out), rows, out, _PANEL, panel > 0)


@njit(parallel=True, cache=True)
def _backward(x: ndarray, parameters: Arrays, gates: ndarray, dy: ndarray, gradients: Arrays) -> None:
    """up and down are (panels, D, PANEL), and up_rows (I, D). dup, dbias and ddown have a slice for each worker."""
    (up, bias, up_rows, down), (dx, dup, dbias, ddown, dgates) = parameters, gradients
    width, out, experts, count = x.shape[1], dy.shape[1], gates.shape[1], len(dup)
    for worker in prange(count):
        h, dh = np.empty((_TILE, _PANEL), np.float32), np.empty((_TILE, _PANEL), np.float32)
        own_up, own_bias, own_down = dup[worker], dbias[worker], ddown[worker]
        begin, end = _share(len(x), np.intp(worker), count)
        for start in range(begin, end, _TILE):
            rows = min(_TILE, end - start)
            for panel in range(len(up)):
                first, expert = panel * _PANEL, panel * experts // len(up)
                _hidden(x, start, rows, up, bias, panel, h)
                doutputs = dy, start * out, out
                multiply(doutputs, 1, (down, first * out, _PANEL), (dh, 0, _PANEL), rows, _PANEL, out, False)
                for r in range(rows):
                    gate, dgate = load_splat(gates, (start + r) * experts + expert), splat(0)
                    for j in range(0, _PANEL, LANES):
                        value, upstream = load(h, r * _PANEL + j), load(dh, r * _PANEL + j)
                        below, density = normal(value)
                        dgate = fma(upstream, value * below, dgate)
                        dvalue = upstream * gate * fma(value, density, below)
                        store(h, r * _PANEL + j, value * below * gate)
                        store(dh, r * _PANEL + j, dvalue)
                        store(own_bias, first + j, load(own_bias, first + j) + dvalue)
                    dgates[start + r, expert] += total(dgate)
                inputs, weights = (x, start * width, width), (up_rows, first * width, width)
                multiply((h, 0, 1), _PANEL, doutputs, (own_down, first * out, out), _PANEL, out, rows, True)
                multiply((dh, 0, 1), _PANEL, inputs, (own_up, first * width, width), _PANEL, width, rows, True)
                multiply((dh, 0, _PANEL), 1, weights, (dx, start * width, width), rows, width, _PANEL, panel > 0)


def _array(x: Tensor) -> ndarray:
    return x.detach().contiguous().numpy()


def _panels(rows: Tensor) -> ndarray:
    """(I, D) to (panels, D, PANEL)."""
    return _array(rows.unflatten(0, (-1, _PANEL)).mT)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, gates: Tensor) -> Tensor:
        ctx.save_for_backward(x, up, up_bias, down, gates)
        ctx.panels, y = _panels(up), torch.empty(len(x), len(down))
        _forward(_array(x), ctx.panels, _array(up_bias), _array(down.T), _array(gates), workers(), y.numpy())
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        x, up, up_bias, down, gates = ctx.saved_tensors
        count, dx, dgates = workers(), torch.empty(x.shape), torch.zeros(gates.shape)
        dup, dbias, ddown = (torch.zeros(count, *like.shape) for like in (up, up_bias, down.T))
        weights = ctx.panels, _array(up_bias), _array(up), _panels(down.T)
        gradients = tuple(g.numpy() for g in (dx, dup, dbias, ddown, dgates))
        _backward(_array(x), weights, _array(gates), _array(dy), gradients)
        return dx, dup.sum(0), dbias.sum(0), ddown.sum(0).T.contiguous(), dgates
