"""Computes in vectors, for many trips at once, what a loop of tiny steps makes of its counters alone.

Such are a step's random numbers, a force that varies with time, and any function of a scan's inputs. The loop
becomes two. The outer one fills a table for a stretch of trips, and the inner one takes them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from transfer.element_type import S32
from xla_backend.hlo import ops, traits
from xla_backend.hlo.arrays import Array, apply, call, constant, for_loop, iota, while_loop, window
from xla_backend.hlo.ir import Computation, Instruction, Module, post_order
from xla_backend.hlo.rewrite import rewrite, substitute
from xla_backend.passes.base import ComputationPass
from xla_backend.passes.batch_last import BatchLastLayout
from xla_backend.passes.fusion.work import is_inlinable, own_cost, producer
from xla_backend.passes.pipeline import Pipeline
from xla_backend.passes.standard import cleanup_passes
from xla_backend.passes.trip_counting import trip_count


def _steps(body: Computation) -> dict[Instruction, Instruction]:
    """Each counter, with the constant that a trip adds to it."""
    return {
        carry: following.operands[1]
        for carry, following in zip(body.parameters, body.results, strict=False)
        if following.opcode == "add" and following.operands[0] is carry and not carry.rank
        if carry.element_type.is_integer and following.operands[1].opcode == "constant"
    }


def _worth_tables(body: Computation, costs: PassCosts) -> list[Instruction]:
    """The last values that follow from the counters alone, where they leave many lanes idle."""
    steady = set(body.parameters[len(body.results) :])
    idle = dict.fromkeys(_steps(body), 0.0)
    """For each such value, about how many of the instructions behind it vectors would spare."""
    needed = dict.fromkeys(body.results)
    for x in body.instructions[len(body.parameters) :]:
        is_known = is_inlinable(producer(x)) or x.opcode == "constant"
        if is_known and steady.issuperset(x.operands):
            steady.add(x)
        elif is_known and traits.is_small(x) and all(y in idle or y in steady for y in x.operands):
            share = max(1 - x.result_shapes[0].element_count / costs.lookahead_lanes, 0)
            idle[x] = own_cost(x) * share + max(idle.get(operand, 0) for operand in x.operands)
        else:
            needed |= dict.fromkeys(x.operands)
    values = [x for x in needed if idle.get(x, 0) >= costs.least_lookahead_work and not x.shape.is_tuple]
    if not values or body.has_any(("while",)):
        return []
    # A processor overlaps a smaller share with the work that waits for the trip before.
    moved = sum(_work(x, costs) for x in post_order(values))
    return values if moved >= costs.least_lookahead_share * sum(_work(x, costs) for x in body.walk()) else []


def _work(x: Instruction, costs: PassCosts) -> int:
    """About how many instructions an op takes."""
    if traits.in_place_operands(x):
        return math.ceil(traits.new_values(x).shape.element_count / costs.vector_lanes)
    if traits.is_hero(x):
        return math.ceil(sum(y.shape.element_count for y in x.operands) / costs.vector_lanes)
    return own_cost(x) * math.ceil(x.shape.element_count / costs.vector_lanes)


def _table_maker(
    body: Computation, values: Sequence[Instruction], length: int, costs: PassCosts
) -> Computation:
    """Takes a body's parameters, and gives the values for so many trips from this one on."""
    from xla_backend.hlo.batching.lanes import Lanes  # Few programs need to load these.
    from xla_backend.hlo.batching.rules import Batched

    steps = _steps(body)
    arguments = [
        Batched((Array(x) + Array(steps[x]) * iota([length], 0, x.element_type)).instruction, True)
        if x in steps
        else Batched(x)
        for x in body.parameters
    ]
    # The last stretch looks beyond the last trip, where no index keeps the range that it has in the loop.
    unbounded = rewrite(
        Computation(body.parameters, values),
        lambda x: None if x.attributes.highest is None else x.changed(highest=None),
    )
    tables = Lanes.all_of(length).run(unbounded, arguments)
    maker = Module(name="tables", entry=Computation(body.parameters, [x.instruction for x in tables]))
    return Pipeline([*cleanup_passes(costs), BatchLastLayout(costs)]).run(maker).entry


def _in_stretches(
    loop: Instruction, values: Sequence[Instruction], trips: int, costs: PassCosts
) -> Instruction:
    body = loop.computations[1]
    count = len(body.results)
    length = min(trips, costs.lookahead_trips)
    maker = _table_maker(body, values, length, costs)
    given = {x: ops.parameter(x.shape) for x in values}
    rest = substitute(body, given, [*body.parameters, *given.values()])

    def trip(index: Array, *state: Array) -> list[Array]:
        tables = state[len(body.parameters) : -1]
        rows = (
            window(table, 0, index).reshape(*x.dimensions) for table, x in zip(tables, values, strict=True)
        )
        return [index + 1, *call(rest, [*state[: len(body.parameters)], *rows])]

    def stretch(number: Array | int, *state: Array) -> list[Array]:
        first = (constant(number, S32) if isinstance(number, int) else number) * length
        invariants = [*state[count:], *call(maker, state), apply("minimum", trips - first, length)]
        carries = [constant(0, S32), *state[:count]]
        return while_loop(lambda index, *others: index < others[-1], trip, carries, invariants)[1:]

    operands = list(map(Array, loop.operands))
    results = for_loop(-(-trips // length), stretch, operands[:count], operands[count:])
    return ops.make_tuple([x.instruction for x in results])


@dataclass(frozen=True)
class Lookahead(ComputationPass):
    """Runs after the passes that look for scans, since it leaves none."""

    costs: PassCosts

    def run_on(self, computation: Computation) -> Computation:
        loops = (x for x in computation.instructions if x.opcode == "while" and not x.has_side_effect)
        counted = {x.computations[1]: trips for x in loops if (trips := trip_count(x))}
        tables = {
            body: values
            for body, trips in counted.items()
            if self.costs.fewest_lookahead_trips <= trips < 2**31
            and (values := _worth_tables(body, self.costs))
        }

        def rule(x: Instruction) -> Instruction | None:
            values = tables.get(x.computations[1]) if x.opcode == "while" else None
            trips = values and trip_count(x)
            return _in_stretches(x, values, trips, self.costs) if values and trips else None

        return rewrite(computation, rule) if tables else computation
