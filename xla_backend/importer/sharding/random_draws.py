"""Tells each `rng` which devices hold copies of its result, and so have to draw the same values.

Only the manual axes of a `shard_map` around the op make devices draw apart.
"""

from __future__ import annotations

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _sdy

from xla_backend.importer.bindings import functions_of
from xla_backend.importer.sharding.mesh import SEEDED_BY, Meshes, manual_axes, per_value
from xla_backend.support.errors import UnsupportedError

_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


def mark_random_draws(module: ir.Module, entry: ir.OpView, meshes: Meshes) -> None:
    functions = functions_of(module)
    visited: set[tuple[str, tuple[int, ...]]] = set()

    def visit(operation: ir.Operation, places: tuple[int, ...]) -> None:
        """Devices with equal `places` are at the same point along every manual axis."""
        if operation.name == "stablehlo.rng":
            _mark(operation, [places.index(place) for place in places])
        elif operation.name == "sdy.manual_computation":
            places = places_within(operation, places, meshes)
        elif operation.name in _CALLEES:
            name = operation.attributes[_CALLEES[operation.name]].value
            if (name, places) not in visited:
                visited.add((name, places))
                visit(functions[name].operation, places)
        for region in operation.regions:
            for block in region.blocks:
                for nested in block.operations:
                    visit(nested.operation, places)

    visit(entry.operation, (0,) * meshes.device_count)


def places_within(manual: ir.Operation, places: tuple[int, ...], meshes: Meshes) -> tuple[int, ...]:
    """The places inside a `shard_map`, whose manual axes set more devices apart."""
    shardings = [x for name in ("in_shardings", "out_shardings") for x in per_value(manual.attributes[name])]
    if not shardings:  # It has no mesh, and so no axes.
        return places
    mesh = _sdy.TensorShardingAttr(shardings[0]).mesh_or_ref
    indices = meshes.indices(mesh, manual_axes(manual))
    return tuple(place * len(places) + index for place, index in zip(places, indices, strict=True))


def _mark(draw: ir.Operation, sources: list[int]) -> None:
    attribute = ir.DenseI64ArrayAttr.get(sources)
    if SEEDED_BY in draw.attributes and draw.attributes[SEEDED_BY] != attribute:
        raise UnsupportedError(
            "one function with an rng is called under different manual axes: use jax.random"
        )
    draw.attributes[SEEDED_BY] = attribute
