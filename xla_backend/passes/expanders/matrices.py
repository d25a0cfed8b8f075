"""What the factorisations share. They work on stacks of matrices, of shape [batch, rows, columns].

Each has one step per column, written on whole matrices with masks. Up to `LARGEST_UNROLLED` columns the steps
are unrolled, so that the masks are constants and the slices static. Past `BLOCK` columns the steps run on
panels of that width, and matrix products do the rest of the work.
"""

from __future__ import annotations

from collections.abc import Sequence

from transfer.element_type import S32
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, apply, constant, iota, where
from xla_backend.passes.expanders.loops import Body, Index, for_loop

ROWS, COLUMNS = 1, 2
LARGEST_UNROLLED = 8
BLOCK = 32


def for_columns(
    count: int, step: Body, carries: Sequence[Array], invariants: Sequence[Array] = ()
) -> list[Array]:
    return for_loop(count, step, carries, invariants, unroll=count <= LARGEST_UNROLLED)


def as_array(index: Index) -> Array:
    return constant(index, S32) if isinstance(index, int) else index


def row_numbers(matrix: Array) -> Array:
    return iota([1, matrix.shape[ROWS], 1], ROWS)


def column_numbers(matrix: Array) -> Array:
    return iota([1, 1, matrix.shape[COLUMNS]], COLUMNS)


def whole_blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def identity_like(matrix: Array) -> Array:
    return (row_numbers(matrix) == column_numbers(matrix)).astype(matrix.type).broadcast_to(matrix.shape)


def lower_triangle(matrix: Array) -> Array:
    return where(row_numbers(matrix) >= column_numbers(matrix), matrix, 0)


def extended_by_identity(matrix: Array, size: int) -> Array:
    padded = matrix.pad_to(size, size)
    return where(row_numbers(padded) < matrix.shape[ROWS], padded, identity_like(padded))


def diagonal(matrix: Array) -> Array:
    """Of shape [batch, size]."""
    batch, rows, columns = matrix.shape
    return matrix.reshape(batch, rows * columns)[:, :: columns + 1][:, : min(rows, columns)]


def first_true(flags: Array) -> Array:
    """For each row of [batch, size], the place of the first true flag counted from 1, or else 0."""
    batch, size = flags.shape
    first = where(flags, iota(flags.shape, 1), size).reduce("minimum", size, 1).reshape(batch)
    return where(first == size, 0, first + 1)


def take_rows(matrix: Array, order: Array) -> Array:
    """Row `i` of each result is row `order[batch, i]` of its matrix."""
    taken = ops.gather(
        matrix.instruction,
        order[..., None].instruction,
        offset_dims=(2,),
        collapsed_slice_dims=(1,),
        start_index_map=(1,),
        index_vector_dim=2,
        slice_sizes=(1, 1, matrix.shape[COLUMNS]),
        operand_batching_dims=(0,),
        start_indices_batching_dims=(0,),
    )
    return Array(taken)


def squared_magnitude(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if x.type.is_complex else x * x


def times_real(x: Array, factor: Array) -> Array:
    return apply("complex", x.real * factor, x.imag * factor) if x.type.is_complex else x * factor


def over_real(x: Array, divisor: Array) -> Array:
    return apply("complex", x.real / divisor, x.imag / divisor) if x.type.is_complex else x / divisor


def safe_scale(x: Array, *axes: int) -> Array:
    """The largest magnitude along some axes, or 1 in place of 0: dividing by it makes squares safe."""
    largest = abs(x).reduce("maximum", 0, *axes)
    return where(largest == 0, 1, largest)
