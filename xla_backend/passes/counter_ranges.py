"""Spares the indices in a loop the tests that its counters' ranges make needless.

JAX wraps every negative index around, and every access clamps its index at both ends. In a loop of tiny steps
that is most of the work. A wrap that cannot apply is dropped. An index that cannot be negative becomes
unsigned, so that one clamp is enough, and tells its `highest` value, so that it may need none.
"""

from __future__ import annotations

import functools

from transfer.element_type import ELEMENT_TYPES, Kind
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.integer_ranges import Range, limits_of, range_of
from xla_backend.hlo.ir import Computation, Instruction, Module
from xla_backend.hlo.rewrite import substitute
from xla_backend.passes.base import HloPass, with_entry
from xla_backend.passes.trip_counting import trip_count

_Ranges = tuple[Range | None, ...]


def _step(body: Computation, carry: int) -> int | None:
    """The constant that each trip adds to a carry."""
    following = body.results[carry]
    if following.opcode != "add" or following.operands[0] is not body.parameters[carry]:
        return None
    step = traits.splat_value(following.operands[1])
    return None if step is None else int(step)


def _highest_tested(loop: Instruction, carry: int, operands: _Ranges) -> int | None:
    """The most that a carry can be in the body, if the condition is that it lies below something."""
    condition, body = loop.computations
    (test,) = condition.results
    is_below = test.opcode == "compare" and test.attributes.comparison_direction == "LT"
    if not is_below or test.operands[0] is not condition.parameters[carry]:
        return None
    bound = test.operands[1]
    invariants = dict(list(zip(condition.parameters, operands, strict=True))[len(body.results) :])
    known = range_of(bound, ()) if bound.opcode == "constant" else invariants.get(bound)
    known = known or limits_of(bound.element_type)
    return known and known.high - 1


def _counter(loop: Instruction, carry: int, operands: _Ranges) -> Range | None:
    """The range of a carry at the start of any trip, if it counts and never wraps."""
    start, element_type = operands[carry], loop.operands[carry].element_type
    limits = limits_of(element_type)
    if start is None or limits is None or (step := _step(loop.computations[1], carry)) is None:
        return None
    if step > 0 and (highest := _highest_tested(loop, carry, operands)) is not None:
        return Range(start.low, max(start.low, highest)) if highest + step <= limits.high else None
    trips = trip_count(loop)
    if not trips:
        return None
    distance = (trips - 1) * step
    reached = Range(start.low + min(distance, 0), start.high + max(distance, 0))
    return reached if limits.low <= reached.low and reached.high <= limits.high else None


def _index_operands(access: Instruction) -> range:
    """The numbers of the operands that say where a few elements are read or written."""
    opcode, count = access.opcode, len(access.operands)
    if opcode in ("dynamic_slice", "dynamic_update_slice"):
        window = access if opcode == "dynamic_slice" else traits.new_values(access)
        return range(count - access.rank, count) if traits.is_small(window) else range(0)
    if opcode in ("gather", "scatter") and traits.is_small(
        access if opcode == "gather" else traits.new_values(access)
    ):
        return range(count // 2, count // 2 + 1)
    return range(0)


class _Simplifier:
    def __init__(self) -> None:
        self.visit = functools.cache(self._visit)

    def _nested(self, x: Instruction, operands: _Ranges) -> tuple[Computation, ...]:
        if x.opcode == "case":
            return tuple(self.visit(branch, operands[1:]) for branch in x.computations)
        if x.opcode != "while":  # All calls of a computation go on sharing it.
            return tuple(self.visit(body, (None,) * len(body.parameters)) for body in x.computations)
        condition, body = x.computations
        counters = [_counter(x, carry, operands) for carry in range(len(body.results))]
        return condition, self.visit(body, (*counters, *operands[len(counters) :]))

    def _visit(self, computation: Computation, parameters: _Ranges) -> Computation:
        ranges = {x: known for x, known in zip(computation.parameters, parameters, strict=True) if known}
        replaced: dict[Instruction, Instruction] = {}

        @functools.cache
        def unsigned(index: Instruction) -> Instruction:
            element_type = ELEMENT_TYPES[f"u{index.element_type.bits}"]
            if index.opcode in ("broadcast_in_dim", "concatenate", "reshape"):
                return index.changed(Shape(element_type, index.dimensions), map(unsigned, index.operands))
            return ops.convert(index, element_type).changed(highest=ranges[index].high)

        def bounded(index: Instruction) -> Instruction:
            known = ranges.get(index)
            is_worthwhile = known and 0 <= known.low < known.high and index.element_type.kind is Kind.SIGNED
            return unsigned(index) if is_worthwhile else index

        for x in computation.instructions[len(parameters) :]:
            known = [ranges[operand] for operand in x.operands if operand in ranges]
            if len(known) == len(x.operands) and (result := range_of(x, known)):
                ranges[x] = result
            if x.opcode == "select" and (holds := ranges.get(x.operands[0])) and holds.low == holds.high:
                replaced[x] = x.operands[2 - holds.low]
            elif x.opcode in opcodes.CONTROL_FLOW:
                bodies = self._nested(x, tuple(map(ranges.get, x.operands)))
                if bodies != x.computations:
                    replaced[x] = x.changed(computations=bodies)
            elif known and (numbers := _index_operands(x)):
                operands = tuple(bounded(y) if n in numbers else y for n, y in enumerate(x.operands))
                if operands != x.operands:
                    replaced[x] = x.with_operands(operands)
        return substitute(computation, replaced) if replaced else computation


class CounterRanges(HloPass):
    """Runs last before fusion, since other passes look for a counter itself among an access's operands."""

    def run(self, module: Module) -> Module:
        unknown = (None,) * len(module.entry.parameters)
        return with_entry(module, _Simplifier().visit(module.entry, unknown))
