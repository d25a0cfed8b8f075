"""States the elements of a plane's members as *terms*: scalar instructions, of which equal ones are one."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from transfer.element_type import BF16, F16, F32, F64, ElementType
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops, traits
from xla_backend.hlo.arrays import Array
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Instruction, post_order
from xla_backend.passes.pairwise.digits import (
    SIDES,
    Digit,
    Layout,
    Unsuited,
    View,
    arranged,
    joined,
    layout_before,
    runs_of,
    sides_of,
    volume,
)
from xla_backend.passes.pairwise.planes import Plane, ShortProduct
from xla_backend.passes.pairwise.seeds import VIEWS

BOTH_SIDES = frozenset(SIDES)
HALVES = (BF16, F16)

_DEEPEST_TERM = 200
"""It keeps the recursion within Python's limit."""
_MOST_CONSTANT_OPS = 16
_SATURATING = frozenset({"exponential", "logistic"})
_STEPPED = frozenset(
    {"bitcast_convert", "ceil", "compare", "floor", "is_finite", "reduce_precision", "remainder"}
    | {"round_nearest_afz", "round_nearest_even", "sign"}
)
"""Ops that may turn a difference in the last bit into a large one."""


def _is_smooth(members: Iterable[Instruction]) -> bool:
    """Whether they are a softmax or its kin, whose last bits may change."""
    kinds = {x.opcode if x.element_type in (*HALVES, F32, F64) else "compare" for x in members}
    return kinds.isdisjoint(_STEPPED) and not kinds.isdisjoint(_SATURATING)


def _is_constant_scalar(value: Instruction) -> bool:
    """Whether a few ops make it from constants, as `where` converts a Python number to its array's type."""
    cone = [value]
    for x in itertools.islice(cone, _MOST_CONSTANT_OPS):
        if x.rank or not (x.opcode == "constant" or x.opcode in opcodes.ELEMENTWISE):
            return False
        cone += x.operands
    return len(cone) <= _MOST_CONSTANT_OPS


class Terms:
    """The terms of one plane, and the arrays behind them.

    A term's leaves are constants, and parameters that stand for `views` and `products`. In a smooth plane,
    members keep f32 where the program rounds to 16 bits, and multiply where it divides by a vector.
    """

    def __init__(self, plane: Plane) -> None:
        self.plane = plane
        self.views: dict[Instruction, View] = {}
        self.products: dict[Instruction, ShortProduct] = {}
        self.sides: dict[Instruction, frozenset[int]] = {}
        """Those along which each term may vary. Its order is that in which terms were made."""
        self._known: dict[Hashable, Instruction] = {}
        self._arrays: dict[Instruction, Array] = {}
        self.is_smooth = _is_smooth(plane.members)
        self._maximised = {x.member for x in plane.consumers if x.kind == "maximum"}
        self.type = self._sums_type()
        self.consumed = {
            x: self._element(View(x.member, plane.members[x.member]), 0) for x in plane.consumers
        }
        self.side_digits = self._choose_sides()
        """For each side, the digits that make its axis. The others count as batch."""
        self.batch = [x for x in joined(plane.layout) if x not in joined(*self.side_digits)]

    @property
    def dots(self) -> list[Instruction]:
        """The products that make the plane, and then those that fold it."""
        return [*self.plane.products, *(x.op for x in self.consumed if x.matrix)]

    @property
    def precision(self) -> str:
        return "HIGHEST" if any(x.attributes.precision == "HIGHEST" for x in self.dots) else "DEFAULT"

    def _sums_type(self) -> ElementType:
        sums = [*self.plane.products, *(x.op for x in self.plane.consumers)]
        are_double = {any(y.element_type is F64 for y in (x, *x.operands)) for x in sums}
        if len(are_double) != 1:
            raise Unsuited
        return F64 if are_double.pop() else F32

    # Making terms

    def leaf(self, key: Hashable, element_type: ElementType, sides: Iterable[int]) -> Instruction:
        if key not in self._known:
            self._known[key] = ops.parameter(Shape(element_type))
            self.sides[self._known[key]] = frozenset(sides)
        return self._known[key]

    def standing_for(self, array: Array, side: int) -> Instruction:
        """A leaf for an array along one side, of the form that `array_of` gives."""
        leaf = self.leaf(array.instruction, array.type, [side])
        self._arrays[leaf] = array
        return leaf

    def shared(self, term: Instruction) -> Instruction:
        """The one term that equals a new expression."""
        copies: dict[Instruction, Instruction] = {}
        for x in post_order([term], self.sides):
            operands = [copies.get(operand, operand) for operand in x.operands]
            key = x.opcode, x.shape, traits.attribute_key(x), *operands
            if key not in self._known:
                self._known[key] = x.with_operands(operands)
                self.sides[self._known[key]] = frozenset().union(*(self.sides[y] for y in operands))
            copies[x] = self._known[key]
        return copies.get(term, term)

    def _element(self, view: View, depth: int) -> Instruction:
        if depth > _DEEPEST_TERM:
            raise Unsuited
        value = view.value
        view = View(value, joined(self.plane.members.get(value, view.layout)))
        key = value if value in self.plane.members else view
        if key not in self._known:
            term = self._build(view, depth + 1)
            if value in self.plane.members:
                term = self._as_member(value, term)
            self._known[key] = self.shared(term)
        return self._known[key]

    def _as_member(self, member: Instruction, term: Instruction) -> Instruction:
        """A member's term in its type. What a maximum reads is rounded, so that the result is among it."""
        if not self.is_smooth or member in self._maximised:
            term = ops.convert(term, member.element_type)
        return ops.convert(term, self._working_type(member, member))

    def _working_type(self, member: Instruction, value: Instruction) -> ElementType:
        is_widened = self.is_smooth and member in self.plane.members and value.element_type in HALVES
        return F32 if is_widened else value.element_type

    def _build(self, view: View, depth: int) -> Instruction:
        value, layout = view
        if (number := traits.splat_value(value)) is not None:
            return ops.constant(number)
        if _is_constant_scalar(value):
            return ops.constant(evaluate_constant(value))
        if value in self.plane.products:
            leaf = self.leaf(self.plane.products[value], self.type, SIDES)
            self.products[leaf] = self.plane.products[value]
            return leaf
        if value in self.plane.members and value.opcode == "get_tuple_element":
            return self._short_sum(value, layout, depth)
        if value.opcode in VIEWS:
            return self._element(View(value.operands[0], layout_before(value, layout)), depth)
        is_over_pairs = value in self.plane.members or sides_of(layout) == BOTH_SIDES
        if value.opcode in opcodes.ELEMENTWISE and is_over_pairs:
            return self._elementwise(value, [self._element(View(x, layout), depth) for x in value.operands])
        if value.opcode == "iota":
            run = runs_of(layout, value.dimensions)[value.attributes.iota_dimension]
            return self._stored(
                View(ops.iota(Shape(value.element_type, (volume(run),)), 0), run), ("iota", run)
            )
        return self._stored(view, ("stored", view))

    def _stored(self, view: View, name: Hashable) -> Instruction:
        element_type = view.value.element_type
        leaf = self.leaf((name, element_type), element_type, sides_of(view.layout))
        self.views.setdefault(leaf, view)
        return leaf

    def _elementwise(self, op: Instruction, operands: Sequence[Instruction]) -> Instruction:
        pairs = zip(operands, op.operands, strict=True)
        operands = [self.shared(ops.convert(term, self._working_type(op, x))) for term, x in pairs]
        if op.opcode == "convert":
            return ops.convert(operands[0], self._working_type(op, op))
        is_scaling = op.opcode == "divide" and self.sides[operands[1]] != BOTH_SIDES
        if is_scaling and self.is_smooth and op in self.plane.members:
            return ops.elementwise("multiply", operands[0], ops.elementwise("divide", 1, operands[1]))
        if op.opcode == "negate" and self.is_smooth and op.element_type.is_float:
            return ops.elementwise("multiply", operands[0], -1)  # As a factor, it may leave a sum.
        return op.changed(Shape(self._working_type(op, op)), operands)

    def _short_sum(self, result: Instruction, layout: Layout, depth: int) -> Instruction:
        (reduce,) = result.operands
        operand, initial = reduce.operands
        if (operand.element_type is F64) != (self.type is F64):
            raise Unsuited
        reduced = reduce.attributes.dimensions
        addends = [] if traits.splat_value(initial) == 0 else [View(initial, ())]
        for position in itertools.product(*(range(operand.dimensions[axis]) for axis in reduced)):
            runs = runs_of(layout, result.dimensions)
            for axis, number in zip(reduced, position, strict=True):
                runs.insert(axis, (Digit(operand.dimensions[axis], pinned=number),))
            addends.append(View(operand, joined(*runs)))
        terms = (ops.convert(self._element(x, depth), self.type) for x in addends)
        return functools.reduce(functools.partial(ops.elementwise, "add"), terms)

    # The arrays behind terms

    def _choose_sides(self) -> list[Layout]:
        """On each side, the largest set of digits that every array has all or none of."""
        consumers = self.plane.consumers
        factors = [view for product in self.products.values() for view in product.factors]
        matrices = [x.matrix for x in consumers if x.matrix]
        layouts = [view.layout for view in (*self.views.values(), *factors, *matrices)]
        sets = [set(joined(layout)) for layout in (*layouts, *(x.folded for x in consumers))]
        chosen = []
        for side in SIDES:
            alike = collections.defaultdict(list)
            others = [x.factors[1 - side].layout for x in self.products.values()]
            for digit in joined(self.plane.layout):
                if digit.side == side and digit not in joined(*others):
                    alike[tuple(digit in x for x in sets)].append(digit)
            chosen.append(tuple(max(alike.values(), key=volume, default=())))
        return chosen

    def extents(self, side: int) -> tuple[int, ...]:
        """Those of the batch, of a side, and of the other side."""
        lengths = [volume(self.side_digits[x]) for x in (side, 1 - side)]
        return *(digit.extent for digit in self.batch), *lengths

    def matrix_of(self, view: View, side: int, inner: Layout) -> Array:
        """A factor of a product as `[*batch, side, inner]`."""
        return arranged(view, [*((digit,) for digit in self.batch), self.side_digits[side], inner])

    def array_of(self, term: Instruction) -> Array:
        """A term that no product enters, as `[*batch, rows, columns]` with ones where it does not vary."""
        for x in post_order([term], self._arrays):
            if x in self.views:
                array = self.matrix_of(self.views[x], SIDES[0], self.side_digits[1])
            elif x.opcode == "constant":
                array = Array(x.with_operands(())).reshape(*[1] * len(self.extents(0)))
            else:
                array = applied(x, [self._arrays[operand] for operand in x.operands])
            self._arrays[x] = array
        return self._arrays[term]

    def is_input(self, term: Instruction) -> bool:
        """Whether a kernel reads the term from an array, since it is stored or varies along one side only."""
        if term.opcode == "constant":
            return False
        return term in self.views or self.sides[term] != BOTH_SIDES

    def cone(self, roots: Iterable[Instruction]) -> Iterator[Instruction]:
        """What a kernel needs for the roots, operands first: its inputs, products, constants and ops."""
        roots = list(roots)
        inputs = dict.fromkeys(filter(self.is_input, post_order(roots)))
        own = list(post_order(roots, inputs))
        used = {*roots, *(operand for x in own for operand in x.operands)}
        return itertools.chain((x for x in inputs if x in used), own)


def applied(term: Instruction, operands: Sequence[Array]) -> Array:
    """A term's op on arrays of one rank, which broadcast as in NumPy."""
    shape = tuple(map(max, zip(*(x.shape for x in operands), strict=True)))
    aligned = [x.broadcast_to(shape).instruction for x in operands]
    return Array(term.changed(Shape(term.element_type, shape), aligned))
