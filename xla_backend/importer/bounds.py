"""Sizes dimensions that have a bound, as in HLO's `f32[<=8]`, which MLIR's refinement leaves alone."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from transfer.shape import Shape
from xla_backend.importer.bindings import items, operations_of, replace_results, reporting
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

REFUSAL = (
    "the module's bounded dimensions can have only sizes that follow from its arguments' shapes, and these "
    "do not: compile it with static shapes"
)

_OPS_WITH_SIZE_OPERANDS = """
    custom_call dynamic_broadcast_in_dim dynamic_conv dynamic_gather dynamic_iota dynamic_pad dynamic_reshape
    real_dynamic_slice set_dimension_size
"""
_SIZED_BY_VALUES = frozenset(f"stablehlo.{name}" for name in _OPS_WITH_SIZE_OPERANDS.split())


def _bounds(type: ir.Type) -> dict[int, int]:
    """By axis, the most elements that a tensor's bounded dimensions may have."""
    encoding = type.encoding if isinstance(type, ir.RankedTensorType) else None
    if encoding is None or not stablehlo.TypeExtensions.isinstance(encoding):
        return {}
    return {axis: bound for axis, bound in enumerate(stablehlo.TypeExtensions(encoding).bounds) if bound >= 0}


def _unbounded(type: ir.Type, fills: bool) -> ir.Type:
    """The type without bounds. With `fills` a dimension takes its bound; else it is left to be refined."""
    change = functools.partial(_unbounded, fills=fills)
    if isinstance(type, ir.TupleType):
        return ir.TupleType.get_tuple([change(type.get_type(index)) for index in range(type.num_types)])
    if isinstance(type, ir.FunctionType):
        return ir.FunctionType.get(list(map(change, type.inputs)), list(map(change, type.results)))
    if bounds := _bounds(type):
        sizes = [bounds.get(axis, size) if fills else size for axis, size in enumerate(type.shape)]
        return ir.RankedTensorType.get(sizes, type.element_type)
    return type


def _is_bounded(type: ir.Type) -> bool:
    return _unbounded(type, fills=True) != type


def _values(operations: list[ir.Operation]) -> list[ir.Value]:
    blocks = [block for operation in operations for region in operation.regions for block in region]
    results = [result for operation in operations for result in items(operation.results)]
    return results + [argument for block in blocks for argument in items(block.arguments)]


def has_bounds(module: ir.Module) -> bool:
    return any(map(_is_bounded, {value.type for value in _values(operations_of(module))}))


def remove_bounds(module: ir.Module, fills: bool) -> None:
    """Remove all bounds. With `fills` each becomes the size, whatever size the program would set."""
    operations = operations_of(module)
    for value in _values(operations):
        value.set_type(_unbounded(value.type, fills))
    for operation in operations:
        if operation.name == "func.func":
            signature = _unbounded(operation.attributes["function_type"].value, fills)
            operation.attributes["function_type"] = ir.TypeAttr.get(signature)
        elif operation.name == "stablehlo.set_dimension_size" and fills:
            replace_results(operation, [operation.operands[0]])
    with reporting(REFUSAL, UnsupportedError):
        module.operation.verify()


def fit_to_arguments(module: ir.Module, declared: Sequence[ir.Type], shapes: Sequence[Shape]) -> None:
    """Remove the bounds, and keep the module's meaning for arguments of these shapes."""
    fills = not any(
        operation.name in _SIZED_BY_VALUES and any(_is_bounded(result.type) for result in operation.results)
        for operation in operations_of(module)
    )
    for number, (type, shape) in enumerate(zip(declared, shapes, strict=False)):
        bounds = _bounds(type)
        room = [bounds[axis] - size for axis, size in enumerate(shape.dimensions) if axis in bounds]
        if min(room, default=0) < 0:
            raise InvalidArgumentError(
                f"argument {number} has the shape {shape}, but the module takes {type}"
            )
        fills = fills and not any(room)
    remove_bounds(module, fills)
