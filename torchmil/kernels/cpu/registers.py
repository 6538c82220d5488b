"""The innermost loops of the distances and the Cholesky solves, written as vector instructions.

LLVM does not keep a block of sums in registers by itself. These vectors are generic, and it maps them
to whatever the processor has. All arrays are contiguous float32, and places in them are flat offsets.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32 as f32

from torchmil.kernels.cpu.compiling import reordered

# Blocks of ten and twelve 256-bit sums, which leave AVX2 enough registers for the operands.
DISTANCE_ROWS, DISTANCE_LANES = 5, 16
PRODUCT_ROWS, PRODUCT_LANES = 4, 24


def _block(rows: int, lanes: int, update: Callable[[Any, Any, Any, Any], Any]) -> Any:
    """``block(out, left, right, steps)`` runs ``out[r, j] = update(out[r, j], left[r, k], right[k, j])``.

    It does so for r < rows, j < lanes and k < steps. Each operand is a tuple of an array, the offset of its
    first entry and the offset between its rows; ``left`` ends with the offset between its columns.
    """
    length, index = math.gcd(lanes, 16), ir.IntType(32)  # LLVM pads other lengths than powers of two
    vector, parts = ir.VectorType(ir.FloatType(), length), range(0, lanes, length)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def operand(number: int) -> Callable[..., Any]:
            kinds, values = signature.args[number], cgutils.unpack_tuple(builder, arguments[number])
            data = context.make_array(kinds[0])(context, builder, values[0]).data
            first, *strides = (context.cast(builder, v, k, types.intp) for v, k in zip(values[1:], kinds[1:]))

            def at(*place: Any) -> Any:
                offset = first
                for step, stride in zip(place, [*strides, first.type(1)]):
                    step = first.type(step) if isinstance(step, int) else step
                    offset = builder.add(offset, builder.mul(step, stride))
                pointer = builder.gep(data, [offset])
                return pointer if number == 1 else builder.bitcast(pointer, vector.as_pointer())

            return at

        out, left, right = map(operand, range(3))
        places = [(r, j) for r in range(rows) for j in parts]
        sums = {
            place: cgutils.alloca_once_value(builder, builder.load(out(*place), align=4)) for place in places
        }
        with cgutils.for_range(
            builder, context.cast(builder, arguments[3], signature.args[3], types.intp)
        ) as loop:
            theirs = {j: builder.load(right(loop.index, j), align=4) for j in parts}
            for r in range(rows):
                mine = builder.insert_element(
                    vector(ir.Undefined), builder.load(left(r, loop.index)), index(0)
                )
                mine = builder.shuffle_vector(mine, mine, ir.VectorType(index, length)([0] * length))
                for j in parts:
                    builder.store(update(builder, builder.load(sums[r, j]), mine, theirs[j]), sums[r, j])
        for place, total in sums.items():
            builder.store(builder.load(total), out(*place), align=4)

    @intrinsic
    def block(typing: Any, out: Any, left: Any, right: Any, steps: Any) -> Any:
        return types.void(out, left, right, steps), generate

    return block


def _add_square(builder: Any, total: Any, mine: Any, theirs: Any) -> Any:
    step = builder.fsub(mine, theirs)
    return builder.fadd(total, builder.fmul(step, step, flags=["contract"]), flags=["contract"])


def _subtract_product(builder: Any, total: Any, mine: Any, theirs: Any) -> Any:
    return builder.fsub(total, builder.fmul(mine, theirs, flags=["contract"]), flags=["contract"])


add_squared_distances = _block(DISTANCE_ROWS, DISTANCE_LANES, _add_square)
subtract_product = _block(PRODUCT_ROWS, PRODUCT_LANES, _subtract_product)


@reordered
def decay(x: Any) -> Any:
    """exp(-x) for x in 0..30, within 3e-6 of itself. Unlike the C library's, it vectorises."""
    t, value = x * f32(-1 / 32), f32(1)
    for n in range(11, 0, -1):
        value = f32(1) + value * (t * f32(1 / n))
    for _ in range(5):
        value *= value
    return value
