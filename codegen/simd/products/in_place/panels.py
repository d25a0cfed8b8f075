"""Copies the part of an operand that one block needs into scratch, with its padding written out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from codegen.ir import BOOL, VOID, Value
from codegen.simd.loops import AxisLoop, walk
from codegen.simd.map import MapLoops
from codegen.targets.target import Target
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Apply, Buffer, Choose, Expression, Read, specialize, zero
from codegen.tensor.index import ZERO, Axis, Index, Place, compose, flatten
from codegen.tensor.problems import Store
from codegen.tensor.scope import Scope

_TRUE = Apply(BOOL, lambda builder, _: builder.constant(True, BOOL), cost=0)
_FALSE = zero(BOOL)


def moved_bytes(target: Target) -> int:
    """How many bytes a plain copy takes at a time, or 0 if the target may know only single elements."""
    is_wide = target.matrix_units or target.vector_bytes or target.integer_vector_bytes
    return target.costs.simd.panel_copy_bytes if is_wide else 0


def _is_uniform(value: Expression, at: Place, axes: Sequence[Axis]) -> bool:
    return all(index.stride(axis) == 0 for index in Body(values=[value]).indices(at) for axis in axes)


def _move(scope: Scope, destination: Value, source: Value, size: int) -> None:
    """Copy bytes as words at any address. Without vectors LLVM may take a vector of bytes apart."""
    builder = scope.builder
    byte = Axis(size)
    for point in walk(scope, [AxisLoop(byte, moved_bytes(builder.target))], Body(), {}):
        count = point.offsets[byte].extent
        start = scope.value(point.at[byte].substitute({point.offsets[byte]: ZERO}))
        type = f"i{8 * count}" if count % 4 else f"<{count // 4} x i32>"
        text = f"%bits = load {type}, ptr %from, align 1\nstore {type} %bits, ptr %to, align 1"
        places = {"from": builder.offset(source, start), "to": builder.offset(destination, start)}
        builder.spelled(text, VOID, **places)


def _worst_case(choice: Choose, at: Place, axes: Sequence[Axis]) -> Expression | None:
    """Whether a choice's conditions hold all along some axes, if a test at their ends can tell."""
    conditions = []
    for condition in (index.substitute(at) for index in choice.indices):
        strides = {axis: condition.stride(axis) for axis in axes}
        if condition.sources() or None in strides.values():
            return None
        ends = {axis: ZERO + (axis.high if (stride or 0) < 0 else 0) for axis, stride in strides.items()}
        conditions.append(condition.substitute(ends))
    return Choose(conditions, _TRUE, _FALSE)


class _Copier:
    """Fills a panel, whose axes are in row-major order. Choices become branches wherever they can."""

    def __init__(self, scope: Scope, panel: Buffer, axes: Sequence[Axis]) -> None:
        self.scope = scope
        self.builder = scope.builder
        self.panel = panel
        self.offset = flatten(axes)
        self.lanes = moved_bytes(self.builder.target) // panel.type.element_bytes

    def copy(self, value: Expression, at: Place, axes: Sequence[Axis], tries_whole: bool = False) -> None:
        """Copy along the last axes. With `tries_whole`, a part that no choice cuts gets code of its own."""
        node, indices, operands = specialize([value], at)[-1]
        if isinstance(node, Read) and not node.offset.sources() and self._copy_read(node, at, axes):
            return
        if not isinstance(node, Choose):
            return self._compute(node, at, axes)
        if not indices:
            return self.copy(operands[0], at, axes, tries_whole)
        is_uniform = _is_uniform(Choose(node.indices, _TRUE, _FALSE), at, axes)
        holds = _worst_case(node, at, axes) if is_uniform or tries_whole else None
        if holds is None and len(axes) == 1:
            return self._compute(node, at, axes)
        if holds is None:
            for inner in self._walk(axes[:1], at):
                self.copy(node, inner, axes[1:])
            return
        with self.builder.if_(*self.scope.evaluate([holds], {})):
            self.copy(operands[0], at, axes)
        with self.builder.else_():
            self.copy(operands[1] if is_uniform else node, at, axes)

    def _walk(self, axes: Sequence[Axis], at: Place, unroll: bool = False) -> Iterator[Place]:
        for point in walk(self.scope, list(map(AxisLoop, axes)), Body(), at, unroll=unroll):
            yield point.at

    def _compute(self, value: Expression, at: Place, axes: Sequence[Axis]) -> None:
        store = Store(self.panel, self.offset, value)
        if self.lanes > 1 and len(axes) == 1 and _is_uniform(value, at, axes):
            loop = AxisLoop(axes[0], min(self.lanes, axes[0].extent), is_vector=True)
            for point in walk(self.scope, [loop], Body([store]), at):
                self.scope.perform([store], point.at)
        else:
            MapLoops(axes, [store], self.builder.target, at).emit(self.scope)

    def _copy_read(self, read: Read, at: Place, axes: Sequence[Axis]) -> bool:
        """Copy a strided read. The branches keep it inside its buffer, which its range does not show."""
        offset = read.offset.substitute(at)
        if any(offset.stride(axis) is None for axis in axes):
            return False
        outer, run = list(axes), 1
        while outer and offset.stride(outer[-1]) == run:
            run *= outer.pop().extent
        if self.lanes > 1 and run > 1:
            start = compose(at, dict.fromkeys(axes[len(outer) :], ZERO))
            for inner in self._walk(outer, start, unroll=run <= self.lanes):
                source = self.scope.address(read.buffer, read.offset, inner)
                destination = self.scope.address(self.panel, self.offset, inner)
                _move(self.scope, destination, source, run * read.type.element_bytes)
            return True
        along = Index({axis: stride for axis in axes if (stride := offset.stride(axis))})
        view = Buffer(read.type, along.high - along.low + 1)
        self.scope.pointers[view] = self.scope.address(read.buffer, offset - along + along.low, {})
        self._compute(Read(view, along - along.low), at, axes)
        return True


def fill_panel(
    scope: Scope, panel: Buffer, sides: Sequence[Axis], axes: Sequence[Axis], operand: Expression, at: Place
) -> None:
    """Write an operand along `sides` and then `axes`, in row-major order. `at` gives its own axes.

    At each point of `sides` one test finds whether any padding is in reach.
    """
    copier = _Copier(scope, panel, [*sides, *axes])
    axes = [axis for axis in axes if axis.extent > 1] or [Axis(1)]
    for point in walk(scope, list(map(AxisLoop, sides)), Body(), at, unroll=False):
        copier.copy(operand, point.at, axes, tries_whole=not scope.builder.target.saves_code)
