"""Turns expressions into kernel IR, for the schedules of every kind of target."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from codegen.ir import BOOL, I32, I64, Builder, Type, Value
from codegen.tensor import lanes as lane_ops
from codegen.tensor.expression import Apply, Buffer, Choose, Expression, Position, Read, Step, specialize
from codegen.tensor.index import ZERO, Atom, Axis, Index, Place, lane_axis
from codegen.tensor.problems import Store
from codegen.tensor.skipped_arms import Arm, with_long_arms

_NEAR_BYTES = 256
"""A masked load further outside its buffer is pointed into it, as one on an unmapped page is very slow."""
Given = Mapping[Any, Value]
"""Values that the schedule supplies for some expressions, mostly placeholders."""


def _lane_offsets(index: Index) -> list[int] | None:
    """`lane_offsets`, with a quick answer for the many indices that have a plain axis."""
    for atom in index.terms:
        if isinstance(atom, Axis) and not atom.is_lane:
            return None
    return lane_ops.lane_offsets(index)


def _consecutive_lanes(varying: Index) -> int:
    """How many lanes the varying part of an offset has, if they lie one after another. Otherwise 0."""
    if len(varying.terms) != 1:
        return 0 if varying.terms else 1
    ((atom, factor),) = varying.terms.items()
    return atom.extent if factor == 1 and isinstance(atom, Axis) and atom.is_lane else 0


def _varying_nodes(steps: Sequence[Step], given: Mapping[Expression, Value]) -> set[Expression]:
    """Those that may differ between lanes."""
    varying = {node for node, value in given.items() if value.type.lanes > 1}
    for node, indices, operands in steps:
        axes = (axis for index in indices for axis in index.axes())
        if not varying.isdisjoint(operands) or any(axis.is_lane or axis.source in varying for axis in axes):
            varying.add(node)
    return varying


class Scope:
    """What a schedule emits code through: it evaluates expressions and does stores, at a place in its loops.

    It knows the addresses of the kernel's buffers and the values of the axes bound so far. Each load becomes
    a broadcast, contiguous, shuffled or gathered one, by how its offset depends on the lane.
    """

    def __init__(self, builder: Builder, pointers: Mapping[Buffer, Value]) -> None:
        self.builder = builder
        self.pointers = dict(pointers)
        self.values: dict[Axis, Value] = {}
        self._since = builder.fence()

    def bind(self, value: Value, extent: int) -> Index:
        """An index for a value that lies in `range(extent)`."""
        if value.op == "constant":
            return Index({}, value.attribute)
        axis = Axis(extent)
        self.values[axis] = value
        return axis.index

    # Indices

    def _varies(self, atom: Atom) -> bool:
        if isinstance(atom, Axis):
            return atom.is_lane or self.values[atom].type.lanes > 1
        return any(map(self._varies, atom.dividend.terms))

    def _separate(self, index: Index) -> tuple[Index, Index]:
        """The part that all lanes share, and the rest."""
        varying = {atom: factor for atom, factor in index.terms.items() if self._varies(atom)}
        if not varying:
            return index, ZERO
        if len(varying) == len(index.terms) and not index.constant:
            return ZERO, index
        shared = {atom: factor for atom, factor in index.terms.items() if atom not in varying}
        return Index(shared, index.constant), Index(varying)

    def _narrowest(self, index: Index) -> Type:
        """The narrowest type for an index. Sums wrap, so only the result and the dividends have to fit."""
        parts = [index, *(division.dividend for division in index.divisions())]
        return I32 if all(part.low >= -(2**31) and part.high < 2**31 for part in parts) else I64

    def _atom(self, atom: Atom, type: Type) -> Value:
        if isinstance(atom, Axis):
            if atom.is_lane:
                return self.builder.constant_vector(range(atom.extent), type)
            return self.values[atom].convert(type)
        return atom.apply(self._sum(atom.dividend, type).convert(type.with_kind("unsigned"))).convert(type)

    def _sum(self, index: Index, type: Type) -> Value:
        if not index.terms:
            return self.builder.constant(index.constant, type)
        offsets = _lane_offsets(index)
        if offsets is not None:
            return self.builder.constant_vector(offsets, type)
        binary = self.builder.binary
        terms = [binary("multiply", self._atom(atom, type), factor) for atom, factor in index.terms.items()]
        if len(terms) > 1:
            # Outer loops' terms come first, so that their sum leaves the inner loops.
            terms.sort(key=lambda term: (term.type.lanes, term.block.depth))
        total = terms[0]
        for term in terms[1:]:
            total = binary("add", total, term)
        return binary("add", total, index.constant)

    def value(self, index: Index) -> Value:
        """Emit an index, as a scalar of the index type or a vector that is as narrow as it can be."""
        if not index.terms:
            return self.builder.index(index.constant)
        value = self._exact(index)
        return self.builder.index(value) if value.type.lanes == 1 else value

    def _exact(self, index: Index) -> Value:
        """Emit an index in a type that holds it. Far outside an array, that may be wider than an address."""
        may_narrow = self.builder.index_type is I32 or any(map(self._varies, index.terms))
        return self._sum(index, self._narrowest(index) if may_narrow else I64)

    def _holds(self, condition: Index) -> Value:
        """Whether an index is not negative."""
        offsets = _lane_offsets(condition)
        if offsets is not None:
            return self.builder.constant_vector([offset >= 0 for offset in offsets], BOOL)
        return self._exact(condition) >= 0

    # Memory

    def _pointer_to(self, buffer: Buffer, offset: Index) -> Value:
        """The address at an offset that all lanes share."""
        pointer = self.pointers[buffer]
        if offset.terms:
            varying = Index(offset.terms) if offset.constant else offset
            pointer = self.builder.offset(pointer, self.value(varying), buffer.type)
        return self.builder.offset(pointer, offset.constant, buffer.type)

    def _is_inside(self, offset: Index, buffer: Buffer) -> Value:
        return self._holds(offset) & self._holds(buffer.size - 1 - offset)

    def _gather(self, buffer: Buffer, shared: Index, varying: Index) -> Value:
        """Read each lane at its own offset, all of whose range lies in the buffer."""
        builder, type = self.builder, buffer.type
        size = varying.high - varying.low + 1
        start = builder.offset(self.pointers[buffer], self.value(shared), type)
        positions = self.value(varying)
        if not buffer.is_stable:
            return builder.gather(type, start, positions)
        if not lane_ops.suits_look_up(type, size, positions.type.lanes, builder.target):
            return builder.gather(type, start, positions, self._since)

        def load(first: int, length: int) -> Value:
            return builder.load(type.with_lanes(length), start, varying.low + first, since=self._since)

        return lane_ops.look_up(positions - varying.low, size, builder.target.lanes(type.element_bytes), load)

    def read(self, buffer: Buffer, offset: Index, is_ragged: bool = True) -> Value:
        """Load by the cheapest means. If `is_ragged`, some lanes may be inside the buffer and others not."""
        builder = self.builder
        pointer = self.pointers[buffer]
        since = self._since if buffer.is_stable else None
        is_safe = buffer.holds(offset)
        shared, varying = self._separate(offset)
        if is_safe and (lanes := _consecutive_lanes(varying)):
            return builder.load(buffer.type.with_lanes(lanes), self._pointer_to(buffer, shared), since=since)
        offsets = lane_ops.lane_offsets(varying) if varying.terms else [0]
        width = builder.target.lanes(buffer.type.element_bytes)
        windows = offsets and lane_ops.covering_windows(offsets, width, builder.target)
        if not offsets or not windows:
            if is_safe:
                return self._gather(buffer, shared, varying)
            safe = builder.select(self._is_inside(offset, buffer), self.value(offset), 0)
            return builder.gather(buffer.type, pointer, safe, since)
        base = self.value(shared)
        first, last = min(offsets), max(offsets)
        if not is_safe and (first == last or not is_ragged) and last - first < buffer.size:
            base = builder.minimum(builder.maximum(base, -first), buffer.size - 1 - last)
            is_safe = True
        elif (
            not is_safe
            and max(-offset.low, offset.high - buffer.size) * buffer.type.element_bytes > _NEAR_BYTES
        ):
            overlaps = self._holds(shared + last) & self._holds(buffer.size - 1 - first - shared)
            base = builder.select(overlaps, base, -first)

        def load(start: int, length: int) -> Value:
            mask = None if is_safe else self._is_inside(shared + start + lane_axis(length).index, buffer)
            return builder.load(buffer.type.with_lanes(length), pointer, base + start, mask, since)

        if len(offsets) == windows[0][1] and offsets == list(range(first, last + 1)):
            return load(*windows[0])
        return lane_ops.assemble(offsets, windows, load)

    def address(self, buffer: Buffer, offset: Index, at: Place) -> Value:
        """Where an element is. The offset is the same in all lanes."""
        offset = offset.substitute(at)
        computed = offset.sources()
        self.values.update(zip(computed, self.evaluate(list(computed.values()), at), strict=True))
        return self.builder.offset(self.pointers[buffer], self.value(offset), buffer.type)

    def write(self, buffer: Buffer, offset: Index, value: Value) -> None:
        """Store a value, at an offset inside the buffer that differs between lanes. Booleans become bytes."""
        builder = self.builder
        pointer = self.pointers[buffer]
        value = value.convert(buffer.type) if value.type.kind == "bool" else value
        shared, varying = self._separate(offset)
        if lanes := _consecutive_lanes(varying):
            builder.store(builder.splat(value, lanes), self._pointer_to(buffer, shared))
            return
        offsets = lane_ops.lane_offsets(varying)
        base = self.value(shared)
        if offsets is None:
            computed = self.value(varying)
            for lane in range(computed.type.lanes):
                element = builder.extract(value, lane)
                builder.store(element, pointer, base + builder.index(builder.extract(computed, lane)))
            return
        value = builder.splat(value, len(offsets))
        for run in lane_ops.consecutive_runs(offsets):
            builder.store(builder.shuffle(value, run), pointer, base + offsets[run[0]])

    def read_each(self, types: Sequence[Type], buffers: Sequence[Buffer], offset: Index) -> list[Value]:
        """Read back values of some types, which lie at the same offset in a buffer of scratch each."""
        return [self.read(buffer, offset).convert(type) for type, buffer in zip(types, buffers, strict=True)]

    def write_each(self, buffers: Sequence[Buffer], offset: Index, values: Iterable[Value]) -> None:
        for buffer, value in zip(buffers, values, strict=True):
            self.write(buffer, offset, value)

    # Expressions

    def evaluate(self, roots: Sequence[Expression], at: Place, given: Given | None = None) -> list[Value]:
        """The roots' values. One that is the same in all lanes is a scalar."""
        values = dict(given or {})
        steps = specialize(roots, at, given)
        conditions = [
            x for node, indices, _ in steps if indices and isinstance(node, Choose) for x in indices
        ]
        axes = [axis for condition in conditions for axis in condition.axes()]
        is_ragged = any(axis.is_lane for axis in axes)
        if not is_ragged and any(axis.source for axis in axes):
            is_ragged = not _varying_nodes(steps, values).isdisjoint(axis.source for axis in axes)
        self._run(with_long_arms(steps, roots, self.builder.target), values, is_ragged)
        return [values[root] for root in roots]

    def _run(self, steps: Sequence[Step | Arm], values: dict[Expression, Value], is_ragged: bool) -> None:
        for step in steps:
            if isinstance(step, Arm):
                step.emit(values, lambda inner: self._run(inner, values, is_ragged))
                continue
            node, indices, operands = step
            if isinstance(node, Apply):
                values[node] = node.function(self.builder, [*map(values.__getitem__, operands)])
                continue
            for index in indices:
                if index.has_source:
                    self.values.update({axis: values[source] for axis, source in index.sources().items()})
            if isinstance(node, Read):
                values[node] = self.read(node.buffer, indices[0], is_ragged)
            elif isinstance(node, Position):
                values[node] = self._sum(indices[0], self._narrowest(indices[0]))
            elif indices:
                holds = self.builder.constant(True, BOOL)
                for condition in indices:
                    holds &= self._holds(condition)
                values[node] = self.builder.select(holds, values[operands[0]], values[operands[1]])
            else:
                values[node] = values[operands[0]]

    def perform(
        self,
        stores: Sequence[Store],
        at: Place,
        given: Given | None = None,
        also: Sequence[Expression] = (),
    ) -> list[Value]:
        """Do the stores, after all reads. Returns the values of `also`."""
        offsets = [store.offset.substitute(at) for store in stores]
        sources = {axis: source for offset in offsets for axis, source in offset.sources().items()}
        values = self.evaluate([*sources.values(), *(store.value for store in stores), *also], at, given)
        self.values.update(zip(sources, values, strict=False))
        for store, offset, value in zip(stores, offsets, values[len(sources) :], strict=False):
            self.write(store.buffer, offset, value)
        return values[len(sources) + len(stores) :]
