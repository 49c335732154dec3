"""A matrix product of small blocks, for use inside CPU kernels."""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from recbole_ext.ops.simd import FLOATS, LANES, emit_fma, emit_splat, load, prefetch, store, vector

ROWS = 6  # Rows per block. Six rows of 16 columns are 12 AVX2 registers, which leaves 4 for the operands.

Strided = tuple[ndarray, int, int]  # An array, an offset into it, and the distance between rows.


@intrinsic
def _sum_block(_: Any, a: Any, a_rows: Any, a_step: Any, b: Any, b_start: Any, b_row: Any, depth: Any) -> Any:
    """Six vectors: for each offset in `a_rows`, the sum over k < depth of a[offset + k·a_step] · b[b_start + k·b_row:].

    It is a function of its own, written out in LLVM's terms. Within a larger one, its pointers spill from registers.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = (context.make_array(signature.args[i])(context, builder, args[i]).data for i in (0, 3))
        rows = [builder.gep(left, [offset]) for offset in cgutils.unpack_tuple(builder, args[1])]
        sums = cgutils.alloca_once(builder, FLOATS, ROWS)
        arguments = [*rows, args[2], builder.gep(right, [args[4]]), args[5], args[6], sums]
        builder.call(_block_function(builder.module, [value.type for value in arguments]), arguments)
        values = [builder.load(builder.gep(sums, [args[2].type(r)]), align=4) for r in range(ROWS)]
        return context.make_tuple(builder, signature.return_type, values)

    index = types.intp
    return types.UniTuple(vector, ROWS)(a, types.UniTuple(index, ROWS), index, b, index, index, index), emit


def _block_function(module: Any, kinds: list[Any]) -> Any:
    function = cgutils.get_or_insert_function(module, ir.FunctionType(ir.VoidType(), kinds), "recx_sum_block")
    if not function.is_declaration:
        return function
    function.linkage = "internal"
    function.attributes.add("noinline")
    *rows, a_step, right, b_row, depth, out = function.args
    entry, loop, end = (function.append_basic_block() for _ in range(3))
    builder, index = ir.IRBuilder(entry), depth.type
    builder.branch(loop)
    builder.position_at_end(loop)
    starts = [depth, index(0), right, *[ir.Constant(FLOATS, None)] * ROWS]
    left_over, offset, pointer, *sums = carried = [builder.phi(value.type) for value in starts]
    row = builder.load(builder.bitcast(pointer, FLOATS.as_pointer()), align=4)
    factors = (emit_splat(builder, builder.load(builder.gep(start, [offset]))) for start in rows)
    sums = [emit_fma(builder, factor, row, total) for factor, total in zip(factors, sums, strict=True)]
    nexts = [builder.sub(left_over, index(1)), builder.add(offset, a_step), builder.gep(pointer, [b_row]), *sums]
    for phi, start, following in zip(carried, starts, nexts, strict=True):
        phi.add_incoming(start, entry)
        phi.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("!=", nexts[0], index(0)), loop, end)
    builder.position_at_end(end)
    for r, total in enumerate(sums):
        builder.store(total, builder.gep(out, [index(r)]), align=4)
    builder.ret_void()
    return function


@njit(cache=True, _nrt=False)
def multiply(
    a: Strided, a_step: int, b: Strided, c: Strided, rows: int, columns: int, depth: int, add: bool, ahead: Any = None
) -> None:
    """c (rows, columns) = a (rows, depth) @ b (depth, columns), or += that. `columns` is a multiple of LANES.

    `a_step` is the distance between a's columns, so a may be a transpose. `depth` is at least 1. A last block of
    fewer than six rows reads its last row again, so nothing outside the matrices is touched.
    `ahead` is two arrays, each with an offset and a count, whose elements are prefetched, a little at a time.
    """
    (left, a_start, a_row), (right, b_start, b_row), (out, c_start, c_row) = a, b, c
    for j in range(0, columns, LANES):
        for i in range(0, rows, ROWS):
            first, last = a_start + i * a_row, a_start + (rows - 1) * a_row
            starts = (
                first,
                min(first + a_row, last),
                min(first + 2 * a_row, last),
                min(first + 3 * a_row, last),
                min(first + 4 * a_row, last),
                min(first + 5 * a_row, last),
            )
            if ahead is not None:
                for array, start, count in ahead:
                    lines = count * ROWS // (rows * columns) + 1
                    for line in range(lines):
                        prefetch(array, start + ((j // LANES * rows + i) // ROWS * lines + line) * LANES)
            at = c_start + i * c_row + j
            for r, total in enumerate(_sum_block(left, starts, a_step, right, b_start + j, b_row, depth)):
                if i + r < rows:
                    store(out, at + r * c_row, total + load(out, at + r * c_row) if add else total)
