"""The bf16 product on the tile registers of Intel's AMX, for `matmul_cpu`.

Processors with AMX also have AVX-512's bf16 dot product, but there it is slower than float32. A tile has 16 rows of 16
words. Four tiles hold the sums of a block of 32 x 32, two its left factor and two its right.
"""

import ctypes
import functools
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recbole_ext.ops.cpu.kernel import Floats, kernel_helper
from recbole_ext.ops.cpu.simd import FLOATS, LANES

# For LDTILECFG: palette 1, and then each of the 8 tiles' bytes in a row and number of rows.
_SHAPES = bytes([1]).ljust(16, b"\0") + bytes([4 * LANES, 0] * 8).ljust(32, b"\0") + bytes([LANES] * 8).ljust(16, b"\0")
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@functools.cache
def permitted() -> bool:
    """Asks Linux to let this process use the tiles. Without that, their instructions would end it."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*arguments) == 0


def _emit(builder: Any, lines: list[str], operands: list[Any]) -> None:
    binding.initialize_native_asmparser()
    kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.asm(kind, "\n".join(lines), ",".join(["r"] * len(operands) + ["~{memory}"]), operands, side_effect=True)


def _assembly(*lines: str) -> Any:
    """A function of one tuple, whose pointers and integers the lines name as $0, $1 and so on."""

    @intrinsic
    def run(_: Any, operands: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            _emit(builder, list(lines), cgutils.unpack_tuple(builder, args[0]))

        return types.void(operands), emit

    return run


@intrinsic
def _configure(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shapes = context.insert_unique_const(builder.module, "recx_tiles", cgutils.make_bytearray(_SHAPES))
        _emit(builder, ["ldtilecfg ($0)"], [shapes])

    return types.void(), emit


_release = _assembly("tilerelease")
_zero_sums = _assembly(*(f"tilezero %tmm{n}" for n in range(4)))
_load_sums = _assembly(*(f"tileloadd (${n},$4,4), %tmm{n}" for n in range(4)))
_store_sums = _assembly(*(f"tilestored %tmm{n}, (${n},$4,4)" for n in range(4)))
_add_products = _assembly(
    "tileloadd ($0,$2,4), %tmm4",
    "tileloadd ($3,$5,4), %tmm6",
    "tdpbf16ps %tmm6, %tmm4, %tmm0",
    "tileloadd ($4,$5,4), %tmm7",
    "tdpbf16ps %tmm7, %tmm4, %tmm1",
    "tileloadd ($1,$2,4), %tmm5",
    "tdpbf16ps %tmm6, %tmm5, %tmm2",
    "tdpbf16ps %tmm7, %tmm5, %tmm3",
)


@intrinsic
def _transpose_tile(_: Any, source: Any, source_row: Any, out: Any, out_row: Any) -> Any:
    """Interleaving the upper rows with the lower ones, four times over, transposes 16 x 16 words."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def rows_of(start: Any, step: Any) -> list[Any]:
            starts = (builder.gep(start, [builder.mul(step, step.type(r))]) for r in range(LANES))
            return [builder.bitcast(address, FLOATS.as_pointer()) for address in starts]

        rows, half = [builder.load(address, align=4) for address in rows_of(*args[:2])], LANES // 2
        lanes = ir.VectorType(ir.IntType(32), LANES)
        orders = [lanes([first + i // 2 + i % 2 * LANES for i in range(LANES)]) for first in (0, half)]
        for _ in range(4):
            rows = [builder.shuffle_vector(rows[r], rows[r + half], order) for r in range(half) for order in orders]
        for row, address in zip(rows, rows_of(*args[2:]), strict=True):
            builder.store(row, address, align=4)

    return types.void(source, types.intp, out, types.intp), emit


@kernel_helper
def transpose(source: Floats, stride: int, rows: int, columns: int, out: Floats) -> None:
    """(rows, columns) words to (columns, rows). Both are multiples of 16."""
    for r in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            _transpose_tile(source + (r * stride + j), stride, out + (j * rows + r), rows)


@kernel_helper
def product(a: Any, b: Any, c: Any, rows: int, columns: int, depth: int, add: int) -> None:
    """Each matrix is a pointer and the distance between its rows. All three sizes are multiples of 16.

    Where only 16 rows or columns are left, they are computed twice.
    """
    (left, a_row), (right, b_row), (out, c_row) = a, b, c
    _configure()
    for i in range(0, rows, 2 * LANES):
        down = LANES if i + LANES < rows else 0
        for j in range(0, columns, 2 * LANES):
            across, corner = LANES if j + LANES < columns else 0, out + (i * c_row + j)
            sums = corner, corner + across, corner + down * c_row, corner + (down * c_row + across), c_row
            if add:
                _load_sums(sums)
            else:
                _zero_sums(())
            for k in range(0, depth, LANES):
                upper, first = left + (i * a_row + k), right + (k * b_row + j)
                _add_products((upper, upper + down * a_row, a_row, first, first + across, b_row))
            _store_sums(sums)
    _release(())
