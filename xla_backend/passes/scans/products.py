"""Makes the thin products of a scan once for all trips, where no later trip waits for them.

An input's product with weights is made before the loop, and an output's after it. So is a sum of products
over the trips, as in the gradient of those weights. The loop then stacks the factors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from codegen.targets.costs.passes import PassCosts
from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.attributes import dot_sides
from xla_backend.hlo.cost_analysis import flops_of
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.loop_invariant_motion import invariants
from xla_backend.passes.scans.rows import Scan, base_of, rearranged_like, rearranges
from xla_backend.passes.trip_counting import trip_count

StackOf = Callable[[Instruction], Instruction]
"""Gives the stack of a value of the body, outside the loop."""


def _stacked_dot(dot: Instruction, operands: Sequence[Instruction]) -> Instruction:
    """The product, of operands that may have one more dimension in front. If both do, it is summed over."""
    shifts = [new.rank - old.rank for new, old in zip(operands, dot.operands, strict=True)]
    pairs = list(zip(dot_sides(dot), shifts, strict=True))
    summed = [0] if all(shifts) else []
    contracting = [summed + [axis + shift for axis in side.contracting] for side, shift in pairs]
    batching = [[axis + shift for axis in side.batching] for side, shift in pairs]
    product = ops.dot_general(
        operands[0],
        operands[1],
        (contracting[0], contracting[1]),
        (batching[0], batching[1]),
        dot.element_type,
        dot.attributes.precision,
    )
    if summed:
        return product
    left = pairs[0][0]
    trips = len(left.batching) + (0 if shifts[0] else len(left.free))
    return ops.transpose(product, [trips, *(axis for axis in range(product.rank) if axis != trips)])


def _in_direction(stack: Instruction, is_same: bool) -> Instruction:
    return stack if is_same else ops.reverse(stack, [0])


class _Sink(NamedTuple):
    """A carry that is made after the loop, from the stacks of some `factors`."""

    factors: Sequence[Instruction]
    build: Callable[[StackOf, int], Instruction]
    """It takes the stacks and their direction."""


class _Gatherer:
    """Finds and moves the products of one scan. The stacks that it adds may take `room` more bytes."""

    def __init__(self, scan: Scan, costs: PassCosts, room: int) -> None:
        self.scan = scan
        self.costs = costs
        self.room = room
        self.invariant = invariants(scan.body)

    def _affords(self, values: Sequence[Instruction]) -> bool:
        byte_count = self.scan.trips * sum(x.shape.byte_size for x in values)
        if byte_count > self.room:
            return False
        self.room -= byte_count
        return True

    def _varying(self, dot: Instruction) -> list[Instruction]:
        """The operands of a thin product that differ between trips; none for any other op."""
        if dot.opcode != "dot_general" or flops_of(dot) < 2 * self.costs.fewest_gathered_terms:
            return []
        sides = [x for x in zip(dot.operands, dot_sides(dot), strict=True) if x[0] not in self.invariant]
        for operand, side in sides:
            axes = side.contracting if len(sides) == 2 else side.free
            if math.prod(operand.dimensions[axis] for axis in axes) > self.costs.most_thin_trip_rows:
                return []
        if len(sides) == 1:
            # Narrow weights stay in the first cache, and the stacks of the rows would not.
            rows = sides[0][0].shape.element_count + dot.shape.element_count
            weights = sum(x.shape.element_count for x in dot.operands if x in self.invariant)
            if rows > self.costs.most_stacked_per_weight * weights:
                return []
        return [operand for operand, _ in sides]

    def _for_all_trips(self, dot: Instruction, stack_of: StackOf) -> Instruction:
        operands = [self.scan.before_loop(x) if x in self.invariant else stack_of(x) for x in dot.operands]
        return _stacked_dot(dot, operands)

    def _input_stack(self, value: Instruction) -> Instruction:
        row = base_of(value)
        return rearranged_like(value, ops.reshape(self.scan.operand_of[row.operands[0]], self._stacked(row)))

    def _stacked(self, value: Instruction) -> list[int]:
        return [self.scan.trips, *value.dimensions]

    # Before the loop

    def hoisted(self) -> Instruction:
        """The loop, with the products of its inputs as further inputs."""
        scan = self.scan
        added, replaced = [], {}
        for dot in scan.body.instructions:
            rows = list(map(base_of, self._varying(dot)))
            if len(rows) == 1 and scan.read_direction(rows[0]) and self._affords([dot]):
                stack = self._for_all_trips(dot, self._input_stack)
                parameter = ops.parameter(stack.shape)
                starts: list[Instruction | int] = [traits.start_operands(rows[0])[0], *[0] * dot.rank]
                row = ops.dynamic_slice(parameter, starts, [1, *dot.dimensions])
                replaced[dot] = ops.reshape(row, dot.dimensions)
                added.append((stack, parameter))
        return scan.rebuilt(range(len(scan.carries)), (), added, replaced) if added else scan.loop

    # After the loop

    def _has_one_use(self, value: Instruction) -> bool:
        return len(self.scan.users[value]) == 1 and value not in self.scan.body.results

    def _output(self, number: int) -> _Sink | None:
        output = self.scan.stack(number)
        if output is None or (direction := self.scan.direction_of(output.slot)) is None:
            return None
        dot = row = output.value
        while rearranges(dot) and self._has_one_use(dot):
            dot = dot.operands[0]
        factors = self._varying(dot)
        if len(factors) != 1 or not self._has_one_use(dot):
            return None

        def build(stack_of: StackOf, stacked_direction: int) -> Instruction:
            stack = rearranged_like(row, self._for_all_trips(dot, stack_of))
            stack = ops.reshape(stack, self.scan.carries[number].dimensions)
            return _in_direction(stack, direction == stacked_direction)

        return _Sink(factors, build)

    def _terms(self, number: int) -> list[Instruction]:
        """What a carry adds to itself, if that is all that it does. Narrow floats round on every trip."""
        carry, result = self.scan.carries[number], self.scan.body.results[number]
        type = carry.element_type
        if result.opcode != "add" or not type.is_float or type.bits < 32 or not self.scan.is_private(number):
            return []
        terms, pending = [], list(result.operands)
        for value in pending:
            if value.opcode == "add" and self._has_one_use(value) and len(set(value.operands)) == 2:
                pending += value.operands
            else:
                terms.append(value)
        return [x for x in terms if x is not carry] if terms.count(carry) == 1 else []

    def _linear_chain(self, term: Instruction) -> list[Instruction]:
        """A term, what it is a sum or a rearrangement of, and so on."""
        chain = [term]
        while self._has_one_use(chain[-1]) and _is_linear(chain[-1]):
            chain.append(chain[-1].operands[0])
        return chain

    def _sum(self, number: int, stacked: dict[Instruction, None]) -> _Sink | None:
        """A sum of products, or of values that are `stacked` anyway, as a bias's gradient is."""
        chains = list(map(self._linear_chain, self._terms(number)))
        factors = []
        for *_, last in chains:
            if len(operands := self._varying(last)) == 2 and self._has_one_use(last):
                factors += operands
            elif base_of(last) not in stacked:
                return None

        def build(stack_of: StackOf, _: int) -> Instruction:
            total = self.scan.loop.operands[number]
            for *steps, last in chains:
                if base_of(last) in stacked:
                    term = ops.reduce_with("add", stack_of(last), 0, [0])
                else:
                    term = self._for_all_trips(last, stack_of)
                for step in reversed(steps):
                    term = step.with_operands([term, *map(self.scan.before_loop, step.operands[1:])])
                total = ops.elementwise("add", total, term)
            return total

        return _Sink(factors, build) if chains else None

    def _sinks(self) -> tuple[dict[int, _Sink], dict[Instruction, None]]:
        """The carries that leave the loop, by number, and the values that it must stack for them."""
        sinks: dict[int, _Sink] = {}
        stacked: dict[Instruction, None] = {}
        # The second round finds the sums of what the first has stacked.
        for number in 2 * list(range(len(self.scan.carries))):
            sink = None if number in sinks else self._output(number) or self._sum(number, stacked)
            if sink:
                bases = dict.fromkeys(map(base_of, sink.factors))
                new = [x for x in bases if x not in stacked and not self.scan.read_direction(x)]
                if self._affords(new):
                    sinks[number] = sink
                    stacked |= dict.fromkeys(new)
        return sinks, stacked

    def sunk(self) -> Instruction:
        """The loop's results, with the products that no trip needs made after it."""
        scan = self.scan
        sinks, stacked = self._sinks()
        reads = (base_of(x) for sink in sinks.values() for x in sink.factors)
        indices = [traits.start_operands(x)[0] for x in reads if scan.read_direction(x)]
        index = next(iter(indices), scan.counter)
        direction = scan.direction_of(index) if sinks else None
        if direction is None:
            return scan.loop
        added = []
        for value in stacked:
            stack = ops.parameter(Shape(value.element_type, tuple(self._stacked(value))))
            row = ops.reshape(value, [1, *value.dimensions])
            following = ops.dynamic_update_slice(stack, row, [index, *[0] * value.rank])
            added.append((ops.full(stack.shape, 0), stack, following))
        kept = [number for number in range(len(scan.carries)) if number not in sinks]
        finals = ops.unpack(scan.rebuilt(kept, added))
        stacks = dict(zip(stacked, finals[len(kept) :], strict=True))

        def stack_of(value: Instruction) -> Instruction:
            base = base_of(value)
            if base in stacks:
                return rearranged_like(value, stacks[base])
            return _in_direction(self._input_stack(value), scan.read_direction(base) == direction)

        results = dict(zip(kept, finals, strict=False))
        results |= {number: sink.build(stack_of, direction) for number, sink in sinks.items()}
        return ops.make_tuple([results[number] for number in range(len(results))])


def _is_linear(value: Instruction) -> bool:
    """Whether an op only moves elements, or is a reduction that adds them from zero, or its one result."""
    if rearranges(value):
        return value.opcode != "convert"
    reduce = value.operands[0] if value.opcode == "get_tuple_element" else value
    if reduce.opcode != "reduce" or len(reduce.operands) != 2 or traits.splat_value(reduce.operands[1]) != 0:
        return False
    return [x.opcode for x in traits.monoids(reduce.computations[0]) or ()] == ["add"]


def gather_products(loop: Instruction, costs: PassCosts) -> Instruction | None:
    """What stands for the loop once its products have left it, or None if none can."""
    trips = trip_count(loop)
    if trips is None or trips < costs.fewest_gathered_trips:
        return None
    scan = Scan(loop, trips)
    room = max(costs.negligible_stack_bytes, costs.stack_growth * scan.stack_bytes())
    gatherer = _Gatherer(scan, costs, room)
    if (hoisted := gatherer.hoisted()) is not loop:
        gatherer = _Gatherer(Scan(hoisted, trips), costs, gatherer.room)
    result = gatherer.sunk()
    return None if result is loop else result
