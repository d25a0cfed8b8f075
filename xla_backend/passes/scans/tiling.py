"""Cuts a loop along its batch into tiles, each of which one thread takes through all the trips.

The threads then meet once and not after every kernel, and the work that is too small to share is shared too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from codegen.targets.costs.passes import PassCosts
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.cost_analysis import flops_of
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.lowering.elementwise import elementwise_cost
from xla_backend.passes.scans.batch_axes import Array, Batch, array_of, batches_of, shape_of
from xla_backend.passes.trip_counting import trip_count

_FREE = frozenset(
    {"broadcast_in_dim", "case", "constant", "get_tuple_element", "iota", "parameter", "reshape", "while"}
)
_BARRED = opcodes.OPAQUE_CALLS | {"call", "tiled_call"}


class _Op(NamedTuple):
    """An op somewhere in a loop, its work for one run, and how often it runs."""

    instruction: Instruction
    work: int
    runs: int


def _work(op: Instruction) -> int:
    """About how many operations on elements it takes."""
    if op.opcode in opcodes.ELEMENTWISE:
        return elementwise_cost(op) * op.shape.element_count
    if op.opcode in ("dynamic_update_slice", "scatter"):
        return traits.new_values(op).shape.element_count
    sized = op if op.opcode in opcodes.MOVEMENT else op.operands[0]
    return flops_of(op) // 2 or sized.shape.element_count


def _ops_in(op: Instruction, runs: int = 1) -> Iterator[_Op]:
    """Every branch counts, and so does one trip of a loop that may take any number."""
    if op.opcode not in _FREE:
        yield _Op(op, _work(op), runs)
    elif op.computations:
        runs *= (op.opcode == "while" and trip_count(op)) or 1
        for computation in op.computations:
            for x in computation.instructions:
                yield from _ops_in(x, runs)


def _tile_count(loop: Instruction, batch: Batch, work: list[_Op], costs: PassCosts, cache_bytes: int) -> int:
    """How many tiles to cut the loop into: a power of two, which is one if cutting does not pay."""
    shared = [x for x in work if (x.instruction, 0) in batch]
    shared_work = sum(x.work * x.runs for x in shared)
    repeated_work = sum(x.work * x.runs for x in work) - shared_work
    copied = sum(shape_of(x).element_count for x in batch if x[0] is loop or x[0] in loop.operands)
    weights = {x for op in shared for x in op.instruction.operands if array_of(x) not in batch}
    if shared_work < max(costs.fewest_tiled_loop_work, costs.tile_copy_work * copied):
        return 1
    if sum(x.shape.byte_size for x in weights if x.opcode != "broadcast_in_dim") > cache_bytes:
        return 1
    elements = sum(min(x.work, x.instruction.result_shapes[0].element_count) * x.runs for x in shared)
    rows = math.gcd(*(shape_of(array).dimensions[axis] for array, axis in batch.items()))
    most = min(
        costs.most_loop_tiles,
        rows // costs.fewest_loop_tile_rows,
        elements // sum(x.runs for x in shared) // costs.fewest_loop_tile_elements,
        int(costs.most_repeated_share * shared_work / max(repeated_work, 1)),
    )
    count = math.gcd(rows, 1 << max(most, 1).bit_length() - 1)
    return count if max(x.work for x in shared) <= count * costs.most_tiled_op_work else 1


class _Cutter:
    """Makes the ops of one of `count` tiles of a batch."""

    def __init__(self, batch: Batch, count: int) -> None:
        self.batch = batch
        self.count = count
        self.computation = functools.cache(self._computation)

    def _sizes(self, array: Array, sizes: tuple[int, ...]) -> tuple[int, ...]:
        cut = self.batch.get(array)
        return tuple(size // self.count if axis == cut else size for axis, size in enumerate(sizes))

    def shape(self, array: Array) -> Shape:
        shape = shape_of(array)
        return Shape(shape.element_type, self._sizes(array, shape.dimensions))

    def op(self, op: Instruction, operands: list[Instruction]) -> Instruction:
        if op.opcode == "get_tuple_element":
            return op.changed(self.shape(array_of(op)), operands)
        shapes = [self.shape((op, number)) for number in range(len(op.result_shapes))]
        op_on_tile = op.changed(Shape.tuple_of(shapes) if op.shape.is_tuple else shapes[0], operands)
        if op.opcode in ("case", "while"):
            op_on_tile = op_on_tile.changed(computations=list(map(self.computation, op.computations)))
            # A profile cannot count the trips within a tile.
            trips = trip_count(op_on_tile) if op.opcode == "while" else None
            return op_on_tile if trips is None else op_on_tile.changed(trip_count=trips)
        if name := {"gather": "slice_sizes", "slice": "limit_indices"}.get(op.opcode):
            bounds: dict[str, Any] = {name: tuple(map(min, op.attributes[name], operands[0].dimensions))}
            return op_on_tile.changed(**bounds)
        return op_on_tile

    def _computation(self, computation: Computation) -> Computation:
        copies: dict[Instruction, Instruction] = {}
        for x in computation.instructions:
            copies[x] = self.op(x, [copies[operand] for operand in x.operands])
        parameters, results = (
            [copies[x] for x in xs] for xs in (computation.parameters, computation.results)
        )
        return Computation(parameters, results, copies.values())

    def split(self, whole: Instruction, array: Array) -> Instruction:
        """An operand with its tiles one after another."""
        axis = self.batch.get(array)
        if axis is None:
            return whole
        sizes = self.shape(array).dimensions
        tiles = ops.reshape(whole, [*sizes[:axis], self.count, *sizes[axis:]])
        return ops.transpose(tiles, [axis, *range(axis), *range(axis + 1, tiles.rank)])

    def joined(self, tiles: Instruction, array: Array) -> Instruction:
        """A result, from its tiles. Outside the batch they are all the same."""
        axis = self.batch.get(array)
        if axis is None:
            whole = ops.slice_in_dimension(tiles, 0, 0, 1)
        else:
            whole = ops.transpose(tiles, [*range(1, axis + 1), 0, *range(axis + 1, tiles.rank)])
        return ops.reshape(whole, shape_of(array).dimensions)


def _in_tiles(loop: Instruction, closed: Instruction, cutter: _Cutter) -> Instruction:
    """The loop's results from a tiled call. `closed` is the same loop on parameters.

    An empty array or a token has no pieces, and so does not pass through the call.
    """
    operands, parameters, inside = [], [], []
    for operand, stand_in in zip(loop.operands, closed.operands, strict=True):
        shape = cutter.shape((stand_in, 0))
        if not shape.element_count:
            inside.append(ops.constant(np.empty(shape.dimensions), shape.element_type).changed(shape))
        elif (number := traits.splat_value(operand)) is not None:
            inside.append(ops.full(shape, number))
        else:
            operands.append(cutter.split(operand, (stand_in, 0)))
            parameters.append(ops.parameter(shape))
            inside.append(parameters[-1])
    finals = {n: x for n, x in enumerate(ops.unpack(cutter.op(closed, inside))) if x.shape.element_count}
    body = Computation(parameters, finals.values())
    tiles = ops.unpack(ops.tiled_call(body, cutter.count, operands, [1] * len(operands)))
    results = list(loop.operands[: len(loop.result_shapes)])
    for number, tile in zip(finals, tiles, strict=True):
        results[number] = cutter.joined(tile, (closed, number))
    return ops.make_tuple(results)


def tile_loop(loop: Instruction, costs: PassCosts, cache_bytes: int) -> Instruction | None:
    """What stands for the loop in tiles, or None if it has no batch that is worth cutting."""
    if not trip_count(loop) or any(x.has_any(_BARRED) for x in loop.computations):
        return None
    work = list(_ops_in(loop))
    if sum(x.work * x.runs for x in work) < costs.fewest_tiled_loop_work:
        return None
    closed = loop.with_operands([ops.parameter(x.shape) for x in loop.operands])
    cutters = [_Cutter(x, _tile_count(closed, x, work, costs, cache_bytes)) for x in batches_of(closed)]
    best = max(cutters, key=lambda cutter: cutter.count, default=None)
    return _in_tiles(loop, closed, best) if best and best.count > 1 else None
