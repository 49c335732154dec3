"""Causal attention on packed sequences as CPU kernels, with STAR-Rec's similarity as an option.

Arrays of tokens are (T, H, d), with d a multiple of 16. A worker takes one head of one sequence at a time. Its
weights are a square of `length` rows, each padded to a multiple of 16, which starts at `squares[sequence]` in that
head's row of `weights`. Only the blocks on and below the diagonal are touched. A weight that dropout removed is
stored with a minus sign. `left` and `right` are the similarity's unit vectors, with 1 or H heads, or with none.

`sizes` has H, d, the heads of `left` and of `right`, their width, the longest padded length, and the floats in a row
of `weights`. `shares` (W+1) gives worker w the sequences shares[w] to shares[w+1].
"""

from typing import Any

import numpy as np

from recbole_ext.ops.cpu.kernel import Floats, Longs, kernel_helper
from recbole_ext.ops.cpu.matmul import ADD, ROWS, multiply, multiplying_kernel
from recbole_ext.ops.cpu.simd import (
    LANES,
    LOG2_E,
    at_least,
    exp2,
    first_lanes,
    fma,
    highest,
    load,
    maximum,
    splat,
    store,
    total,
)
from recbole_ext.ops.dropout import stays_vector

BELOW_THRESHOLD = np.float32(0.01)
Rows = tuple[Any, int, int]  # One head of one sequence: its first vector, the distance to the next, and their width.


@kernel_helper
def _whole_vectors(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@kernel_helper
def _head(tokens: Floats, first: int, head: int, heads: int, width: int) -> Rows:
    return tokens + (first * heads + head % heads) * width, heads * width, width


@kernel_helper
def _products(a: Rows, b: Rows, length: int, scratch: Floats, out: Floats) -> None:
    """out[i, j] = a_i · b_j, for j <= i at least."""
    (left, a_row, width), (right, b_row, _), stride = a, b, _whole_vectors(length)
    for k in range(width):
        store(scratch, (k + 1) * stride - LANES, splat(0))
    for j in range(length):
        for k in range(width):
            scratch[k * stride + j] = right[j * b_row + k]
    for i in range(0, length, ROWS):
        rows, source = min(ROWS, length - i), left + i * a_row
        multiply(source, a_row, 1, scratch, stride, out + i * stride, stride, rows, _whole_vectors(i + rows), width, 0)


@kernel_helper
def _mix(square: Floats, x: Rows, length: int, transposed: bool, target: Rows) -> None:
    """Add square @ x to the target, or square.T @ x. The square must be zero just above its diagonal."""
    (right, b_row, width), (out, c_row, _), stride = x, target, _whole_vectors(length)
    for i in range(0, length, ROWS):
        rows, result = min(ROWS, length - i), out + i * c_row
        if transposed:
            corner = square + (i * stride + i)
            multiply(corner, 1, stride, right + i * b_row, b_row, result, c_row, rows, width, length - i, ADD)
        else:
            multiply(square + i * stride, stride, 1, right, b_row, result, c_row, rows, width, i + rows, ADD)


@kernel_helper
def _reach(i: int, length: int) -> int:
    """How far row i is filled: past the diagonal, to the end of its block of rows and then of a vector."""
    return _whole_vectors(min(length, (i // ROWS + 1) * ROWS))


@kernel_helper
def _softmax(logits: Floats, seen: int, reach: int, seed: int, place: int, threshold: int, kept: Floats) -> None:
    """One row, in place, over its first `seen` entries. `kept` gets the weights after dropout."""
    peaks, sums = splat(-np.inf), splat(0)
    for j in range(0, reach, LANES):
        peaks = maximum(peaks, first_lanes(load(logits, j), seen - j, splat(-np.inf)))
    peak = splat(highest(peaks))
    for j in range(0, reach, LANES):
        weight = first_lanes(exp2((load(logits, j) - peak) * splat(LOG2_E)), seen - j, splat(0))
        store(logits, j, weight)
        sums = sums + weight
    scale, boost = splat(np.float32(1) / total(sums)), splat(2**32 / (2**32 - threshold))
    for j in range(0, reach, LANES):
        weight, stays = load(logits, j) * scale, stays_vector(place + j, seed, threshold)
        store(logits, j, weight * (stays + stays - splat(1)))
        store(kept, j, weight * boost * stays)


@multiplying_kernel
def forward(
    worker: int,
    workers: int,
    query: Floats,
    key: Floats,
    value: Floats,
    left: Floats,
    right: Floats,
    scales: Floats,
    limit: Floats,
    sizes: Longs,
    offsets: Longs,
    squares: Longs,
    shares: Longs,
    weights: Floats,
    cosines: Floats,
    scratches: Floats,
    draws: Longs,
    threshold: int,
    out: Floats,
) -> None:
    """Fill weights and cosines, and add to out. A cosine under `limit` counts as BELOW_THRESHOLD.

    `draws` (B, 3) has the seed of each sequence's bucket, its row there and the bucket's length, so that dropout is
    the same as in buckets. `scratches` is (W, longest, 2 x longest + the greater width).
    """
    heads, width, wide, longest = sizes[0], sizes[1], sizes[4], sizes[5]
    kept = scratches + worker * longest * (2 * longest + max(width, wide))
    scratch = kept + 2 * longest * longest
    for sequence in range(shares[worker], shares[worker + 1]):
        first, length = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
        seed, slot, side = draws[3 * sequence], draws[3 * sequence + 1], draws[3 * sequence + 2]
        stride = _whole_vectors(length)
        for head in range(heads):
            start = head * sizes[6] + squares[sequence]
            square, similar = weights + start, cosines + start
            _products(
                _head(query, first, head, heads, width), _head(key, first, head, heads, width), length, scratch, square
            )
            if sizes[2]:
                lefts, rights = _head(left, first, head, sizes[2], wide), _head(right, first, head, sizes[3], wide)
                _products(lefts, rights, length, scratch, similar)
            for i in range(length):
                reach = _reach(i, length)
                for j in range(i * stride, i * stride + (reach if sizes[2] else 0), LANES):
                    cosine = at_least(load(similar, j), splat(limit[0]), load(similar, j), splat(BELOW_THRESHOLD))
                    store(square, j, fma(splat(scales[head]), cosine, load(square, j)))
                place = ((slot * heads + head) * side + i) * side
                _softmax(square + i * stride, i + 1, reach, seed, place, threshold, kept + i * stride)
            _mix(kept, _head(value, first, head, heads, width), length, False, _head(out, first, head, heads, width))


@kernel_helper
def _softmax_backward(signed: Floats, reach: int, boost: float, gradient: Floats, kept: Floats) -> None:
    """One row: from the gradient of the weights after dropout to that of the logits, in place. Fills `kept` too."""
    sums = splat(0)
    for j in range(0, reach, LANES):
        store(kept, j, maximum(load(signed, j), splat(0)) * splat(boost))
        sums = fma(load(kept, j), load(gradient, j), sums)
    inner = splat(total(sums))
    for j in range(0, reach, LANES):
        weight = maximum(load(signed, j), splat(0) - load(signed, j))
        store(gradient, j, load(kept, j) * load(gradient, j) - weight * inner)


@multiplying_kernel
def backward(
    worker: int,
    workers: int,
    query: Floats,
    key: Floats,
    value: Floats,
    left: Floats,
    right: Floats,
    scales: Floats,
    limit: Floats,
    sizes: Longs,
    offsets: Longs,
    squares: Longs,
    shares: Longs,
    weights: Floats,
    cosines: Floats,
    scratches: Floats,
    boost: Floats,
    dout: Floats,
    dquery: Floats,
    dkey: Floats,
    dvalue: Floats,
    dleft: Floats,
    dright: Floats,
    dscales: Floats,
) -> None:
    """Add to the tokens' gradients, and to dscales (W, H)."""
    heads, width, wide, longest = sizes[0], sizes[1], sizes[4], sizes[5]
    kept = scratches + worker * longest * (2 * longest + max(width, wide))
    gradient, scratch = kept + longest * longest, kept + 2 * longest * longest
    for sequence in range(shares[worker], shares[worker + 1]):
        first, length = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
        stride = _whole_vectors(length)
        for head in range(heads):
            start, own = head * sizes[6] + squares[sequence], (first, head, heads, width)
            _products(_head(dout, *own), _head(value, *own), length, scratch, gradient)
            for i in range(length):
                row = i * stride
                _softmax_backward(weights + (start + row), _reach(i, length), boost[0], gradient + row, kept + row)
            _mix(kept, _head(dout, *own), length, True, _head(dvalue, *own))
            _mix(gradient, _head(key, *own), length, False, _head(dquery, *own))
            _mix(gradient, _head(query, *own), length, True, _head(dkey, *own))
            if sizes[2]:  # From the logits' gradient to the cosines'.
                dscale, least = splat(0), splat(limit[0])
                for i in range(length):
                    for j in range(i * stride, i * stride + _reach(i, length), LANES):
                        cosine, upstream = load(cosines, start + j), load(gradient, j)
                        dscale = fma(upstream, at_least(cosine, least, cosine, splat(BELOW_THRESHOLD)), dscale)
                        store(gradient, j, at_least(cosine, least, upstream * splat(scales[head]), splat(0)))
                dscales[worker * heads + head] += total(dscale)
                lefts, rights = (first, head, sizes[2], wide), (first, head, sizes[3], wide)
                _mix(gradient, _head(right, *rights), length, False, _head(dleft, *lefts))
                _mix(gradient, _head(left, *lefts), length, True, _head(dright, *rights))
