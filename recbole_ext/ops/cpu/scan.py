"""The selective scan as CPU kernels.

A worker walks whole sequences, 16 channels at a time. The backward pass recomputes one sequence's
states for those channels, so its scratch space is length x states x 16 and stays in cache.

Arrays: u, delta, y (T, E), with E a multiple of 16; a (N, E); b, c (T, N); offsets (B+1).
`shares` (W+1) gives worker w the sequences shares[w] to shares[w+1].
"""

from recbole_ext.ops.cpu.kernel import Floats, Longs, kernel
from recbole_ext.ops.cpu.simd import LANES, LOG2_E, exp2, flush_denormals, fma, load, load_splat, splat, store, total


@kernel
def forward(
    worker: int,
    workers: int,
    u: Floats,
    delta: Floats,
    a: Floats,
    b: Floats,
    c: Floats,
    offsets: Longs,
    shares: Longs,
    states: int,
    channels: int,
    scratch: Floats,
    y: Floats,
) -> None:
    """`scratch` is (W, N, 16)."""
    state = scratch + worker * states * LANES
    for sequence in range(shares[worker], shares[worker + 1]):
        for e in range(0, channels, LANES):
            for n in range(states):
                store(state, n * LANES, splat(0))
            for t in range(offsets[sequence], offsets[sequence + 1]):
                step = load(delta, t * channels + e)
                drive = step * load(u, t * channels + e)
                rate = step * splat(LOG2_E)
                out = splat(0)
                for n in range(states):
                    decay = exp2(rate * load(a, n * channels + e))
                    h = fma(decay, load(state, n * LANES), drive * load_splat(b, t * states + n))
                    store(state, n * LANES, h)
                    out = fma(h, load_splat(c, t * states + n), out)
                store(y, t * channels + e, out)


@kernel
def backward(
    worker: int,
    workers: int,
    u: Floats,
    delta: Floats,
    a: Floats,
    b: Floats,
    c: Floats,
    offsets: Longs,
    shares: Longs,
    states: int,
    channels: int,
    longest: int,
    scratch: Floats,
    dy: Floats,
    du: Floats,
    ddelta: Floats,
    da: Floats,
    db: Floats,
    dc: Floats,
) -> None:
    """Fill du, ddelta, db and dc, and add to da (W, N, E). `scratch` is (W, 4 x longest + 2, N, 16)."""
    row, own_da = states * LANES, da + worker * states * channels
    carried = scratch + worker * (4 * longest + 2) * row
    flushed = flush_denormals(True)  # A gradient that enters only at the last token decays into them.
    for sequence in range(shares[worker], shares[worker + 1]):
        first, length = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
        history, decays = carried + row, carried + (length + 2) * row
        # Summing across lanes is slow, so it waits until all channels are done.
        db_lanes, dc_lanes = decays + length * row, decays + 2 * length * row
        for at in range(0, 2 * length * row, LANES):
            store(db_lanes, at, splat(0))
        for e in range(0, channels, LANES):
            for at in range(0, 2 * row, LANES):  # `carried`, and the first row of `history`.
                store(carried, at, splat(0))
            for i in range(length):
                t = first + i
                step = load(delta, t * channels + e)
                drive = step * load(u, t * channels + e)
                rate = step * splat(LOG2_E)
                for n in range(states):
                    at = i * row + n * LANES
                    decay = exp2(rate * load(a, n * channels + e))
                    store(decays, at, decay)
                    store(history, at + row, fma(decay, load(history, at), drive * load_splat(b, t * states + n)))
            for i in range(length - 1, -1, -1):
                t = first + i
                step, signal = load(delta, t * channels + e), load(u, t * channels + e)
                drive = step * signal
                upstream = load(dy, t * channels + e)
                ddrive, dstep = splat(0), splat(0)
                for n in range(states):
                    at = i * row + n * LANES
                    dh = fma(upstream, load_splat(c, t * states + n), load(carried, n * LANES))
                    store(dc_lanes, at, fma(upstream, load(history, at + row), load(dc_lanes, at)))
                    store(db_lanes, at, fma(dh, drive, load(db_lanes, at)))
                    ddrive = fma(dh, load_splat(b, t * states + n), ddrive)
                    dprevious = dh * load(decays, at)
                    store(carried, n * LANES, dprevious)
                    dexponent = dprevious * load(history, at)
                    dstep = fma(dexponent, load(a, n * channels + e), dstep)
                    store(own_da, n * channels + e, fma(dexponent, step, load(own_da, n * channels + e)))
                store(du, t * channels + e, ddrive * step)
                store(ddelta, t * channels + e, fma(ddrive, signal, dstep))
        for at in range(length * states):
            db[first * states + at] = total(load(db_lanes, at * LANES))
            dc[first * states + at] = total(load(dc_lanes, at * LANES))
    flush_denormals(flushed)
