"""Takes out of a module's shardings the axes that do not divide their dimension."""

from __future__ import annotations

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _sdy

from xla_backend.importer.parsing import operations_of
from xla_backend.importer.scope import items
from xla_backend.importer.sharding.mesh import Meshes, per_value
from xla_backend.importer.sharding.values import rank_of, with_axes


def _even(attribute: ir.Attribute, value: ir.Value, meshes: Meshes) -> ir.Attribute:
    """The sharding with only as many axes of each dimension as divide it. An empty one has none."""
    if not rank_of(value):
        return attribute
    given = _sdy.TensorShardingAttr(attribute)
    sizes = {axis.name: axis.size for axis in map(_sdy.MeshAxisAttr, meshes.mesh(given.mesh_or_ref).axes)}
    dimensions = []
    for rest, dimension in zip(value.type.shape, given.dimension_shardings, strict=False):
        kept = []
        for axis in map(_sdy.AxisRefAttr, _sdy.DimensionShardingAttr(dimension).axes):
            size = (
                sizes[axis.name]
                if axis.sub_axis_info is None
                else _sdy.SubAxisInfoAttr(axis.sub_axis_info).size
            )
            if rest % size or not rest:
                break
            kept.append(axis)
            rest //= size
        dimensions.append(kept)
    return with_axes(given, dimensions)


def drop_uneven_axes(module: ir.Module, meshes: Meshes) -> None:
    """Shardy can pad shards, but not through every op. So an array stays whole along such an axis."""
    for operation in operations_of(module):
        attributes = operation.attributes
        if operation.name == "sdy.reshard":
            attributes["sharding"] = _even(attributes["sharding"], operation.results[0], meshes)
        for name, values in (
            ("sdy.sharding", operation.results),
            ("in_shardings", operation.operands),
            ("out_shardings", operation.results),
        ):
            if name in attributes and len(values):
                pairs = zip(per_value(attributes[name]), items(values), strict=True)
                attributes[name] = _sdy.TensorShardingPerValueAttr.get([_even(*x, meshes) for x in pairs])
