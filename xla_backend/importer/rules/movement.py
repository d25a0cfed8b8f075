"""Ops that move elements about, with their `dynamic_` forms, whose result shapes are known by now."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from transfer.element_type import S32
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Instruction
from xla_backend.importer.scope import Op, Rule, checked
from xla_backend.support.errors import InvalidArgumentError


def _broadcast_in_dim(op: Op) -> Instruction:
    return ops.broadcast(op.operands[0], op.shape.dimensions, op.integers("broadcast_dimensions"))


def _broadcast(op: Op) -> Instruction:
    operand = op.operands[0]
    rank = op.shape.rank
    return ops.broadcast(operand, op.shape.dimensions, range(rank - operand.rank, rank))


def _reshape(op: Op) -> Instruction:
    if op.operands[0].shape.element_count != op.shape.element_count:
        raise InvalidArgumentError("the element counts differ")
    return ops.reshape(op.operands[0], op.shape.dimensions)


def _iota(op: Op) -> Instruction:
    return ops.iota(op.shape, op.value("iota_dimension"))


def _slice(op: Op) -> Instruction:
    return ops.slice_(op.operands[0], *map(op.integers, ("start_indices", "limit_indices", "strides")))


def _real_dynamic_slice(op: Op) -> Instruction:
    operand, starts = op.operands[:2]
    strides = op.known_integers(3)
    pairs = zip(op.shape.dimensions, strides, strict=True)
    spans = [(size - 1) * stride + 1 if size else 0 for size, stride in pairs]
    if min(strides, default=1) < 1 or any(map(int.__gt__, spans, operand.dimensions)):
        raise InvalidArgumentError("the slice does not fit in the operand")
    scalars = [ops.reshape(ops.slice_(starts, [axis], [axis + 1]), ()) for axis in range(operand.rank)]
    return ops.slice_(ops.dynamic_slice(operand, scalars, spans), [0] * operand.rank, spans, strides)


def _pad(op: Op) -> Instruction:
    amounts = map(op.integers, ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return ops.pad(op.operands[0], op.operands[1], *amounts)


def _gather_numbers(attribute: ir.Attribute) -> dict[str, Any]:
    numbers = stablehlo.GatherDimensionNumbers(attribute)
    names = ["offset_dims", "collapsed_slice_dims", "start_index_map", "index_vector_dim"]
    names += ["operand_batching_dims", "start_indices_batching_dims"]
    return {name: getattr(numbers, name) for name in names}


def _gather(op: Op, slice_sizes: Sequence[int]) -> Instruction:
    numbers = op.decode("dimension_numbers", _gather_numbers)
    return ops.gather(op.operands[0], op.operands[1], slice_sizes=slice_sizes, **numbers)


def _dynamic_gather(op: Op) -> Instruction:
    numbers = op.decode("dimension_numbers", _gather_numbers)
    dropped = {*numbers["collapsed_slice_dims"], *numbers["operand_batching_dims"]}
    offsets = (op.shape.dimensions[axis] for axis in numbers["offset_dims"])
    dimensions = enumerate(op.operands[0].dimensions)
    return _gather(op, [min(size, 1) if axis in dropped else next(offsets) for axis, size in dimensions])


RULES: dict[str, Rule] = {
    "broadcast": _broadcast,
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda op: ops.concatenate(op.operands, op.value("dimension")),
    "dynamic_broadcast_in_dim": checked(_broadcast_in_dim),
    "dynamic_gather": checked(_dynamic_gather),
    "dynamic_iota": checked(_iota),
    "dynamic_pad": lambda op: ops.pad(op.operands[0], op.operands[1], *map(op.known_integers, (2, 3, 4))),
    "dynamic_reshape": _reshape,
    "dynamic_slice": lambda op: ops.dynamic_slice(op.operands[0], op.operands[1:], op.shape.dimensions),
    "dynamic_update_slice": lambda op: ops.dynamic_update_slice(
        op.operands[0], op.operands[1], op.operands[2:]
    ),
    "gather": lambda op: _gather(op, op.integers("slice_sizes")),
    "get_dimension_size": lambda op: ops.constant(op.operands[0].dimensions[op.value("dimension")], S32),
    "iota": _iota,
    "pad": _pad,
    "real_dynamic_slice": checked(_real_dynamic_slice),
    "reshape": _reshape,
    "reverse": lambda op: ops.reverse(op.operands[0], op.integers("dimensions")),
    "slice": _slice,
    "transpose": lambda op: ops.transpose(op.operands[0], op.integers("permutation")),
}
