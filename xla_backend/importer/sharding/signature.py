"""The shardings of a program's parameters and results, once Shardy has propagated them."""

from __future__ import annotations

import itertools

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _sdy

from xla_backend.importer.bindings import functions_of, items
from xla_backend.importer.sharding.mesh import Meshes, declared_shardings
from xla_backend.importer.sharding.values import with_axes
from xla_backend.importer.types import read_shape


def _is_whole_axis(axis: ir.Attribute) -> bool:
    return _sdy.AxisRefAttr(axis).sub_axis_info is None


def _without_parts_of_axes(entry: ir.DictAttr) -> ir.DictAttr:
    attributes = {named.name: named.attr for named in items(entry)}
    if "sdy.sharding" in attributes:
        given = _sdy.TensorShardingAttr(attributes["sdy.sharding"])
        dimensions = map(_sdy.DimensionShardingAttr, given.dimension_shardings)
        kept = [list(itertools.takewhile(_is_whole_axis, x.axes)) for x in dimensions]
        attributes["sdy.sharding"] = with_axes(given, kept)
    return ir.DictAttr.get(attributes)


def settle_signature(module: ir.Module, meshes: Meshes) -> list[list[bytes]]:
    """The shardings of the parameters and of the results, cut down to whole axes, as JAX requires."""
    function = functions_of(module)["main"]
    signature = []
    for kind, types in (("arg_attrs", function.type.inputs), ("res_attrs", function.type.results)):
        if kind in function.attributes:
            entries = items(function.attributes[kind])
            function.attributes[kind] = ir.ArrayAttr.get(list(map(_without_parts_of_axes, entries)))
        pairs = zip(declared_shardings(function, kind), types, strict=True)
        signature.append([meshes.read(known, read_shape(type).rank).serialize() for known, type in pairs])
    return signature
