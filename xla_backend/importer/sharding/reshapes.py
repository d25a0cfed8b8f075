"""Repairs the reshapes that Shardy leaves with different elements on a device before and after."""

from __future__ import annotations

import math

from jaxlib.mlir import ir

from xla_backend.importer.parsing import operations_of
from xla_backend.importer.sharding.mesh import Meshes, Sharding
from xla_backend.importer.sharding.values import read_sharding, run_on_whole_arrays


def _holdings(sharding: Sharding, sizes: list[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Where each device's shard starts in the flat array, and the counts and strides that walk it."""
    starts = [0] * len(sharding.positions)
    walk: list[tuple[int, int]] = []
    for dimension, axes in enumerate(sharding.dimensions):
        count = sizes[dimension] // math.prod(axis.size for axis in axes)
        stride = math.prod(sizes[dimension + 1 :])
        starts = [
            start + index * count * stride
            for start, index in zip(starts, sharding.indices(axes), strict=True)
        ]
        if walk and walk[-1][1] == count * stride:
            count *= walk.pop()[0]
        walk += [(count, stride)] if count > 1 else []
    return starts, walk


def repair_reshapes(module: ir.Module, meshes: Meshes) -> None:
    """For a module whose reshards are explicit."""
    for operation in operations_of(module):
        if operation.name != "stablehlo.reshape" or 0 in operation.result.type.shape:
            continue
        before, after = (
            _holdings(read_sharding(value, meshes), value.type.shape)
            for value in (operation.operands[0], operation.result)
        )
        if before != after:
            run_on_whole_arrays(operation)
