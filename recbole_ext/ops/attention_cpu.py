"""Causal attention on packed sequences as CPU kernels, with STAR-Rec's similarity as an option.

Arrays of tokens are (T, H, d), with d a multiple of 16. A worker takes one head of one sequence at a time. Its
weights are a square of `length` rows, each padded to a multiple of 16, which starts at `squares[sequence]` in that
head's row of `weights`. Only the blocks on and below the diagonal are touched. A weight that dropout removed is
stored with a minus sign. `left` and `right` are the similarity's unit vectors, with 1 or H heads, or with none.
"""

import numpy as np
from numba import njit, prange
from numpy import ndarray

from recbole_ext.ops.dropout import hashed
from recbole_ext.ops.matmul_cpu import ROWS, multiply
from recbole_ext.ops.simd import LANES, LOG2_E, exp2, load, maximum, splat, store, total

BELOW_THRESHOLD = np.float32(0.01)


@njit(inline="always")
def _whole_vectors(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@njit(cache=True)
def _products(a: ndarray, b: ndarray, first: int, length: int, head: int, scratch: ndarray, out: ndarray) -> None:
    """out[i, j] = a_i · b_j, for j <= i at least."""
    stride, width = _whole_vectors(length), a.shape[2]
    for j in range(length):
        row = b[first + j, head % b.shape[1]]
        for k in range(width):
            scratch[np.uintp(k * stride + j)] = row[k]
    for i in range(0, length, ROWS):
        rows = min(ROWS, length - i)
        left = a, ((first + i) * a.shape[1] + head % a.shape[1]) * width, a.shape[1] * width
        multiply(left, 1, (scratch, 0, stride), (out, i * stride, stride), rows, _whole_vectors(i + rows), width, False)


@njit(cache=True)
def _mix(square: ndarray, x: ndarray, first: int, length: int, head: int, transposed: bool, out: ndarray) -> None:
    """Add square @ x to out, or square.T @ x. The square must be zero just above its diagonal."""
    stride, width = _whole_vectors(length), x.shape[2]
    for i in range(0, length, ROWS):
        rows, begin = min(ROWS, length - i), i if transposed else 0
        right = x, ((first + begin) * x.shape[1] + head % x.shape[1]) * width, x.shape[1] * width
        target = out, ((first + i) * out.shape[1] + head % out.shape[1]) * width, out.shape[1] * width
        if transposed:
            multiply((square, i * stride + i, 1), stride, right, target, rows, width, length - i, True)
        else:
            multiply((square, i * stride, stride), 1, right, target, rows, width, i + rows, True)


@njit(inline="always")
def _reach(i: int, length: int) -> int:
    """How far row i is filled: past the diagonal, to the end of its block of rows and then of a vector."""
    return _whole_vectors(min(length, (i // ROWS + 1) * ROWS))


@njit(cache=True, error_model="numpy")
def _softmax(logits: ndarray, seen: int, seed: int, place: int, threshold: int, kept: ndarray) -> None:
    """One row, in place, over its first `seen` entries. `kept` gets the weights after dropout."""
    logits[seen:] = -np.inf
    peaks, sums = load(logits, 0), splat(0)
    for j in range(LANES, len(logits), LANES):
        peaks = maximum(peaks, load(logits, j))
    store(kept, 0, peaks)
    peak = kept[0]
    for j in range(1, min(seen, LANES)):
        peak = max(peak, kept[j])
    for j in range(0, len(logits), LANES):
        weight = exp2((load(logits, j) - splat(peak)) * splat(LOG2_E))
        store(logits, j, weight)
        sums = sums + weight
    logits[seen:] = 0
    scale, boost = np.float32(1) / total(sums), np.float32(2**32 / (2**32 - threshold))
    for j in range(len(logits)):
        weight, stays = logits[j] * scale, hashed(place + j, seed) >= np.uint32(threshold)
        logits[j] = weight if stays else -weight
        kept[j] = weight * boost if stays else np.float32(0)


@njit(parallel=True, cache=True)
def forward(
    tokens: tuple[ndarray, ndarray, ndarray, ndarray, ndarray],
    scales: ndarray,
    limit: float,
    places: tuple[ndarray, ndarray, ndarray],
    draws: ndarray,
    threshold: int,
    weights: ndarray,
    cosines: ndarray,
    out: ndarray,
) -> None:
    """Fill weights and cosines, and add to out. A cosine under `limit` counts as BELOW_THRESHOLD.

    `draws` (B, 3) has the seed of each sequence's bucket, its row there and the bucket's length, so that dropout is
    the same as in buckets.
    """
    (query, key, value, left, right), (offsets, squares, shares) = tokens, places
    longest = _whole_vectors(np.diff(offsets).max())
    for worker in prange(len(shares) - 1):
        scratch = np.zeros(longest * max(query.shape[2], left.shape[2]), np.float32)
        kept = np.empty(longest * longest, np.float32)
        for sequence in range(shares[worker], shares[worker + 1]):
            first, length = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
            start, stride = squares[sequence], _whole_vectors(length)
            seed, slot, side = draws[sequence, 0], draws[sequence, 1], draws[sequence, 2]
            for head in range(query.shape[1]):
                square, similar = weights[head, start:], cosines[head, start:]
                _products(query, key, first, length, head, scratch, square)
                if len(scales):
                    _products(left, right, first, length, head, scratch, similar)
                for i in range(length):
                    row = square[i * stride : i * stride + _reach(i, length)]
                    if len(scales):
                        cosine, scale = similar[i * stride :], scales[head]
                        for j in range(len(row)):
                            row[j] += scale * (cosine[j] if cosine[j] >= np.float32(limit) else BELOW_THRESHOLD)
                    place = ((slot * query.shape[1] + head) * side + i) * side
                    _softmax(row, i + 1, seed, place, threshold, kept[i * stride :])
                _mix(kept, value, first, length, head, False, out)


@njit(cache=True, fastmath={"reassoc", "contract"})
def _softmax_backward(signed: ndarray, boost: float, gradient: ndarray, kept: ndarray) -> None:
    """One row: from the gradient of the weights after dropout to that of the logits, in place. Fills `kept` too."""
    inner = np.float32(0)
    for j in range(len(signed)):
        kept[j] = signed[j] * np.float32(boost) if signed[j] > 0 else np.float32(0)
        inner += kept[j] * gradient[j]
    for j in range(len(signed)):
        gradient[j] = kept[j] * gradient[j] - abs(signed[j]) * inner


@njit(cache=True, fastmath={"reassoc", "contract"})
def _threshold_backward(cosine: ndarray, scale: float, limit: float, gradient: ndarray) -> float:
    """One row: from the logits' gradient to the cosines', in place. Returns that of the scale."""
    dscale = np.float32(0)
    for j in range(len(cosine)):
        passes = cosine[j] >= np.float32(limit)
        dscale += gradient[j] * (cosine[j] if passes else BELOW_THRESHOLD)
        gradient[j] = gradient[j] * scale if passes else np.float32(0)
    return dscale  # type: ignore[return-value]


@njit(parallel=True, cache=True)
def backward(
    tokens: tuple[ndarray, ndarray, ndarray, ndarray, ndarray],
    scales: ndarray,
    limit: float,
    places: tuple[ndarray, ndarray, ndarray],
    boost: float,
    weights: ndarray,
    cosines: ndarray,
    dout: ndarray,
    gradients: tuple[ndarray, ndarray, ndarray, ndarray, ndarray],
    dscales: ndarray,
) -> None:
    """Add to the tokens' gradients, and to dscales, which has a row for each worker."""
    (query, key, value, left, right), (offsets, squares, shares) = tokens, places
    dquery, dkey, dvalue, dleft, dright = gradients
    longest = _whole_vectors(np.diff(offsets).max())
    for worker in prange(len(shares) - 1):
        scratch = np.zeros(longest * query.shape[2], np.float32)
        kept, gradient = np.empty(longest * longest, np.float32), np.empty(longest * longest, np.float32)
        for sequence in range(shares[worker], shares[worker + 1]):
            first, length = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
            start, stride = squares[sequence], _whole_vectors(length)
            for head in range(query.shape[1]):
                _products(dout, value, first, length, head, scratch, gradient)
                for i in range(length):
                    row = weights[head, start + i * stride : start + i * stride + _reach(i, length)]
                    _softmax_backward(row, boost, gradient[i * stride :], kept[i * stride :])
                _mix(kept, dout, first, length, head, True, dvalue)
                _mix(gradient, key, first, length, head, False, dquery)
                _mix(gradient, query, first, length, head, True, dkey)
                if len(scales):
                    for i in range(length):
                        row = cosines[head, start + i * stride : start + i * stride + _reach(i, length)]
                        dscales[worker, head] += _threshold_backward(row, scales[head], limit, gradient[i * stride :])
                    _mix(gradient, right, first, length, head, False, dleft)
                    _mix(gradient, left, first, length, head, True, dright)
