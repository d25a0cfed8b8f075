"""Checks, once Shardy has put in its reshards, that each op has the shards that its guarded rule allows.

The last of Shardy's passes only shrinks the types, so a missing reshard could give a wrong value.
"""

from __future__ import annotations

from jaxlib.mlir import ir

from xla_backend.importer.bindings import items, operations_of
from xla_backend.importer.sharding.factors import RULE, arrays_of, factors_of, rule_of
from xla_backend.importer.sharding.mesh import Axes, Meshes
from xla_backend.importer.sharding.values import read_sharding
from xla_backend.support.errors import UnsupportedError


def _splits(operation: ir.Operation, meshes: Meshes) -> dict[int, Axes] | None:
    """The axes of each factor that is split, or None unless that is a whole dimension, split alike in all."""
    rule = rule_of(operation)
    sizes = rule.factor_sizes
    seen: set[tuple[int, Axes]] = set()
    for value, array in zip(arrays_of(operation), factors_of(rule), strict=True):
        if not array:
            continue
        pairs = zip(array, read_sharding(value, meshes).dimensions, value.type.shape, strict=True)
        for factors, axes, size in pairs:
            if axes and [sizes[x] for x in factors] != [size]:
                return None
            seen.update((x, axes) for x in factors)
    splits = dict(seen)
    return {x: axes for x, axes in splits.items() if axes} if len(splits) == len(seen) else None


def _is_sound(operation: ir.Operation, meshes: Meshes) -> bool:
    """Whether the op's shards are ones that its rule allows, and any partial sums are then added up."""
    splits = _splits(operation, meshes)
    rule = rule_of(operation)
    if splits is None or splits.keys() & rule.need_replication_factors:
        return False
    if splits.keys() & rule.reduction_factors:
        return all(use.owner.operation.name == "sdy.all_reduce" for use in operation.result.uses)
    return True


def check_splits(module: ir.Module, meshes: Meshes) -> None:
    """Refuse a module that is split unsoundly. A reshape's dimensions do not correspond: see `repairs`."""
    for operation in operations_of(module):
        if any(read_sharding(value, meshes).unreduced for value in items(operation.results)):
            # Any op would be applied to each term, linear or not.
            raise UnsupportedError("the program has unreduced axes")
        has_rule = RULE in operation.attributes and operation.name != "stablehlo.reshape"
        if has_rule and not _is_sound(operation, meshes):
            raise UnsupportedError(f"its passes split {operation.name} in a way that its rule forbids")
