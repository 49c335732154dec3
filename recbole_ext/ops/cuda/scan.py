"""The selective scan as Triton kernels, for float32 on a GPU.

A program walks a sequence with the states of a block of channels in registers, so the forward pass stores none.
Going backward, it walks the sequence again and stores the state before each chunk of about √length tokens. Then,
last chunk first, it recomputes one chunk's states and reads them in reverse. Programs reuse that scratch space for
one sequence after another, so it does not grow with the batch. There are no atomic adds: results repeat exactly.

Tensors are contiguous: u, delta, y (T, E); a (E, N); b, c (T, N). Offsets (B+1) are int64, and so is every
address computed from them. Lanes past E or N load zeros, which keep their states and gradients at zero.
"""

# Triton reads annotations as part of a kernel's signature, so its other arguments have none.
# mypy: allow-untyped-defs

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recbole_ext.ops.layout import Layout

OPTIONS = {"enable_fp_fusion": True}  # Triton 3.9 warns if this is left to its default.
_SCRATCH_ELEMENTS = 2**24  # 64 MB. Sets how many sequences the backward pass works on at once.


@triton.jit
def _advance(h, rates, u, delta, b, t, e, n, E: tl.constexpr, N: tl.constexpr):
    """The state (BLOCK_E, BLOCK_N) after token t, from the one before it."""
    step = tl.load(delta + t * E + e, e < E, 0.0)
    drive = step * tl.load(u + t * E + e, e < E, 0.0)
    return tl.exp(step[:, None] * rates) * h + drive[:, None] * tl.load(b + t * N + n, n < N, 0.0)[None, :]


@triton.jit
def forward_kernel(
    u, delta, a, b, c, offsets, y, E: tl.constexpr, N: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_N: tl.constexpr
):
    """The grid is (sequences, blocks of channels)."""
    sequence = tl.program_id(0)
    e, n = tl.program_id(1) * BLOCK_E + tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_N)
    rates = tl.load(a + e[:, None] * N + n[None, :], (e < E)[:, None] & (n < N)[None, :], 0.0)
    first = tl.load(offsets + sequence)
    length = (tl.load(offsets + sequence + 1) - first).to(tl.int32)
    h = tl.zeros((BLOCK_E, BLOCK_N), tl.float32)
    for i in range(length):
        t = first + i
        h = _advance(h, rates, u, delta, b, t, e, n, E, N)
        tl.store(y + t * E + e, tl.sum(h * tl.load(c + t * N + n, n < N, 0.0)[None, :], 1), e < E)


@triton.jit(do_not_specialize=["sequences", "chunk"])
def backward_kernel(
    u,
    delta,
    a,
    b,
    c,
    offsets,
    dy,
    du,
    ddelta,
    da,
    db,
    dc,
    scratch,
    sequences,
    chunk,
    E: tl.constexpr,
    N: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """The grid is (workers, blocks of channels). No sequence is longer than chunk².

    da (workers, E, N) and db, dc (T, blocks, N) are partial sums. scratch is (workers, blocks, 2, chunk, BLOCK_E,
    BLOCK_N). The compiler may have one thread store an entry of it and another load it, so barriers lie between.
    """
    worker, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    e, n = block * BLOCK_E + tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_N)
    in_a, real = e[:, None] * N + n[None, :], (e < E)[:, None] & (n < N)[None, :]
    rates = tl.load(a + in_a, real, 0.0)
    size = BLOCK_E * BLOCK_N
    cells = tl.arange(0, BLOCK_E)[:, None] * BLOCK_N + n[None, :]
    checkpoints = scratch + (worker.to(tl.int64) * blocks + block) * 2 * chunk * size
    history = checkpoints + chunk * size
    drates = tl.zeros((BLOCK_E, BLOCK_N), tl.float32)
    for sequence in range(worker, sequences, tl.num_programs(0)):
        first = tl.load(offsets + sequence)
        length = (tl.load(offsets + sequence + 1) - first).to(tl.int32)
        last_chunk = (length - 1) // chunk
        h = tl.zeros((BLOCK_E, BLOCK_N), tl.float32)
        tl.store(checkpoints + cells, h)
        for k in range(last_chunk):
            for i in range(chunk):
                h = _advance(h, rates, u, delta, b, first + k * chunk + i, e, n, E, N)
            tl.store(checkpoints + (k + 1) * size + cells, h)
        tl.debug_barrier()

        carried = tl.zeros((BLOCK_E, BLOCK_N), tl.float32)
        for chunks_done in range(last_chunk + 1):
            current = last_chunk - chunks_done
            start, count = first + current * chunk, tl.minimum(chunk, length - current * chunk)
            h = tl.load(checkpoints + current * size + cells)
            for i in range(count):
                tl.store(history + i * size + cells, h)
                h = _advance(h, rates, u, delta, b, start + i, e, n, E, N)
            tl.debug_barrier()
            for tokens_done in range(count):
                place = count - 1 - tokens_done
                t = start + place
                previous = tl.load(history + place * size + cells)
                step, signal = tl.load(delta + t * E + e, e < E, 0.0), tl.load(u + t * E + e, e < E, 0.0)
                upstream = tl.load(dy + t * E + e, e < E, 0.0)[:, None]
                dh = carried + upstream * tl.load(c + t * N + n, n < N, 0.0)[None, :]
                partial = (t * blocks + block) * N + n
                tl.store(dc + partial, tl.sum(upstream * h, 0), n < N)
                tl.store(db + partial, tl.sum(dh * (step * signal)[:, None], 0), n < N)
                ddrive = tl.sum(dh * tl.load(b + t * N + n, n < N, 0.0)[None, :], 1)
                carried = dh * tl.exp(step[:, None] * rates)
                dexponent = carried * previous
                drates += dexponent * step[:, None]
                tl.store(du + t * E + e, ddrive * step, e < E)
                tl.store(ddelta + t * E + e, ddrive * signal + tl.sum(dexponent * rates, 1), e < E)
                h = previous
            tl.debug_barrier()  # The next chunk or sequence overwrites what was just read.
    tl.store(da + worker.to(tl.int64) * E * N + in_a, drates, real)


def kernel_sizes(channels: int, states: int) -> dict[str, int]:
    """The kernels' compile-time arguments. A program holds about 1,024 states, of 16 to 128 channels."""
    block_n = triton.next_power_of_2(states)
    return {"E": channels, "N": states, "BLOCK_E": min(128, max(16, 1024 // block_n)), "BLOCK_N": block_n}


def triton_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, layout: Layout) -> Tensor:
    return _Scan.apply(*(x.contiguous() for x in (u, delta, a, b, c)), layout)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, layout: Layout) -> Tensor:
        ctx.save_for_backward(u, delta, a, b, c)
        ctx.layout = layout
        sizes, y = kernel_sizes(*a.shape), torch.empty_like(u)
        grid = len(layout.lengths), triton.cdiv(len(a), sizes["BLOCK_E"])
        with torch.cuda.device_of(u):
            forward_kernel[grid](u, delta, a, b, c, layout.bounds, y, **sizes, **OPTIONS)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        u, delta, a, b, c = ctx.saved_tensors
        layout, sizes = ctx.layout, kernel_sizes(*a.shape)
        sequences, blocks = len(layout.lengths), triton.cdiv(len(a), sizes["BLOCK_E"])
        chunk = math.ceil(math.sqrt(layout.lengths.max()))
        per_worker = blocks * 2 * chunk * sizes["BLOCK_E"] * sizes["BLOCK_N"]
        workers = min(sequences, max(1, _SCRATCH_ELEMENTS // per_worker))
        du, ddelta, da = torch.empty_like(u), torch.empty_like(u), a.new_empty(workers, *a.shape)
        db, dc = (x.new_empty(len(x), blocks, x.shape[1]) for x in (b, c))
        tensors = u, delta, a, b, c, layout.bounds, dy.contiguous(), du, ddelta, da, db, dc
        scratch = u.new_empty(workers, per_worker)
        with torch.cuda.device_of(u):
            backward_kernel[workers, blocks](*tensors, scratch, sequences, chunk, **sizes, **OPTIONS)
        return du, ddelta, da.sum(0), db.sum(1), dc.sum(1), None
