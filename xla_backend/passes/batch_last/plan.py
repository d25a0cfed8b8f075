"""Finds the batch axis of each array, and keeps the groups of arrays that gain from having it last."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import opcodes, traits
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.passes.batch_last import SHUFFLING, row_length
from xla_backend.passes.scans.batch_axes import TIES
from xla_backend.passes.trip_counting import trip_count


def is_batch_of_products(op: Instruction, axis: int) -> bool:
    return op.opcode == "dot_general" and axis < len(op.attributes.lhs_batching_dimensions)


def _term_count(dot: Instruction) -> int:
    depth = math.prod(dot.operands[0].dimensions[axis] for axis in dot.attributes.lhs_contracting_dimensions)
    return dot.shape.element_count * depth


def _element_count(dot: Instruction) -> int:
    return sum(x.shape.element_count for x in (dot, *dot.operands))


def operand_axes(op: Instruction, axis: int, costs: PassCosts) -> list[int | None] | None:
    """The axis of each operand that moves with one of the result, if the op should run with that last."""
    if op.opcode == "iota":
        return []
    if op.opcode == "get_tuple_element":
        return [axis] if op.operands[0].opcode in _WITH_ALIKE_RESULTS else None
    if op.opcode not in _MOVABLE:
        return None
    if is_batch_of_products(op, axis) and _term_count(op) > costs.most_lane_terms * _element_count(op):
        return None
    size = op.result_dimensions[axis]
    axes = [moving.get(axis) for moving in TIES[op.opcode](op)]
    sizes = {x.dimensions[moving] for x, moving in zip(op.operands, axes, strict=True) if moving is not None}
    return axes if sizes == {size} or (op.opcode == "broadcast_in_dim" and not sizes) else None


_MOVABLE = opcodes.ELEMENTWISE | SHUFFLING | {"cumulative", "dynamic_update_slice", "reshape"}
"""The ops that work with their axes in any order. A sort and a Fourier transform do not."""
_WITH_ALIKE_RESULTS = frozenset({"cumulative", "reduce", "scatter"})


class _Planner:
    """Follows a batch from the arguments on. Arrays that one op ties together form a group."""

    def __init__(self, size: int, costs: PassCosts) -> None:
        self.size = size
        self.costs = costs
        self.axes: dict[Instruction, int] = {}
        self.parents: dict[Instruction, Instruction] = {}
        self.gains: collections.Counter[Instruction] = collections.Counter()
        self.restored: set[Instruction] = set()

    def group(self, x: Instruction) -> Instruction:
        while (parent := self.parents.get(x, x)) is not x:
            self.parents[x] = x = self.parents.get(parent, parent)
        return x

    def _tie(self, x: Instruction, source: Instruction) -> None:
        self.parents[self.group(x)] = self.group(source)

    def _is_last(self, x: Instruction) -> bool:
        return math.prod(x.result_dimensions[self.axes[x] + 1 :]) == 1

    def _transposes(self, x: Instruction, runs: int) -> None:
        """Counts the cost of bringing an array into its new order, or back."""
        if x in self.axes and not self._is_last(x) and traits.splat_value(x) is None:
            self.gains[x] -= int(runs * x.result_shapes[0].element_count * self.costs.transposed_element_work)

    def _restore(self, x: Instruction, runs: int) -> None:
        if x not in self.restored:
            self.restored.add(x)
            self._transposes(x, runs)

    def _pass_on(self, source: Instruction, to: Instruction, runs: int) -> None:
        """For a value that enters or leaves a loop or a branch."""
        if source in self.axes and self.axes.setdefault(to, self.axes[source]) == self.axes[source]:
            self._tie(to, source)
        else:
            self._restore(source, runs)
            self._transposes(to, runs)

    def _seed(self, x: Instruction, runs: int) -> None:
        """For an array that arrives in its own order."""
        if not x.shape.is_tuple and self.size in x.dimensions and not x.element_type.is_complex:
            self.axes[x] = x.dimensions.index(self.size)
            self._transposes(x, runs)

    def visit_whole(self, computation: Computation, runs: int) -> None:
        """For a computation whose parameters and results keep their order."""
        for parameter in computation.parameters:
            self._seed(parameter, runs)
        self._visit(computation, runs)
        for result in computation.results:
            self._restore(result, runs)

    def _visit(self, computation: Computation, runs: int) -> None:
        for x in computation.instructions[len(computation.parameters) :]:
            call = x.operands[0] if x.opcode == "get_tuple_element" else x
            if call.opcode not in ("case", "while"):
                self._visit_op(x, runs)
            elif call is x:
                self._visit_control_flow(x, runs)
            elif (source := leaving(call)[x.attributes.index]) in self.axes:
                self._pass_on(source, x, runs)

    def _visit_control_flow(self, op: Instruction, runs: int) -> None:
        is_loop = op.opcode == "while"
        inner_runs = runs * ((trip_count(op) or self.costs.assumed_layout_trips) if is_loop else 1)
        for computation in op.computations[::-1]:
            for operand, parameter in zip(op.operands[not is_loop :], computation.parameters, strict=True):
                self._pass_on(operand, parameter, runs)
            self._visit(computation, inner_runs)
        for computation in op.computations[is_loop:]:
            for result, place in zip(computation.results, leaving(op), strict=False):
                if place in self.axes:
                    self._pass_on(result, place, inner_runs)
                else:
                    self._restore(result, inner_runs)

    def _visit_op(self, x: Instruction, runs: int) -> None:
        if x.opcode == "tiled_call":
            self.visit_whole(x.computations[0], runs * x.attributes.count)
        axis, sources = self._followed(x)
        for operand, source in zip(x.operands, sources or [None] * len(x.operands), strict=True):
            if source is not None and self.axes.get(operand) == source:
                self._tie(x, operand)
            else:
                self._restore(operand, runs)
        if sources is None:
            self._seed(x, runs)
        else:
            self.axes[x] = axis
            self.gains[x] += int(runs * self._gain(x, sources))

    def _followed(self, x: Instruction) -> tuple[int, list[int | None] | None]:
        """An op's batch axis and those of its operands, by the first that has one."""
        if x.opcode in opcodes.CONTROL_FLOW or not x.result_shapes or self.size not in x.result_dimensions:
            return 0, None
        if x.element_type.is_complex:
            return 0, None
        axes = (axis for axis, size in enumerate(x.result_dimensions) if size == self.size)
        choices = [
            (axis, sources) for axis in axes if (sources := operand_axes(x, axis, self.costs)) is not None
        ]

        def mismatches(choice: tuple[int, Sequence[int | None]]) -> list[bool]:
            return [
                self.axes.get(operand) != source
                for operand, source in zip(x.operands, choice[1], strict=True)
            ]

        return min(choices, key=mismatches, default=(0, None))

    def _gain(self, x: Instruction, sources: Sequence[int | None]) -> float:
        """About how many instructions the op spares."""
        costs = self.costs
        if x.opcode not in SHUFFLING or not x.operands[0].rank:
            return 0
        if x.opcode == "dot_general":
            is_slow = (
                min(x.operands[0].dimensions[-1], x.operands[1].dimensions[-1]) < costs.shortest_plain_row
            )
            gain = (
                _element_count(x) * costs.shuffled_element_work * is_slow
                - _term_count(x) * costs.lane_term_work
            )
            return gain if is_batch_of_products(x, self.axes[x]) else 0
        array = {"reduce": x.operands[0], "scatter": x.operands[-1]}.get(x.opcode, x)
        is_short = row_length(x) < costs.shortest_plain_row and row_length(x) % costs.vector_lanes
        if self._is_last(x) and all(y not in self.axes or self._is_last(y) for y in x.operands):
            return 0
        if x.opcode not in ("gather", "scatter"):
            return array.shape.element_count * costs.shuffled_element_work if is_short else 0
        # Indices that all problems share pick whole vectors, and others single elements.
        number = 1 if x.opcode == "gather" else len(x.operands) // 2
        indices, source = x.operands[number], sources[number]
        is_broadcast = indices.opcode == "broadcast_in_dim"
        is_shared = source is None or (is_broadcast and source not in indices.attributes.broadcast_dimensions)
        before = costs.picked_element_work / min(row_length(x), costs.vector_lanes)
        after = costs.picked_element_work / (costs.vector_lanes if is_shared else 1)
        return array.shape.element_count * (before - after)


def leaving(op: Instruction) -> Sequence[Instruction]:
    """The values inside a loop or branch whose order its results have."""
    last = op.computations[-1]
    return last.parameters[: len(last.results)] if op.opcode == "while" else last.results


def batch_axes(entry: Computation, size: int, costs: PassCosts) -> dict[Instruction, int]:
    """For each value that is better with an axis of this size last, that axis."""
    planner = _Planner(size, costs)
    planner.visit_whole(entry, 1)
    gains: collections.Counter[Instruction] = collections.Counter()
    losses: collections.Counter[Instruction] = collections.Counter()
    for x, gain in planner.gains.items():
        (gains if gain > 0 else losses)[planner.group(x)] += abs(gain)
    worthwhile = {group for group, gain in gains.items() if gain > costs.least_layout_gain * losses[group]}
    return {x: axis for x, axis in planner.axes.items() if planner.group(x) in worthwhile}
