"""Chooses which axes a nest's vectors run along, by an estimate of the instructions per element."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence

from codegen.simd.loops import AxisLoop
from codegen.targets.target import Target
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body, steering_indices, total_cost
from codegen.tensor.expression import Expression, Read
from codegen.tensor.index import Axis, Index, Place, compose, lane_axis, volume
from codegen.tensor.integers import ceil_divide


def _varying_part(index: Index, varying: Collection[Expression]) -> Index:
    """The terms that differ between lanes, given the nodes that do."""

    def varies(term: Index) -> bool:
        return any(axis.is_lane or axis.source in varying for axis in term.axes())

    return Index({atom: factor for atom, factor in index.terms.items() if varies(Index({atom: 1}))})


class Vectorizer:
    """Proposes and weighs vector loops for a body at a place. `width` lanes fill a register."""

    def __init__(self, body: Body, at: Place, target: Target, width: int | None = None) -> None:
        self.body = body
        self.at = at
        self.target = target
        self.costs = target.costs.simd
        self.width = width or body.natural_lanes(target)

    @functools.cached_property
    def _reads(self) -> list[tuple[Read, Index]]:
        return self.body.reads(self.at)

    def along(self, axis: Axis, registers: int = 1) -> AxisLoop:
        return AxisLoop(axis, min(axis.extent, registers * self.width), is_vector=True)

    def candidates(self, axes: Sequence[Axis], cut: Collection[Axis] = ()) -> Iterator[AxisLoop]:
        """Vector loops along each axis, and along trailing axes together if those are short and not `cut`."""
        if self.width == 1:
            return
        most_lanes = self.costs.most_value_registers * self.width
        for position in reversed(range(len(axes))):
            axis, inner = axes[position], tuple(axes[position + 1 :])
            yield self.along(axis)
            size = volume(inner)
            if inner and size < 2 * self.width and not any(axis in cut for axis in inner):
                step = 1
                while step * size % self.width and 2 * step * size <= most_lanes:
                    step *= 2
                if axis.extent * size <= most_lanes:
                    step = axis.extent
                yield AxisLoop(axis, min(axis.extent, step), is_vector=True, inner=inner)

    def _read_cost(self, part: Index, lanes: int) -> float:
        costs = self.costs
        offsets = lane_ops.lane_offsets(part)
        windows = offsets and lane_ops.covering_windows(offsets, self.width, self.target)
        if not offsets or not windows:
            return costs.gathered_lane_cost * lanes + costs.index_division_cost * len(list(part.divisions()))
        registers = ceil_divide(lanes, self.width)
        is_contiguous = offsets == list(range(offsets[0], offsets[0] + lanes))
        return registers if is_contiguous else costs.shuffled_access_cost * max(registers, len(windows))

    def element_cost(self, loop: AxisLoop, transposed: Collection[Expression] = ()) -> float:
        """The instructions for each point, if this is the innermost loop."""
        costs = self.costs
        trips = ceil_divide(loop.axis.extent, loop.step)
        place = compose(self.at, loop.place(Axis(trips).index * loop.step, lane_axis(loop.lanes)))
        registers = ceil_divide(loop.lanes, self.width)
        varying: set[Expression] = set()
        cost = 1.0
        for node, indices, operands in self.body.steps(place):
            parts = [_varying_part(index, varying) for index in indices]
            if not any(part.terms for part in parts) and varying.isdisjoint(operands):
                cost += node.cost if loop.lanes == 1 or trips == 1 else costs.invariant_cost
                continue
            varying.add(node)
            if node in transposed:
                cost += costs.transpose_cost * registers
            elif isinstance(node, Read):
                cost += self._read_cost(parts[0], loop.lanes)
            else:
                cost += node.cost * registers
        for offset in self.body.offsets(place):
            if offsets := lane_ops.lane_offsets(_varying_part(offset, varying)) if loop.lanes > 1 else [0]:
                runs = len(lane_ops.consecutive_runs(offsets))
                cost += max(registers, costs.shuffled_access_cost * (runs - 1) + 1)
            else:
                cost += costs.scattered_lane_cost * loop.lanes
        return cost * trips / (loop.axis.extent * volume(loop.inner))

    def is_contiguous(self, axis: Axis) -> bool:
        """Whether every access is constant or consecutive along the axis, and none steers another."""
        accesses = [*self.body.offsets(self.at), *(offset for _, offset in self._reads)]
        is_steered = any(index.stride(axis) != 0 for index in steering_indices(accesses, {}))
        return not is_steered and all(offset.stride(axis) in (0, 1) for offset in accesses)

    def transposed_reads(self, loop: AxisLoop, across: Axis) -> list[Read]:
        """The reads that leap along a loop, but `across` it take every element, or every other."""
        is_short = min(loop.axis.extent, across.extent) < self.costs.shortest_transposed_side
        if loop.inner or across is loop.axis or is_short:
            return []
        return [
            read
            for read, offset in self._reads
            if offset.stride(across) in (1, 2)
            and abs(offset.stride(loop.axis) or 0) > self.costs.most_value_registers
            and read.buffer.holds(offset)
            and not offset.sources()
        ]

    def widened(self, loop: AxisLoop, extra_cost: int = 0) -> AxisLoop:
        """The loop with several registers per value, where that hides latency and overhead.

        Strided reads stay narrow, since shuffles across registers cost more than they hide.
        """
        if loop.inner or any(abs(offset.stride(loop.axis) or 0) > 1 for _, offset in self._reads):
            return loop
        cost = self.body.cost(self.at) + extra_cost
        if cost <= self.target.vector_registers // self.costs.registers_per_widest_op:
            return self.along(loop.axis, self.costs.most_value_registers)
        registers = 2 if cost <= self.target.vector_registers else 1
        if self.math_functions > 1:
            registers = max(registers, self.interleaved_registers(cost * loop.axis.extent / loop.step))
        return self.along(loop.axis, registers) if registers > 1 else loop

    @functools.cached_property
    def math_functions(self) -> int:
        """How many of the body's ops are long chains of instructions."""
        return sum(node.cost >= self.costs.cheapest_interleaved_op for node, _, _ in self.body.steps(self.at))

    def interleaved_registers(self, work: float) -> int:
        """How many registers each value of a loop with this much work should span.

        A processor looks too little ahead to overlap the trips of a body with math functions or a hash.
        """
        costs = self.costs
        if work < costs.least_chained_work or self.target.saves_code:
            return 1
        is_long = work >= costs.least_interleaved_work
        if not is_long and self.math_functions < 2:
            return 1
        cost = total_cost(self.body.steps(self.at))
        if not self.math_functions and cost < costs.shortest_interleaved_body:
            return 1
        registers = costs.most_value_registers
        budget = costs.interleaving_budget if is_long else costs.chaining_budget
        while registers > 1 and registers * cost > budget:
            registers //= 2
        return registers
