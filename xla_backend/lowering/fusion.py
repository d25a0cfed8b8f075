"""States a fusion as a kernel problem: one rule for each kind of hero, and one for fusions without any."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

from codegen.ir import BOOL, I32, I64, U64, Builder, Value
from codegen.targets.costs.passes import PassCosts
from codegen.tensor.expression import Apply, Buffer, Expression, Placeholder, Read, read_as
from codegen.tensor.index import ZERO, Axis, Index, delinearize, flatten, linearize, volume
from codegen.tensor.problems import (
    MOST_RUNNING_TERMS,
    Argsort,
    Combine,
    Fourier,
    Joining,
    Map,
    Problem,
    Product,
    RaggedProduct,
    Reduce,
    RowChain,
    Scan,
    Scatter,
    Store,
)
from transfer.element_type import S32, ElementType
from transfer.shape import Shape
from xla_backend.hlo import opcodes, traits
from xla_backend.hlo.attributes import split_reduction, split_scatter
from xla_backend.hlo.evaluator.grouping import Grouping, grouping_of
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.lowering import (
    convolution,
    elements,
    known_integers,
    pairwise,
    products,
    reduction_order,
    types,
)
from xla_backend.lowering.elements import Elements, Point
from xla_backend.lowering.elementwise import elementwise_cost

_IDENTITIES = {"add": -0.0, "multiply": 1, "xor": 0}
"""The identity of each monoid whose initial value may only be counted once."""


def _axes(dimensions: Sequence[int]) -> list[Axis]:
    return [Axis(size) for size in dimensions]


def _point(axes: Sequence[Axis]) -> Point:
    return tuple(axis.index for axis in axes)


def _buffer(shape: Shape, is_stable: bool = True) -> Buffer:
    return Buffer(types.memory_type(shape.element_type), shape.element_count, is_stable)


def _read(buffer: Buffer, shape: Shape, point: Sequence[Index]) -> Expression:
    return read_as(types.register_type(shape.element_type), buffer, linearize(point, shape.dimensions))


def _placeholders(shapes: Sequence[Shape]) -> list[Placeholder]:
    return [Placeholder(types.register_type(shape.element_type)) for shape in shapes]


def _side_by_side(
    bodies: Sequence[Computation], lower: Callable[[Computation], Callable[[Sequence[Value]], list[Value]]]
) -> Combine:
    """Joins the totals of several reductions, each by its own body."""
    functions = [(len(body.results), lower(body)) for body in bodies]

    def combine(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        joined: list[Value] = []
        for count, function in functions:
            part = slice(len(joined), len(joined) + count)
            joined += function([*left[part], *right[part]])
        return joined

    return combine


class FusionLowering:
    """States one fusion as a `problem`, which reads the buffers `operands` and writes `results`."""

    def __init__(self, fusion: Instruction, costs: PassCosts) -> None:
        self.fusion = fusion
        self.costs = costs
        (self.computation,) = fusion.computations
        self.operands = [_buffer(operand.shape) for operand in fusion.operands]
        self.results = [_buffer(shape, is_stable=False) for shape in fusion.shape.tuple_shapes]
        pairs = zip(self.computation.parameters, self.operands, strict=True)
        self.elements = Elements({x: functools.partial(_read, buffer, x.shape) for x, buffer in pairs})
        heroes = [instruction for instruction in self.computation.instructions if traits.is_hero(instruction)]
        lower = getattr(self, f"_lower_{heroes[0].opcode}") if heroes else self._map
        self.problem: Problem = lower(*heroes)

    def _stores(self, position: Index, is_inner: bool = False) -> list[Store]:
        """Write the results at a row-major position, or those that have the shape of a reduction's input."""
        stores = []
        for number, (buffer, result) in enumerate(zip(self.results, self.computation.results, strict=True)):
            if (number in self.fusion.attributes.inner_results) == is_inner:
                value = self.elements.at(result, delinearize(position, result.dimensions))
                stores.append(Store(buffer, position, value))
        return stores

    def _supply(self, hero: Instruction, values: Sequence[Expression]) -> None:
        """Make `values` the hero's results. The fusion reads those only at the point being computed."""
        self.elements.sources[hero] = elements.fixed(values[0])
        for instruction in self.computation.instructions:
            if instruction.opcode == "get_tuple_element" and instruction.operands[0] is hero:
                self.elements.sources[instruction] = elements.fixed(values[instruction.attributes.index])

    def _map(self) -> Problem:
        axes = _axes(self.computation.results[0].dimensions)
        return Map(axes=axes, stores=self._stores(flatten(axes)))

    # Reductions

    def _fold(
        self, heroes: Sequence[Instruction], kept: list[Axis], reduced: list[Axis], inputs: list[Expression]
    ) -> Reduce:
        """The reduction of `inputs` along `reduced`, for heroes that share their loops."""
        bodies = [hero.computations[0] for hero in heroes]
        may_reorder = all(map(reduction_order.may_reorder, bodies))
        if not may_reorder and (in_blocks := self._fold_in_blocks(heroes[0], kept, reduced, inputs)):
            return in_blocks
        totals: list[Placeholder] = []
        initial: list[Expression] = []
        for hero in heroes:
            own = _placeholders(hero.shape.tuple_shapes)
            starts, finished = zip(*(self._start(hero, n, total) for n, total in enumerate(own)), strict=True)
            self._supply(hero, finished)
            totals += own
            initial += starts
        return Reduce(
            axes=kept,
            reduced=reduced,
            inputs=inputs,
            initial=initial,
            accumulate=_side_by_side(bodies, elements.as_function),
            join_cost=sum(2 * len(body.results) ** 2 for body in bodies),
            combine=_side_by_side(bodies, reduction_order.joining_parts) if may_reorder else None,
            totals=totals,
            stores=self._stores(flatten(kept)),
        )

    def _fold_in_blocks(
        self, hero: Instruction, kept: list[Axis], reduced: list[Axis], inputs: list[Expression]
    ) -> Reduce | None:
        """An ordered fold, if the body allows another grouping and a running total would drift or be slow.

        The body's identity is unknown, so a last total says whether the others hold any term. It is an
        integer, since vectors of booleans are shuffled bit by bit.
        """
        (body,) = hero.computations
        starts = split_reduction(hero.operands)[1]
        if volume(reduced) <= MOST_RUNNING_TERMS:
            return None
        if traits.rounds(body):
            grouping = grouping_of(body)
        elif volume(kept) <= self.costs.most_regrouped_results:
            grouping = reduction_order.exact_grouping(body, starts)
        else:
            return None
        if grouping is Grouping.NONE:
            return None
        totals = _placeholders(hero.shape.tuple_shapes)
        initial = [self.elements.at(operand) for operand in starts]
        if grouping is Grouping.FROM_INITIAL:
            inputs = elements.call(body, [*initial, *inputs])
            self._supply(hero, totals)
        else:
            self._supply(hero, elements.call(body, [*initial, *totals]))
        combine = reduction_order.joining_stretches(body)
        return Reduce(
            axes=kept,
            reduced=reduced,
            inputs=[*inputs, elements.scalar(1, S32)],
            initial=[*initial, elements.scalar(0, S32)],
            accumulate=combine,
            join_cost=sum(elementwise_cost(x) for x in body.walk() if x.opcode in opcodes.ELEMENTWISE),
            combine=combine,
            is_ordered=True,
            totals=[*totals, Placeholder(I32)],
            stores=self._stores(flatten(kept)),
        )

    def _start(self, hero: Instruction, number: int, total: Expression) -> tuple[Expression, Expression]:
        """What each partial total starts from, and the result once they are combined into `total`."""
        initial = hero.operands[len(hero.operands) // 2 + number]
        monoids = traits.monoids(hero.computations[0])
        identity = _IDENTITIES.get(monoids[number].opcode) if monoids else None
        known = traits.splat_value(initial)
        if monoids is None or identity is None or (known is not None and known == identity):
            return self.elements.at(initial), total
        joined = dict(zip(monoids[number].operands, [self.elements.at(initial), total], strict=True))
        result = Elements({x: elements.fixed(value) for x, value in joined.items()}).at(monoids[number])
        start = identity if initial.element_type.is_float else int(identity)
        return elements.scalar(start, initial.element_type), result

    def _lower_reduce(self, *heroes: Instruction) -> Problem:
        first = heroes[0]
        dimensions = first.operands[0].dimensions
        kept = _axes(first.result_dimensions)
        reduced = _axes([dimensions[axis] for axis in first.attributes.dimensions])
        point = elements.reduce_input_point(first, _point(kept), _point(reduced))
        inputs = [self.elements.at(x, point) for hero in heroes for x in split_reduction(hero.operands)[0]]
        inner_stores = self._stores(linearize(point, dimensions), is_inner=True)
        return dataclasses.replace(self._fold(heroes, kept, reduced, inputs), inner_stores=inner_stores)

    def _lower_reduce_window(self, hero: Instruction) -> Problem:
        attributes = hero.attributes
        kept, window = _axes(hero.result_dimensions), _axes(attributes.window_dimensions)
        steps = attributes.window_strides, attributes.window_dilations, attributes.padding
        initial = [self.elements.at(fill) for fill in split_reduction(hero.operands)[1]]

        def inputs(tap: Sequence[Index]) -> list[Expression]:
            point = [
                outer.index * stride + inner * dilation - padding[0]
                for outer, inner, stride, dilation, padding in zip(kept, tap, *steps, strict=True)
            ]
            return [
                self.elements.run(elements.padded(operand, point, attributes.base_dilations, fill))
                for operand, fill in zip(hero.operands, initial, strict=False)
            ]

        taps = volume(window)
        overlaps = window and window[-1].extent > attributes.window_strides[-1]
        if not overlaps or taps > self.costs.most_unrolled_taps:
            return self._fold([hero], kept, window, inputs(_point(window)))
        # Windows overlap along the vectors, whose loads are plain or shuffled only if each tap is known.
        totals = initial
        for tap in range(taps):
            point = delinearize(ZERO + tap, attributes.window_dimensions)
            totals = elements.call(hero.computations[0], [*totals, *inputs(point)])
        self._supply(hero, totals)
        return Map(axes=kept, stores=self._stores(flatten(kept)))

    def _lower_cumulative(self, hero: Instruction) -> Problem:
        dimensions = hero.operands[0].dimensions
        dimension = hero.attributes.dimension
        axes = _axes(dimensions)
        point = list(_point(axes))
        scanned = axes.pop(dimension)
        if hero.attributes.reverse:
            point[dimension] = scanned.high - scanned.index
        totals = _placeholders(hero.shape.tuple_shapes)
        body = elements.as_function(hero.computations[0])
        self._supply(hero, totals)
        return Scan(
            axes=axes,
            scanned=scanned,
            inputs=[self.elements.at(operand, point) for operand in hero.operands],
            combine=lambda earlier, later: body([*earlier, *later]),
            totals=totals,
            stores=self._stores(linearize(point, dimensions)),
            rounds=traits.rounds(hero.computations[0]),
        )

    def _lower_dft(self, hero: Instruction) -> Problem:
        outer, middle, source, inner = _axes(hero.operands[0].dimensions)
        result = Axis(hero.result_dimensions[1])
        totals = _placeholders(hero.shape.tuple_shapes)
        self._supply(hero, totals)
        return Fourier(
            axes=[outer, middle, inner],
            source=source,
            result=result,
            is_inverse=hero.attributes.is_inverse,
            inputs=[self.elements.at(part, _point([outer, middle, source, inner])) for part in hero.operands],
            totals=totals,
            stores=self._stores(flatten([outer, result, middle, inner])),
        )

    def _lower_argsort(self, hero: Instruction) -> Problem:
        axes = _axes(hero.operands[0].dimensions)
        comparator = elements.as_function(hero.computations[0]) if hero.computations else None

        def precedes(left: Sequence[Value], right: Sequence[Value]) -> Value:
            assert comparator
            return comparator([value for pair in zip(left, right, strict=True) for value in pair])[0]

        return Argsort(
            axes=axes[:-1],
            sorted=axes[-1],
            keys=[self.elements.at(operand, _point(axes)) for operand in hero.operands],
            precedes=precedes if comparator else None,
            count=hero.dimensions[-1],
            output=self.results[0],
        )

    # Products

    def _transposed(self, position: Index) -> Index:
        """Where the fusion's results hold the element at this position of the hero's result."""
        for dimensions, permutation in self.fusion.attributes.hero_transposes:
            before = delinearize(position, dimensions)
            after = [before[axis] for axis in permutation]
            position = linearize(after, [dimensions[axis] for axis in permutation])
        return position

    def _product(self, hero: Instruction, terms: products.Terms) -> Product:
        (total,) = _placeholders([hero.shape])
        self._supply(hero, [total])
        return Product(
            batch=terms.batch,
            rows=terms.rows,
            columns=terms.columns,
            reduced=terms.reduced,
            lhs=terms.lhs,
            rhs=terms.rhs,
            total=total,
            stores=self._stores(self._transposed(linearize(terms.result, hero.dimensions))),
            formats=products.formats_of(hero),
            keeps_subnormals=products.keeps_subnormals(hero),
        )

    def _lower_dot_general(self, hero: Instruction) -> Problem:
        return self._product(hero, products.dot_terms(hero, self.elements))

    def _lower_ragged_dot(self, hero: Instruction) -> Problem:
        terms, groups = products.ragged_terms(hero, self.elements)
        return RaggedProduct(self._product(hero, terms), groups)

    def _lower_convolution(self, hero: Instruction) -> Problem:
        return self._product(hero, convolution.general_terms(hero, self.elements))

    def _lower_convolution_call(self, hero: Instruction) -> Problem:
        def stores(point: Point, value: Expression) -> list[Store]:
            # An algorithm may ask several times, for different parts of the result.
            self.elements = Elements(self.elements.sources)
            self._supply(hero, [value])
            return self._stores(self._transposed(linearize(point, hero.result_dimensions)))

        return convolution.call_problem(hero, self.elements, stores)

    def _lower_pairwise_fold(self, hero: Instruction) -> Problem:
        def stores(number: int, position: Index, value: Expression) -> list[Store]:
            if len(hero.result_shapes) == 1:
                self._supply(hero, [value])
                return self._stores(self._transposed(position))
            results = zip(self.results, self.computation.results, strict=True)
            return [Store(buffer, position, value) for buffer, x in results if x.attributes.index == number]

        return pairwise.pairwise_problem(hero, self.elements, stores)

    # Updates in place

    def _lower_dynamic_update_slice(self, hero: Instruction) -> Problem:
        update = hero.operands[1]
        axes = _axes(update.dimensions)
        starts = self.elements.run(elements.window_starts(hero, update.dimensions))
        offset = linearize(list(map(operator.add, _point(axes), starts)), hero.dimensions)
        return Map(axes=axes, stores=[Store(self.results[0], offset, self.elements.at(update, _point(axes)))])

    def _lower_scatter(self, hero: Instruction) -> Problem:
        indexing = hero.attributes.scatter_indexing
        vector_dimension = hero.attributes.index_vector_dim
        _, indices, updates = split_scatter(hero.operands)
        dimensions = hero.result_dimensions
        axes = _axes(updates[0].dimensions)
        window = [axes[axis] for axis in indexing.window]
        outer = [axis for axis in axes if axis not in window]
        dropped = indexing.dropped + indexing.operand_batching
        remaining = list(window)
        point = [ZERO if axis in dropped else remaining.pop(0).index for axis in range(len(dimensions))]
        checks = []
        owner = None
        # A lone update mostly sits beside reads at the same index, whose clamp it can share. Others are
        # skipped where they lie outside, so that any index in range serves, which is cheaper.
        is_exact = volume(outer) <= 1
        for component, axis in enumerate(indexing.index_map):
            place = elements.index_vector_point(indices, _point(outer), vector_dimension, component)
            start = self.elements.at(indices, place)
            highest = dimensions[axis] - 1 - point[axis].high
            if not is_exact or known_integers.within(start, highest) is None:
                checks.append(_is_within(start, indices.element_type, highest))
            position = elements.clamped(start, indices.element_type, highest, is_exact)
            owner = position if owner is None and not point[axis].terms else owner
            point[axis] += position
        batch = [outer[axis - (axis > vector_dimension)] for axis in indexing.indices_batching]
        for axis, source in zip(indexing.operand_batching, batch, strict=True):
            point[axis] = source.index
        targets = zip(self.results, self.computation.results, strict=True)
        old = [_read(buffer, result.shape, point) for buffer, result in targets]
        given = [self.elements.at(update, _point(axes)) for update in updates]
        new = elements.call(hero.computations[0], old + given)
        offset = linearize(point, dimensions)
        return Scatter(
            batch=batch,
            ordered=[axis for axis in outer if axis not in batch],
            window=window,
            guard=Apply(BOOL, _all_hold, checks),
            owner=owner,
            stores=[Store(buffer, offset, value) for buffer, value in zip(self.results, new, strict=True)],
            is_sorted=hero.attributes.is_sorted,
            joining=_joining(hero.computations[0], given),
        )


def _joining(body: Computation, updates: Sequence[Expression]) -> Joining | None:
    if monoids := traits.monoids(body):
        ops = [x.opcode for x in monoids]
    elif list(body.results) == list(body.parameters[len(updates) :]):
        ops = ["replace"] * len(updates)
    else:
        return None
    is_exact = monoids is not None and not traits.rounds(body)
    return Joining(
        updates, lambda earlier, later: elements.as_function(body)([*earlier, *later]), ops, is_exact
    )


def _all_hold(builder: Builder, conditions: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, conditions, builder.constant(True, BOOL))


def _is_within(start: Expression, element_type: ElementType, highest: int) -> Expression:
    def check(_: Builder, values: Sequence[Value]) -> Value:
        return types.widen(values[0], element_type).convert(I64).convert(U64) <= highest

    return Apply(BOOL, check, [start])


def origin(value: Instruction) -> tuple[Instruction, int]:
    """The instruction that makes a value's elements, in the same order, and the number of its result."""
    while value.opcode == "reshape":
        value = value.operands[0]
    if value.opcode == "get_tuple_element":
        return value.operands[0], value.attributes.index
    return value, 0


def row_chain(lowerings: Sequence[FusionLowering], outputs: Sequence[Instruction] = ()) -> RowChain:
    """Fusions as one chain of row-wise problems. The first is a reduction, which says what the rows are."""
    first = lowerings[0].problem
    assert isinstance(first, Reduce)
    results = {(x.fusion, number): buffer for x in lowerings for number, buffer in enumerate(x.results)}
    sources: dict[Buffer, Buffer] = {}
    for lowering in lowerings:
        for buffer, operand in zip(lowering.operands, lowering.fusion.operands, strict=True):
            if origin(operand) in results:
                sources[buffer] = results[origin(operand)]
    return RowChain(
        rows=volume(first.axes),
        columns=volume(first.reduced),
        problems=[lowering.problem for lowering in lowerings],
        sources=sources,
        outputs=[results[origin(output)] for output in outputs],
    )


def copy_problem(shape: Shape) -> tuple[Problem, list[Buffer]]:
    """The problem that copies an array, with its source and destination."""
    element_type = shape.element_type.real_type
    flat = Shape(element_type, (shape.byte_size // element_type.byte_size,))
    source, destination = _buffer(flat), _buffer(flat, is_stable=False)
    axis = Axis(flat.element_count)
    store = Store(destination, axis.index, Read(source, axis.index))
    return Map(axes=[axis], stores=[store]), [source, destination]
