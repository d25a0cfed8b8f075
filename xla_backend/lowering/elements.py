"""One rule for each op that can be computed element by element: index in, expression out.

A rule is a generator. It yields an operand and an index into it, and is sent that element.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeVar

from codegen.ir import BOOL, I32, I64, Builder, Value
from codegen.tensor.expression import (
    Apply,
    Choose,
    Elementwise,
    Expression,
    PackedRead,
    Placeholder,
    Position,
    Read,
)
from codegen.tensor.index import ZERO, Axis, Index, delinearize, linearize
from codegen.tensor.scope import Scope
from transfer.element_type import PRED, S32, S64, ElementType
from xla_backend.hlo import opcodes, traits
from xla_backend.hlo.attributes import split_reduction
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.lowering import conversions, known_integers, types
from xla_backend.lowering.elementwise import elementwise_cost, lower_elementwise
from xla_backend.support.errors import UnsupportedError

Point = tuple[Index, ...]
Steps = Generator[tuple[Instruction, Point], Expression, Expression]
Source = Callable[[Point], Expression]
_Result = TypeVar("_Result")
_MOST_TERMS_IN_BODY = 1 << 10
"""A reduction inside a body is spelled out term by term, so a longer one would never finish compiling."""


class Elements:
    """Gives any element of the instructions of a computation. `sources` stand in for some of them."""

    def __init__(self, sources: Mapping[Instruction, Source]) -> None:
        self.sources = dict(sources)
        self._known: dict[tuple[Instruction, Point], Expression] = {}

    def run(self, steps: Generator[tuple[Instruction, Point], Expression, _Result]) -> _Result:
        """Drive a rule to its end, with a stack of our own, since fusions can be deep."""
        stack: list[tuple[tuple[Instruction, Point] | None, Any]] = [(None, steps)]
        answer: Expression | None = None
        while True:
            try:
                request = stack[-1][1].send(answer)
            except StopIteration as stop:
                finished = stack.pop()[0]
                answer = stop.value
                if finished is None:
                    return stop.value
                self._known[finished] = stop.value
                continue
            instruction, point = request
            answer = self._known.get(request)
            if answer is None and instruction in self.sources:
                answer = self._known[request] = self.sources[instruction](point)
            elif answer is None:
                if instruction.opcode not in _RULES:
                    raise UnsupportedError(f"no kernel computes {instruction!r} element by element")
                stack.append((request, _RULES[instruction.opcode](instruction, point)))

    def at(self, instruction: Instruction, point: Sequence[Index] = ()) -> Expression:
        return self.run(_forward(instruction, point))


def _forward(instruction: Instruction, point: Sequence[Index]) -> Steps:
    return (yield instruction, tuple(point))


def arranged(values: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    """Value `i` goes to position `order[i]`."""
    return tuple(values[order.index(axis)] for axis in range(len(order)))


def fixed(expression: Expression) -> Source:
    """A source that gives the same element at every point."""
    return lambda _: expression


def call(body: Computation, arguments: Sequence[Expression]) -> list[Expression]:
    """The results of a computation on scalars."""
    scalars = Elements(dict(zip(body.parameters, map(fixed, arguments), strict=True)))
    return [scalars.at(result) for result in body.results]


def is_computable(body: Computation) -> bool:
    """Whether `call` takes this computation on scalars."""

    def has_rule(x: Instruction) -> bool:
        if x.opcode == "reduce":
            return traits.reduced_count(x) <= _MOST_TERMS_IN_BODY
        return x.opcode in _RULES or x.opcode == "parameter" or _is_scalar_case(x)

    return all(map(has_rule, body.walk()))


def as_function(body: Computation) -> Callable[[Sequence[Value]], list[Value]]:
    """A computation on scalars as a function of kernel values, lane by lane."""
    parameters = [Placeholder(types.register_type(parameter.element_type)) for parameter in body.parameters]
    results = call(body, parameters)

    def apply(values: Sequence[Value]) -> list[Value]:
        return Scope(values[0].builder, {}).evaluate(results, {}, dict(zip(parameters, values, strict=True)))

    return apply


def scalar(value: object, element_type: ElementType) -> Expression:
    return _literal(element_type.dtype.type(value), element_type)


def _literal(number: Any, element_type: ElementType) -> Expression:
    type = types.register_type(element_type)

    def make(builder: Builder, _: Sequence[Value]) -> Value:
        return types.constant(builder, number)

    if element_type.is_integer:
        return known_integers.Literal(type, make, int(number.item()))
    return Apply(type, make, cost=0)


def clamped(start: Expression, element_type: ElementType, highest: int, is_exact: bool = True) -> Index:
    """An integer of any type, moved into `0..highest`. Without `is_exact`, a negative one may go anywhere."""
    if is_exact and (known := known_integers.within(start, highest)) is not None:
        return known
    type = I32 if highest < 2**31 and element_type.bits <= 32 else I64

    def clamp(builder: Builder, values: Sequence[Value]) -> Value:
        value = types.widen(values[0], element_type)
        if is_exact and value.type.kind == "signed":
            return builder.minimum(builder.maximum(value.convert(type), 0), highest)
        return builder.minimum(value.convert(type.with_kind("unsigned")), highest).convert(type)

    return Axis(highest + 1, Apply(type, clamp, [start], cost=2 if is_exact else 1)).index


def padded(operand: Instruction, point: Sequence[Index], dilations: Sequence[int], fill: Expression) -> Steps:
    """The element at a place in the dilated operand, or `fill` between and outside its elements."""
    conditions, inner = [], []
    for position, size, dilation in zip(point, operand.dimensions, dilations, strict=True):
        quotient, remainder = divmod(position, dilation)
        conditions += [position, (size - 1) * dilation - position, remainder * -1]
        inner.append(quotient)
    return (yield from _guarded(conditions, _forward(operand, inner), _given(fill)))


def _given(expression: Expression) -> Steps:
    yield from ()
    return expression


def _guarded(conditions: Sequence[Index], inside: Steps, outside: Steps) -> Steps:
    """Follow `inside` where no condition is negative and `outside` elsewhere, but neither without need."""
    if any(condition.high < 0 for condition in conditions):
        return (yield from outside)
    undecided = [condition for condition in conditions if condition.low < 0]
    element = yield from inside
    return Choose(undecided, element, (yield from outside)) if undecided else element


# Rules


def _constant(instruction: Instruction, point: Point) -> Steps:
    yield from ()
    value = instruction.attributes.value
    element_type = instruction.element_type
    if value.size == 1:
        return _literal(value, element_type)

    def look_up(builder: Builder, values: Sequence[Value]) -> Value:
        table = builder.address_of(builder.module.add_data(value.ravel().view(f"u{value.itemsize}")))
        offsets = builder.minimum(builder.maximum(values[0], 0), value.size - 1)
        loaded = builder.gather(types.memory_type(element_type), table, offsets)
        return loaded.convert(BOOL) if element_type is PRED else loaded

    return Apply(types.register_type(element_type), look_up, [Position(linearize(point, value.shape))])


def _iota(instruction: Instruction, point: Point) -> Steps:
    yield from ()
    element_type = instruction.element_type

    def convert(_: Builder, values: Sequence[Value]) -> Value:
        source = S32 if values[0].type.bits == 32 else S64
        return conversions.convert(values[0], source, element_type)

    index = point[instruction.attributes.iota_dimension]
    element = Elementwise("convert", types.register_type(element_type), convert, [Position(index)], 1)
    return known_integers.equal_to(element, index, element_type)


def _elementwise(instruction: Instruction, point: Point) -> Steps:
    operands = []
    for operand in instruction.operands:
        operands.append((yield operand, point))
    type = types.register_type(instruction.element_type)
    cost = elementwise_cost(instruction)
    element = Elementwise(
        instruction.opcode, type, lambda _, x: lower_elementwise(instruction, x), operands, cost
    )
    return known_integers.derived(element, instruction)


def _broadcast(instruction: Instruction, point: Point) -> Steps:
    (operand,) = instruction.operands
    pairs = zip(instruction.attributes.broadcast_dimensions, operand.dimensions, strict=True)
    return _forward(operand, [point[axis] if size > 1 else ZERO for axis, size in pairs])


def _reshape(instruction: Instruction, point: Point) -> Steps:
    (operand,) = instruction.operands
    old, new = ([size for size in x.dimensions if size != 1] for x in (operand, instruction))
    moving = [position for position, size in zip(point, instruction.dimensions, strict=True) if size != 1]
    if old != new:
        moving = list(delinearize(linearize(moving, new), old))
    return _forward(operand, [moving.pop(0) if size != 1 else ZERO for size in operand.dimensions])


def _transpose(instruction: Instruction, point: Point) -> Steps:
    return _forward(instruction.operands[0], arranged(point, instruction.attributes.permutation))


def _unpack_panels(instruction: Instruction, point: Point) -> Steps:
    (packed,) = instruction.operands
    _, *dimensions = packed.dimensions
    batch, term, column = point
    panel, lane = divmod(column, dimensions[2])
    cell, member = divmod(term, dimensions[3])
    read = yield packed, (batch, panel, cell, lane, member)
    start = batch * math.prod(dimensions)
    return PackedRead(read, start, term, column, dimensions) if isinstance(read, Read) else read


def _reverse(instruction: Instruction, point: Point) -> Steps:
    inner = list(point)
    for axis in instruction.attributes.dimensions:
        inner[axis] = instruction.dimensions[axis] - 1 - point[axis]
    return _forward(instruction.operands[0], inner)


def _slice(instruction: Instruction, point: Point) -> Steps:
    starts, _, strides = instruction.attributes.slice_bounds
    inner = [index * stride + start for index, start, stride in zip(point, starts, strides, strict=True)]
    return _forward(instruction.operands[0], inner)


def _pad(instruction: Instruction, point: Point) -> Steps:
    operand, value = instruction.operands
    low, _, interior = instruction.attributes.pad_amounts
    shifted = [position - amount for position, amount in zip(point, low, strict=True)]
    dilations = [gap + 1 for gap in interior]
    return (yield from padded(operand, shifted, dilations, (yield value, ())))


def _concatenate(instruction: Instruction, point: Point) -> Steps:
    axis = instruction.attributes.dimension
    operands = instruction.operands
    starts = [0, *itertools.accumulate(operand.dimensions[axis] for operand in operands)]

    def search(first: int, stop: int) -> Steps:
        if stop - first == 1:
            return (yield operands[first], (*point[:axis], point[axis] - starts[first], *point[axis + 1 :]))
        middle = (first + stop) // 2
        beyond_middle = point[axis] - starts[middle]
        return (yield from _guarded([beyond_middle], search(middle, stop), search(first, middle)))

    return search(0, len(operands))


def window_starts(
    instruction: Instruction, sizes: Sequence[int]
) -> Generator[tuple[Instruction, Point], Expression, list[Index]]:
    """Where the window of a dynamic slice or update starts."""
    indices = []
    limits = instruction.operands[0].dimensions
    for start, size, limit in zip(traits.start_operands(instruction), sizes, limits, strict=True):
        known = traits.splat_value(start)
        if known is None:
            indices.append(clamped((yield start, ()), start.element_type, limit - size))
        else:
            indices.append(ZERO + min(max(int(known), 0), limit - size))
    return indices


def _dynamic_slice(instruction: Instruction, point: Point) -> Steps:
    starts = yield from window_starts(instruction, instruction.dimensions)
    return (yield instruction.operands[0], tuple(map(Index.__add__, point, starts)))


def _dynamic_update_slice(instruction: Instruction, point: Point) -> Steps:
    operand, update = instruction.operands[:2]
    starts = yield from window_starts(instruction, update.dimensions)
    inner = list(map(Index.__sub__, point, starts))
    pairs = list(zip(inner, update.dimensions, strict=True))
    conditions = [*inner, *(size - 1 - position for position, size in pairs)]
    inner = [position if size > 1 else ZERO for position, size in pairs]
    return (yield from _guarded(conditions, _forward(update, inner), _forward(operand, point)))


def index_vector_point(
    indices: Instruction, batch: Sequence[Index], vector_dimension: int, component: int
) -> Point:
    """Where the indices of a gather or scatter hold one component of an index vector."""
    if vector_dimension == indices.rank:
        return tuple(batch)
    return (*batch[:vector_dimension], ZERO + component, *batch[vector_dimension:])


def _gather(instruction: Instruction, point: Point) -> Steps:
    operand, indices = instruction.operands
    indexing = instruction.attributes.gather_indexing
    vector_dimension = instruction.attributes.index_vector_dim
    batch = [position for axis, position in enumerate(point) if axis not in indexing.window]
    offsets = [point[axis] for axis in indexing.window]
    dropped = indexing.dropped + indexing.operand_batching
    inner = [ZERO if axis in dropped else offsets.pop(0) for axis in range(operand.rank)]
    for component, axis in enumerate(indexing.index_map):
        start = yield indices, index_vector_point(indices, batch, vector_dimension, component)
        highest = operand.dimensions[axis] - max(instruction.attributes.slice_sizes[axis], 1)
        inner[axis] += clamped(start, indices.element_type, highest)
    for axis, source in zip(indexing.operand_batching, indexing.indices_batching, strict=True):
        inner[axis] = batch[source - (source > vector_dimension)]
    return (yield operand, tuple(inner))


def reduce_input_point(reduce: Instruction, kept: Sequence[Index], reduced: Sequence[Index]) -> Point:
    """The point of a reduction's input with these indices in its kept and its reduced dimensions."""
    kept, reduced = list(kept), list(reduced)
    axes = range(reduce.operands[0].rank)
    return tuple((reduced if axis in reduce.attributes.dimensions else kept).pop(0) for axis in axes)


def _case_result(instruction: Instruction, _: Point) -> Steps:
    """A result of a `case` in a scalar body. Each lane may take another branch, so all of them run."""
    (case,) = instruction.operands
    number = instruction.attributes.index
    operands = []
    for operand in case.operands:
        operands.append((yield operand, ()))

    def pick(builder: Builder, values: Sequence[Value]) -> Value:
        index, *outcomes, result = values
        for branch, outcome in enumerate(outcomes):
            result = builder.select(index.eq(branch), outcome, result)
        return result

    outcomes = [call(branch, operands[1:])[number] for branch in case.computations]
    return Apply(outcomes[0].type, pick, [operands[0], *outcomes], cost=2 * len(outcomes))


def _is_scalar_case(instruction: Instruction) -> bool:
    shapes = [*(operand.shape for operand in instruction.operands), *instruction.shape.tuple_shapes]
    is_on_scalars = not any(shape.rank for shape in shapes)
    return instruction.opcode == "case" and is_on_scalars and not instruction.has_side_effect


def _tuple_element(instruction: Instruction, point: Point) -> Steps:
    (source,) = instruction.operands
    if source.opcode == "reduce":
        return _unrolled_reduce_result(instruction, point)
    if _is_scalar_case(source):
        return _case_result(instruction, point)
    raise UnsupportedError(f"no kernel computes {source!r} element by element")


def _unrolled_reduce_result(instruction: Instruction, point: Point) -> Steps:
    (reduce,) = instruction.operands
    inputs, initial_values = split_reduction(reduce.operands)
    totals = []
    for initial in initial_values:
        totals.append((yield initial, ()))
    ranges = [range(reduce.operands[0].dimensions[axis]) for axis in reduce.attributes.dimensions]
    for reduced in itertools.product(*ranges):
        for operand in inputs:
            totals.append((yield operand, reduce_input_point(reduce, point, [ZERO + x for x in reduced])))
        totals = call(reduce.computations[0], totals)
    return totals[instruction.attributes.index]


_RULES: dict[str, Callable[[Instruction, Point], Steps]] = {
    **dict.fromkeys(opcodes.ELEMENTWISE, _elementwise),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "constant": _constant,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "get_tuple_element": _tuple_element,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "reverse": _reverse,
    "slice": _slice,
    "transpose": _transpose,
    "unpack_panels": _unpack_panels,
}
