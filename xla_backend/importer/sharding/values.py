"""The shardings of MLIR's values and the sharding rules of its ops, once Shardy has propagated them."""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _sdy

from xla_backend.importer.bindings import items, pass_through
from xla_backend.importer.sharding.mesh import Meshes, Sharding, declared_shardings, manual_axes, per_value

RULE = "sdy.sharding_rule"
"""The attribute that names the *factors* of an op's dimensions, as `einsum` does with letters."""
Factors = list[list[int]]
"""The factors of each dimension of one array."""


def rule_of(operation: ir.Operation) -> Any:
    return _sdy.OpShardingRuleAttr(operation.attributes[RULE])


def arrays_of(operation: ir.Operation) -> list[ir.Value]:
    """The operands and then the results."""
    return [*items(operation.operands), *items(operation.results)]


def factors_of(rule: Any) -> list[Factors]:
    """The factors of each array, in the order of `arrays_of`."""
    mappings = map(_sdy.TensorMappingAttr, (*rule.operand_mappings, *rule.result_mappings))
    return [[_sdy.DimMappingAttr(x).factor_indices for x in mapping.dim_mappings] for mapping in mappings]


def rank_of(value: ir.Value) -> int:
    return value.type.rank if isinstance(value.type, ir.RankedTensorType) else 0


def _sharding_of(value: ir.Value) -> tuple[ir.Attribute | None, list[str]]:
    """A value's sharding attribute, and the axes that it may name although they are manual here."""
    is_argument = isinstance(value, ir.BlockArgument)
    operation = (value.owner.owner if is_argument else value.owner).operation
    number = value.arg_number if is_argument else value.result_number
    attributes = operation.attributes
    if operation.name == "func.func":
        return declared_shardings(operation.opview, "arg_attrs")[number], []
    if operation.name == "sdy.manual_computation" and is_argument:
        return per_value(attributes["in_shardings"])[number], manual_axes(operation)
    for name in ("sharding", "out_sharding"):
        if name in attributes:
            return attributes[name], []
    lists = [per_value(attributes[name]) for name in ("sdy.sharding", "out_shardings") if name in attributes]
    return lists[0][number] if lists and number < len(lists[0]) else None, []


def read_sharding(value: ir.Value, meshes: Meshes) -> Sharding:
    """A value's sharding, without the axes that are manual where the value is."""
    attribute, manual = _sharding_of(value)
    sharding = meshes.read(attribute, rank_of(value))
    return sharding.along({axis.name for axis in sharding.axes} - {*manual}) if manual else sharding


def with_axes(sharding: Any, dimensions: list[list[ir.Attribute]]) -> ir.Attribute:
    """A `TensorShardingAttr` like this one, with those axes for its dimensions."""
    closed = [_sdy.DimensionShardingAttr.get(axes, is_closed=True) for axes in dimensions]
    rest = sharding.replicated_axes, sharding.unreduced_axes, sharding.reduction_op
    return _sdy.TensorShardingAttr.get(sharding.mesh_or_ref, closed, *rest)


def resharded(value: ir.Value, sharding: ir.Attribute, place: ir.InsertionPoint) -> ir.Value:
    with place, value.location:
        return ir.Operation.create("sdy.reshard", [value.type], [value], {"sharding": sharding}).result


def gathered(value: ir.Value, place: ir.InsertionPoint) -> ir.Value:
    """The value, resharded so that every device has all of it."""
    if not rank_of(value) or (given := _sharding_of(value)[0]) is None:
        return value
    closed = [_sdy.DimensionShardingAttr.get([], is_closed=True)] * rank_of(value)
    whole = _sdy.TensorShardingAttr.get(_sdy.TensorShardingAttr(given).mesh_or_ref, closed)
    return resharded(value, whole, place)


def run_on_whole_arrays(operation: ir.Operation) -> None:
    """Gather the op's operands before it, and slice its results after it."""
    for number, operand in enumerate(items(operation.operands)):
        operation.operands[number] = gathered(operand, ir.InsertionPoint(operation))
    if "sdy.sharding" not in operation.attributes:
        return
    shardings = per_value(operation.attributes["sdy.sharding"])
    for result, wanted in zip(items(operation.results), shardings, strict=False):
        if rank_of(result):
            pass_through(result, "sdy.reshard", {"sharding": wanted})
    del operation.attributes["sdy.sharding"]
