"""A matrix product of small blocks, for use inside CPU kernels.

Its innermost loops are written in LLVM's terms, as functions of their own, so that their sums stay in registers.
Where the processor has bf16 dot products, a 32-bit word can hold the two bf16 numbers of neighbouring depths. The same
loops then run over words, at half the depth. Sums are always in float32. Where it has AMX, whole tiles of words go
to `amx`.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic
from torch import Tensor

from recbole_ext.ops.cpu import amx
from recbole_ext.ops.cpu.kernel import Floats, Pointer, Routine, fits_kernels, kernel_helper, kernel_with
from recbole_ext.ops.cpu.simd import FLOATS, LANES, emit_fma, emit_prefetch, emit_splat, load, store, vector

_FEATURES = (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES).split(",")
HAS_BF16 = "+avx512bf16" in _FEATURES
_HAS_AMX = HAS_BF16 and {"+amx-tile", "+amx-bf16"} <= set(_FEATURES)
# Against PyTorch's product, this one measures 1.1 to 1.9 times as fast with AVX-512, as fast with AVX2, and a third as
# fast with neither. So it replaces a plain product only with AVX-512, and is fused with other work only from AVX2 on.
WINS_ALONE, _WINS_FUSED = "+avx512f" in _FEATURES, {"+avx2", "+fma"} <= set(_FEATURES)
ROWS = 6  # Rows per block. Six rows of one vector are 12 AVX2 registers, and of four vectors 24 AVX-512 registers.
_MOST_VECTORS = 4 if "+avx512f" in _FEATURES else 1
ADD, BF16, WORDS = 1, 2, 4  # The bits of `mode`.
_PACKED_ROWS, _PACKED_COLUMNS, _PACKED_DEPTH = 96, 96, 96  # The most that is rounded to bf16 at a time.
_PACKED_WORDS = max(_PACKED_ROWS, _PACKED_COLUMNS) * _PACKED_DEPTH // 2

_WORDS, _HALVES = ir.VectorType(ir.IntType(32), LANES), ir.VectorType(ir.IntType(16), 2 * LANES)


def fits_products(x: Tensor) -> bool:
    """Whether to use a kernel that multiplies."""
    return _WINS_FUSED and fits_kernels(x)


def bf16_instructions() -> str | None:
    """Those that the kernels use in bf16. If there are none, BF16 and WORDS must stay out of `mode`."""
    if _HAS_AMX:
        return "AMX" if amx.permitted() else None
    return "AVX-512" if HAS_BF16 else None


def _emit_dot(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    kind = ir.FunctionType(FLOATS, [FLOATS, _WORDS, _WORDS])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.dpbf16ps.512")
    return builder.call(function, [sums, builder.bitcast(b, _WORDS), builder.bitcast(a, _WORDS)])


def _block_function(module: Any, kinds: list[Any], vectors: int, bf16: bool) -> Any:
    """One block of c: at most ROWS rows of `vectors` vectors. In place of missing rows it repeats the last."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), module.get_unique_name("recx_block"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    a, a_row, a_step, b, b_row, c, c_row, rows, depth, add = function.args
    entry, loop, summed, adding, end = (function.append_basic_block() for _ in range(5))
    builder, index = ir.IRBuilder(entry), depth.type

    def vectors_at(start: Any) -> list[Any]:
        return [builder.bitcast(builder.gep(start, [index(v * LANES)]), FLOATS.as_pointer()) for v in range(vectors)]

    last = builder.sub(rows, index(1))
    numbers = [builder.select(builder.icmp_signed("<", last, index(r)), last, index(r)) for r in range(ROWS)]
    lefts = [builder.gep(a, [builder.mul(r, a_row)]) for r in numbers]
    outputs = [address for r in numbers for address in vectors_at(builder.gep(c, [builder.mul(r, c_row)]))]
    for address in outputs:
        emit_prefetch(builder, builder.bitcast(address, a.type))
    builder.branch(loop)

    builder.position_at_end(loop)
    starts = [depth, index(0), b, *[ir.Constant(FLOATS, None)] * len(outputs)]
    left_over, offset, right, *sums = carried = [builder.phi(value.type) for value in starts]
    row = [builder.load(address, align=4) for address in vectors_at(right)]
    for r, left in enumerate(lefts):
        factor = emit_splat(builder, builder.load(builder.gep(left, [offset])))
        for v in range(vectors):
            sums[r * vectors + v] = (_emit_dot if bf16 else emit_fma)(builder, factor, row[v], sums[r * vectors + v])
    nexts = [builder.sub(left_over, index(1)), builder.add(offset, a_step), builder.gep(right, [b_row]), *sums]
    for phi, start, following in zip(carried, starts, nexts, strict=True):
        phi.add_incoming(start, entry)
        phi.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("!=", nexts[0], index(0)), loop, summed)

    builder.position_at_end(summed)
    builder.cbranch(builder.icmp_signed("!=", add, index(0)), adding, end)
    builder.position_at_end(adding)  # All loads come before all stores, because a row may be repeated.
    added = [builder.fadd(total, builder.load(address, align=4)) for total, address in zip(sums, outputs, strict=True)]
    builder.branch(end)
    builder.position_at_end(end)
    results = [builder.phi(FLOATS) for _ in outputs]
    for result, plain, increased, address in zip(results, sums, added, outputs, strict=True):
        result.add_incoming(plain, summed)
        result.add_incoming(increased, adding)
        builder.store(result, address, align=4)
    builder.ret_void()
    return function


@intrinsic
def _block(_: Any, vectors: Any, bf16: Any, arguments: Any) -> Any:
    """Calls the `_block_function` for these two values."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values, done = cgutils.unpack_tuple(builder, args[2]), builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(args[0], args[0].type(2)), args[1]), done)
        for count in range(1, _MOST_VECTORS + 1):
            for narrow in range(1 + HAS_BF16):
                switch.add_case(2 * count + narrow, case := builder.append_basic_block())
                builder.position_at_end(case)
                builder.call(_block_function(builder.module, [x.type for x in values], count, bool(narrow)), values)
                builder.branch(done)
        builder.position_at_end(done)

    return types.void(types.intp, types.intp, arguments), emit


@intrinsic
def rounded(_: Any, first: Any, second: Any, interleave: Any) -> Any:
    """Two vectors as 16 words of bf16: one vector after the other, or with lane i of both in word i."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not HAS_BF16:
            return args[0]  # It is never called.
        kind = ir.FunctionType(_HALVES, [FLOATS, FLOATS])
        convert = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512bf16.cvtne2ps2bf16.512")
        halves = builder.call(convert, [args[1], args[0]])
        order = ir.Constant(
            ir.VectorType(ir.IntType(32), 2 * LANES), [i // 2 + i % 2 * LANES for i in range(2 * LANES)]
        )
        return builder.bitcast(builder.select(args[2], builder.shuffle_vector(halves, halves, order), halves), FLOATS)

    return vector(vector, vector, types.boolean), emit


@intrinsic
def bf16_at(_: Any, words: Any, index: Any) -> Any:
    """One of the numbers that `pair_neighbours` wrote."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        half = builder.load(builder.gep(builder.bitcast(args[0], _HALVES.element.as_pointer()), [args[1]]))
        return builder.bitcast(builder.shl(builder.zext(half, _WORDS.element), _WORDS.element(16)), FLOATS.element)

    return types.float32(words, types.intp), emit


@intrinsic
def _scratch(_: Any) -> Any:
    """Room on the stack for the words of one packed matrix."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = cgutils.alloca_once(builder, FLOATS, _PACKED_WORDS // LANES)
        return builder.bitcast(room, FLOATS.element.as_pointer())

    return Pointer(types.float32)(), emit


@kernel_helper
def _tiles(a: Any, b: Any, c: Any, rows: int, columns: int, depth: int, add: int) -> int:
    """Multiplies as many rows of words as AMX can take, and returns their number."""
    (left, a_row, a_step), high = a, rows - rows % LANES
    if depth % LANES or not (a_step == 1 or (a_row == 1 and high * depth <= _PACKED_WORDS)):
        return 0
    if a_step != 1:
        turned = _scratch()
        amx.transpose(left, a_step, depth, high, turned)
        left, a_row = turned, depth
    amx.product((left, a_row), b, c, high, columns, depth, add)
    return high


@kernel_helper
def _no_tiles(a: Any, b: Any, c: Any, rows: int, columns: int, depth: int, add: int) -> int:
    return 0


_by_tiles = _tiles if _HAS_AMX else _no_tiles  # Another processor cannot even compile AMX's instructions.


@kernel_helper
def _blocks(a: Any, b: Any, c: Any, rows: int, columns: int, depth: int, add: int, bf16: int) -> None:
    (left, a_row, a_step), (right, b_row), (out, c_row) = a, b, c
    j, done = 0, _by_tiles(a, b, c, rows, columns, depth, add) if bf16 else 0
    while j < columns:
        left_over = (columns - j) // LANES
        vectors = min(_MOST_VECTORS, left_over if left_over > 6 or left_over < 5 else 3)  # Narrow blocks are slower.
        i = done
        while i < rows:
            places = (
                left + i * a_row,
                a_row,
                a_step,
                right + j,
                b_row,
                out + (i * c_row + j),
                c_row,
                rows - i,
                depth,
                add,
            )
            _block(vectors, bf16, places)
            i += ROWS
        j += vectors * LANES


@kernel_helper
def pair_rows(source: Floats, stride: int, rows: int, columns: int, out: Floats) -> None:
    """(rows, columns) floats to (rows / 2, columns) words. `out` may be `source`."""
    for r in range(rows // 2):
        for j in range(0, columns, LANES):
            upper, lower = load(source, 2 * r * stride + j), load(source, (2 * r + 1) * stride + j)
            store(out, r * columns + j, rounded(upper, lower, True))


@kernel_helper
def pair_neighbours(source: Floats, size: int, out: Floats) -> None:
    """`size` floats, a multiple of 32, to half as many words."""
    for i in range(0, size, 2 * LANES):
        store(out, i // 2, rounded(load(source, i), load(source, i + LANES), False))


def _multiply(
    a: Floats,
    a_row: int,
    a_step: int,
    b: Floats,
    b_row: int,
    c: Floats,
    c_row: int,
    rows: int,
    columns: int,
    depth: int,
    mode: int,
) -> None:
    """c (rows, columns) = a (rows, depth) @ b (depth, columns), or += that with ADD. `columns` is a multiple of LANES.

    `a_row`, `b_row` and `c_row` are the distances between rows, and `a_step` that between a's columns, so a may be a
    transpose. `depth` is at least 1. With BF16 the factors are rounded, if the processor and their shapes allow it.
    With WORDS the caller has done that, and all distances and the depth count words.
    """
    by_rows, by_columns = a_step == 1 and depth % (2 * LANES) == 0, a_row == 1 and rows % LANES == 0 and depth % 2 == 0
    if not (HAS_BF16 and mode & BF16 and (by_rows or by_columns)):
        _blocks((a, a_row, a_step), (b, b_row), (c, c_row), rows, columns, depth, mode & ADD, mode // WORDS)
        return
    left, right = _scratch(), _scratch()
    for k in range(0, depth, _PACKED_DEPTH):
        deep, add = min(_PACKED_DEPTH, depth - k), 1 if k else mode & ADD
        for j in range(0, columns, _PACKED_COLUMNS):
            wide = min(_PACKED_COLUMNS, columns - j)
            pair_rows(b + (k * b_row + j), b_row, deep, wide, right)
            for i in range(0, rows, _PACKED_ROWS):
                high, source = min(_PACKED_ROWS, rows - i), a + (i * a_row + k * a_step)
                if by_rows:
                    for r in range(high):
                        pair_neighbours(source + r * a_row, deep, left + r * deep // 2)
                else:
                    pair_rows(source, a_step, deep, high, left)
                words = (left, deep // 2, 1) if by_rows else (left, 1, high)
                _blocks(words, (right, wide), (c + (i * c_row + j), c_row), high, wide, deep // 2, add, 1)


_ROUTINE = Routine(_multiply)
multiply, multiplying_kernel = _ROUTINE.call, kernel_with(_ROUTINE)
