"""Rewrites, between Shardy's passes, what they would partition wrongly or JAX would refuse."""

from __future__ import annotations

import itertools
import math

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _sdy

from xla_backend.importer.bindings import functions_of, items, operations_of, pass_through, replace_results
from xla_backend.importer.sharding import values
from xla_backend.importer.sharding.mesh import Meshes, count_of, declared_shardings, per_value
from xla_backend.importer.types import read_shape


def count_in_integers(module: ir.Module) -> None:
    """Make iotas count in integers. Shardy adds a shard's offset in their own type, so floats round twice."""
    for iota in operations_of(module, "stablehlo.iota"):
        wanted = iota.result.type
        if isinstance(wanted.element_type, ir.IntegerType):
            continue
        dimension = iota.attributes["iota_dimension"]
        integer = ir.IntegerType.get_signless(32 if wanted.shape[dimension.value] < 1 << 31 else 64)
        with ir.InsertionPoint(iota), iota.location:
            integers = ir.RankedTensorType.get(wanted.shape, integer)
            counts = ir.Operation.create(iota.name, [integers], [], {"iota_dimension": dimension})
            replace_results(iota, ir.Operation.create("stablehlo.convert", [wanted], [counts.result]).results)


def _is_whole_axis(axis: ir.Attribute) -> bool:
    return _sdy.AxisRefAttr(axis).sub_axis_info is None


def _without_parts_of_axes(entry: ir.DictAttr) -> ir.DictAttr:
    attributes = {named.name: named.attr for named in items(entry)}
    if "sdy.sharding" in attributes:
        given = _sdy.TensorShardingAttr(attributes["sdy.sharding"])
        dimensions = map(_sdy.DimensionShardingAttr, given.dimension_shardings)
        kept = [list(itertools.takewhile(_is_whole_axis, x.axes)) for x in dimensions]
        attributes["sdy.sharding"] = values.with_axes(given, kept)
    return ir.DictAttr.get(attributes)


def settle_signature(module: ir.Module, meshes: Meshes) -> list[tuple[bytes, ...]]:
    """The shardings of the parameters and of the results, cut down to whole axes, as JAX requires."""
    function = functions_of(module)["main"]
    signature = []
    for kind, types in (("arg_attrs", function.type.inputs), ("res_attrs", function.type.results)):
        if kind in function.attributes:
            entries = items(function.attributes[kind])
            function.attributes[kind] = ir.ArrayAttr.get(list(map(_without_parts_of_axes, entries)))
        pairs = zip(declared_shardings(function, kind), types, strict=True)
        signature.append(tuple(meshes.read(x, read_shape(type).rank).serialize() for x, type in pairs))
    return signature


def _even(attribute: ir.Attribute, value: ir.Value, meshes: Meshes) -> ir.Attribute:
    """The sharding with only as many axes of each dimension as divide it. An empty one has none."""
    if not values.rank_of(value):
        return attribute
    given = _sdy.TensorShardingAttr(attribute)
    sizes = {axis.name: axis.size for axis in map(_sdy.MeshAxisAttr, meshes.mesh(given.mesh_or_ref).axes)}
    dimensions = []
    for rest, dimension in zip(value.type.shape, given.dimension_shardings, strict=False):
        kept = []
        for axis in map(_sdy.AxisRefAttr, _sdy.DimensionShardingAttr(dimension).axes):
            part = axis.sub_axis_info
            size = sizes[axis.name] if part is None else _sdy.SubAxisInfoAttr(part).size
            if rest % size or not rest:
                break
            kept.append(axis)
            rest //= size
        dimensions.append(kept)
    return values.with_axes(given, dimensions)


def drop_uneven_axes(module: ir.Module, meshes: Meshes) -> None:
    """Keep arrays whole along axes that do not divide them. Shardy pads shards, but not through every op."""
    for operation in operations_of(module):
        attributes = operation.attributes
        if operation.name == "sdy.reshard":
            attributes["sharding"] = _even(attributes["sharding"], operation.results[0], meshes)
        for name in ("sdy.sharding", "in_shardings", "out_shardings"):
            arrays = operation.operands if name == "in_shardings" else operation.results
            if name in attributes and len(arrays):
                pairs = zip(per_value(attributes[name]), items(arrays), strict=True)
                attributes[name] = _sdy.TensorShardingPerValueAttr.get([_even(*x, meshes) for x in pairs])


def _is_narrow_sum(operation: ir.Operation) -> bool:
    if operation.name == "stablehlo.reduce":
        names = [x.operation.name for x in operation.regions[0].blocks[0].operations]
        is_sum = names == ["stablehlo.add", "stablehlo.return"] and len(operation.results) == 1
    else:
        is_sum = operation.name in ("stablehlo.convolution", "stablehlo.dot_general")
    if not is_sum or values.RULE not in operation.attributes:
        return False
    type = operation.result.type.element_type
    return isinstance(type, ir.FloatType) and type.width < 32


def _splits_terms(operation: ir.Operation, meshes: Meshes) -> bool:
    rule = values.rule_of(operation)
    return any(
        axes and set(factors).intersection(rule.reduction_factors)
        for value, array in zip(values.arrays_of(operation), values.factors_of(rule), strict=True)
        for factors, axes in zip(array, values.read_sharding(value, meshes).dimensions, strict=True)
    )


def _widen(operation: ir.Operation) -> None:
    """Have a reduction, convolution or dot give f32, as all three may, and round its result afterwards."""
    sharding = {x.name: x.attr for x in items(operation.attributes) if x.name == "sdy.sharding"}
    pass_through(operation.result, "stablehlo.convert", sharding)
    widened = [operation.result]
    for region in operation.regions:
        widened += [*items(region.blocks[0].arguments), region.blocks[0].operations[0].result]
    for value in widened:
        value.set_type(ir.RankedTensorType.get(value.type.shape, ir.F32Type.get()))


def widen_split_sums(module: ir.Module, meshes: Meshes) -> None:
    """Keep in f32 the parts of a split sum, which Shardy would round, or let overflow, on each device.

    The module's shardings must be propagated, and its ops have their rules. The new ops have none.
    """
    for operation in operations_of(module):
        if _is_narrow_sum(operation) and _splits_terms(operation, meshes):
            _widen(operation)


def _holdings(value: ir.Value, meshes: Meshes) -> tuple[list[int], list[tuple[int, int]]]:
    """Where each device's shard starts in the flat array, and the counts and strides that walk it."""
    sharding = values.read_sharding(value, meshes)
    sizes = value.type.shape
    starts = [0] * len(sharding.positions)
    walk: list[tuple[int, int]] = []
    for dimension, axes in enumerate(sharding.dimensions):
        count = sizes[dimension] // count_of(axes)
        stride = math.prod(sizes[dimension + 1 :])
        for device, index in enumerate(sharding.indices(axes)):
            starts[device] += index * count * stride
        if walk and walk[-1][1] == count * stride:
            count *= walk.pop()[0]
        if count > 1:
            walk.append((count, stride))
    return starts, walk


def repair_reshapes(module: ir.Module, meshes: Meshes) -> None:
    """Once reshards are explicit, gather for each reshape after which a device would hold other elements."""
    for reshape in operations_of(module, "stablehlo.reshape"):
        is_empty = 0 in reshape.result.type.shape
        if not is_empty and _holdings(reshape.operands[0], meshes) != _holdings(reshape.result, meshes):
            values.run_on_whole_arrays(reshape)


def _is_under_manual_axes(operation: ir.Operation) -> bool:
    while (operation := operation.parent) is not None:
        if operation.name == "sdy.manual_computation":
            return True
    return False


def gather_for_permutes(module: ir.Module) -> None:
    """In a `shard_map`, turn each of Shardy's permutes into two reshards, which gather and then slice.

    It takes a shard from any device that differs only along axes that do not split the array, as if those
    held copies. Along a manual axis they hold other arrays.
    """
    for permute in filter(_is_under_manual_axes, operations_of(module, "sdy.collective_permute")):
        place = ir.InsertionPoint(permute)
        whole = values.gathered(permute.operands[0], place)
        replace_results(permute, [values.resharded(whole, permute.attributes["out_sharding"], place)])
