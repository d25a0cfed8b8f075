"""Cases of leaves, and of ops that move elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from transfer.element_type import F8E8M0FNU, PRED, U8
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.tools.kit.catalog.operands import Operands, add, every, usual, variant


def _matrix(make: Operands) -> Instruction:
    return make.any(*make.sizes(9, 131))


def _block(make: Operands) -> Instruction:
    return make.any(*make.sizes(3, 10, 5, 17))


add("parameter", "returned twice", every, lambda make: [_matrix(make)] * 2)
add("constant", "matrix", every, lambda make: ops.constant(make.array(*make.sizes(9, 13))))
add("constant", "scalar", usual, lambda make: ops.constant(make.array()))


def _iota(dimension: int, make: Operands) -> Instruction:
    return ops.iota(Shape(make.type, make.sizes(9, 131)), dimension)


add("iota", "columns", lambda x: x not in (PRED, F8E8M0FNU), partial(_iota, 1))
add("iota", "rows", usual, partial(_iota, 0))


@variant("reinterpret", "to bytes", lambda x: x.bits > 8 and not x.is_complex)
def _to_bytes(make: Operands) -> Instruction:
    operand = make.numbers(*make.sizes(9, 13))
    return ops.reinterpret(operand, Shape(U8, (*operand.dimensions, make.type.byte_size)))


@variant("reinterpret", "from bytes", usual)
def _from_bytes(make: Operands) -> Instruction:
    array = make.array(*make.sizes(9, 13))
    return ops.reinterpret(make.given(array[..., None].view(np.uint8)), Shape.of(array))


def _broadcast(dimensions: Sequence[int], mapping: Sequence[int], make: Operands) -> Instruction:
    sizes = make.sizes(*dimensions)
    return ops.broadcast(make.any(*(sizes[axis] for axis in mapping)), sizes, mapping)


add("broadcast_in_dim", "row", every, partial(_broadcast, (9, 131), [1]))
add("broadcast_in_dim", "column", usual, partial(_broadcast, (9, 131), [0]))
add("broadcast_in_dim", "scalar", usual, partial(_broadcast, (9, 131), []))
add("broadcast_in_dim", "transposing", usual, partial(_broadcast, (5, 3, 17), [2, 0]))


@variant("broadcast_in_dim", "from size one", usual)
def _stretch(make: Operands) -> Instruction:
    rows, columns = make.sizes(9, 131)
    return ops.broadcast(make.any(rows, 1), (rows, columns), [0, 1])


@variant("reshape", "merging", every)
def _merge(make: Operands) -> Instruction:
    first, second, third = make.sizes(3, 9, 45)
    return ops.reshape(make.any(first, second, third), (first, second * third))


@variant("reshape", "splitting", usual)
def _split(make: Operands) -> Instruction:
    rows, columns = make.sizes(9, 131)
    return ops.reshape(make.any(rows * columns), (rows, 1, columns))


add("transpose", "matrix", every, lambda make: ops.transpose(_matrix(make), (1, 0)))
add("transpose", "large", usual, lambda make: ops.transpose(make.any(*make.sizes(257, 193)), (1, 0)))
add("transpose", "four dimensions", usual, lambda make: ops.transpose(_block(make), (2, 0, 3, 1)))
add("reverse", "columns", every, lambda make: ops.reverse(_matrix(make), [1]))
add("reverse", "two dimensions", usual, lambda make: ops.reverse(_block(make), [0, 2]))


def _slice(strides: Sequence[int], make: Operands) -> Instruction:
    operand = _matrix(make)
    return ops.slice_(operand, [size // 3 for size in operand.dimensions], operand.dimensions, strides)


add("slice", "dense", every, partial(_slice, (1, 1)))
add("slice", "strided", usual, partial(_slice, (2, 3)))
add("pad", "edges", every, lambda make: ops.pad(_matrix(make), make.any(), (1, 2), (0, 3)))
add("pad", "interior", usual, lambda make: ops.pad(_matrix(make), make.any(), (-1, 2), (3, -2), (1, 2)))


@variant("concatenate", "columns", every)
def _concatenate_columns(make: Operands) -> Instruction:
    return ops.concatenate([make.any(*make.sizes(9, columns)) for columns in (5, 127)], 1)


@variant("concatenate", "rows", usual)
def _concatenate_rows(make: Operands) -> Instruction:
    return ops.concatenate([make.any(*make.sizes(rows, 13)) for rows in (7, 0, 1, 10)], 0)


def _window(starts: Sequence[int], make: Operands) -> tuple[Instruction, list[int], list[Instruction]]:
    operand = _matrix(make)
    sizes = [(size + 1) // 2 for size in operand.dimensions]
    return operand, sizes, [make.given(np.array(start, np.int32)) for start in starts]


def _dynamic_slice(starts: Sequence[int], make: Operands) -> Instruction:
    operand, sizes, indices = _window(starts, make)
    return ops.dynamic_slice(operand, indices, sizes)


def _dynamic_update_slice(starts: Sequence[int], make: Operands) -> Instruction:
    operand, sizes, indices = _window(starts, make)
    return ops.dynamic_update_slice(operand, make.any(*sizes), indices)


for _name, _accepts, _starts in (("inside", every, (2, 37)), ("clamped", usual, (-3, 2**31 - 1))):
    add("dynamic_slice", _name, _accepts, partial(_dynamic_slice, _starts))
    add("dynamic_update_slice", _name, _accepts, partial(_dynamic_update_slice, _starts))


@variant("gather", "rows", every)
def _gather_rows(make: Operands) -> Instruction:
    operand = _matrix(make)
    rows, columns = operand.dimensions
    return ops.gather(
        operand,
        make.indices((*make.sizes(21), 1), rows - 1),
        offset_dims=[1],
        collapsed_slice_dims=[0],
        start_index_map=[0],
        index_vector_dim=1,
        slice_sizes=(1, columns),
    )


@variant("gather", "batched windows", usual)
def _gather_windows(make: Operands) -> Instruction:
    batch, rows, columns, count = make.sizes(3, 9, 17, 11)
    return ops.gather(
        make.any(batch, rows + 1, columns + 2),
        make.indices((batch, 2, count), rows),
        offset_dims=[1, 3],
        collapsed_slice_dims=[],
        start_index_map=[2, 1],
        index_vector_dim=1,
        slice_sizes=(1, 2, 3),
        operand_batching_dims=[0],
        start_indices_batching_dims=[0],
    )


@variant("scatter", "set rows", every)
def _set_rows(make: Operands) -> Instruction:
    """Each row at most once, since the order of updates is a device's choice."""
    operand = _matrix(make)
    rows, columns = operand.dimensions
    places = (make.random.permutation(rows + 2)[:rows, None] - 1).astype(np.int32)
    return ops.scatter(
        [operand],
        make.given(places),
        [make.any(rows, columns)],
        ops.trace(lambda _, update: update, [Shape(make.type)] * 2),
        update_window_dims=[1],
        inserted_window_dims=[0],
        scatter_dims_to_operand_dims=[0],
        index_vector_dim=1,
    )


@variant("scatter", "add repeated elements", usual)
def _add_elements(make: Operands) -> Instruction:
    rows, columns, count = make.sizes(9, 11, 300)
    return ops.scatter(
        [make.summands(rows, columns)],
        make.indices((count, 2), rows),
        [make.summands(count)],
        ops.combiner("add", make.type),
        update_window_dims=[],
        inserted_window_dims=[0, 1],
        scatter_dims_to_operand_dims=[0, 1],
        index_vector_dim=1,
    )


@variant("scatter", "batched maximum", usual)
def _batched_maximum(make: Operands) -> Instruction:
    batch, rows, columns, count = make.sizes(3, 9, 17, 11)
    return ops.scatter(
        [make.summands(batch, rows, columns)],
        make.indices((batch, count, 1), rows - 1),
        [make.summands(batch, count, columns)],
        ops.combiner("maximum", make.type),
        update_window_dims=[2],
        inserted_window_dims=[1],
        scatter_dims_to_operand_dims=[1],
        index_vector_dim=2,
        input_batching_dims=[0],
        scatter_indices_batching_dims=[0],
    )
