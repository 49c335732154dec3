"""A matrix product of small blocks, for use inside CPU kernels."""

from numba import njit
from numpy import ndarray

from recbole_ext.ops.simd import LANES, fma, load, load_splat, store

ROWS = 6  # `rows` must be a multiple of this, and `columns` of LANES.


@njit(cache=True)
def multiply(
    a: ndarray,
    a_start: int,
    a_row: int,
    a_step: int,
    b: ndarray,
    b_start: int,
    c: ndarray,
    c_start: int,
    c_row: int,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    """c (rows, columns) += a (rows, depth) @ b (depth, columns), at the given offsets and strides.

    Six rows of 16 columns are 12 AVX2 registers, which leaves 4 for the operands.
    """
    for j in range(0, columns, LANES):
        for i in range(0, rows, 6):
            at = c_start + i * c_row + j
            c0, c1, c2 = load(c, at), load(c, at + c_row), load(c, at + 2 * c_row)
            c3, c4, c5 = load(c, at + 3 * c_row), load(c, at + 4 * c_row), load(c, at + 5 * c_row)
            for k in range(depth):
                right = load(b, b_start + k * columns + j)
                left = a_start + i * a_row + k * a_step
                c0 = fma(load_splat(a, left), right, c0)
                c1 = fma(load_splat(a, left + a_row), right, c1)
                c2 = fma(load_splat(a, left + 2 * a_row), right, c2)
                c3 = fma(load_splat(a, left + 3 * a_row), right, c3)
                c4 = fma(load_splat(a, left + 4 * a_row), right, c4)
                c5 = fma(load_splat(a, left + 5 * a_row), right, c5)
            store(c, at, c0)
            store(c, at + c_row, c1)
            store(c, at + 2 * c_row, c2)
            store(c, at + 3 * c_row, c3)
            store(c, at + 4 * c_row, c4)
            store(c, at + 5 * c_row, c5)
