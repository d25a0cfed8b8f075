"""Keeps in f32 the parts of a split sum, which Shardy would round, or let overflow, on each device."""

from __future__ import annotations

from jaxlib.mlir import ir

from xla_backend.importer.parsing import operations_of
from xla_backend.importer.scope import items
from xla_backend.importer.sharding.factors import RULE, arrays_of, factors_of, rule_of
from xla_backend.importer.sharding.mesh import Meshes
from xla_backend.importer.sharding.values import read_sharding


def _is_narrow_sum(operation: ir.Operation) -> bool:
    if operation.name == "stablehlo.reduce":
        names = [x.operation.name for x in operation.regions[0].blocks[0].operations]
        is_sum = names == ["stablehlo.add", "stablehlo.return"] and len(operation.results) == 1
    else:
        is_sum = operation.name in ("stablehlo.convolution", "stablehlo.dot_general")
    if not is_sum or RULE not in operation.attributes:
        return False
    type = operation.result.type.element_type
    return isinstance(type, ir.FloatType) and type.width < 32


def _splits_terms(operation: ir.Operation, meshes: Meshes) -> bool:
    rule = rule_of(operation)
    return any(
        axes and set(factors).intersection(rule.reduction_factors)
        for value, array in zip(arrays_of(operation), factors_of(rule), strict=True)
        for factors, axes in zip(array, read_sharding(value, meshes).dimensions, strict=True)
    )


def _widen(operation: ir.Operation) -> None:
    """All three ops may have a wider result than their operands."""
    result, sharding = operation.result, {}
    if "sdy.sharding" in operation.attributes:
        sharding["sdy.sharding"] = operation.attributes["sdy.sharding"]
    with ir.InsertionPoint.after(operation), operation.location:
        rounded = ir.Operation.create("stablehlo.convert", [result.type], [result], sharding)
    result.replace_all_uses_except(rounded.result, rounded)
    values = [result]
    for region in operation.regions:
        values += [*items(region.blocks[0].arguments), region.blocks[0].operations[0].result]
    for value in values:
        value.set_type(ir.RankedTensorType.get(value.type.shape, ir.F32Type.get()))


def widen_split_sums(module: ir.Module, meshes: Meshes) -> None:
    """For a module whose shardings are propagated, and whose ops have their rules. The new ops have none."""
    for operation in operations_of(module):
        if _is_narrow_sum(operation) and _splits_terms(operation, meshes):
            _widen(operation)
