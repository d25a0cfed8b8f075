"""Emits expressions for one work item. All arithmetic is scalar; only memory accesses are wide."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from codegen.ir import BOOL, Type, Value
from codegen.ir.arithmetic import known
from codegen.ir.grid import WIDEST_ACCESS, GridBuilder
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Buffer, scratch_for
from codegen.tensor.index import ZERO, Axis, Index, Place, compose
from codegen.tensor.integers import ceil_divide, power_below, round_up
from codegen.tensor.scope import Given, Scope


def aligned(byte_count: int) -> int:
    return round_up(byte_count, WIDEST_ACCESS)


def _run_key(buffer: Buffer, offset: Index) -> Hashable:
    """What the reads of neighbouring elements have in common."""
    return buffer, frozenset(offset.terms.items())


def _access_width(buffer: Buffer, offset: Index, count: int) -> int:
    """The most elements, up to `count`, that one access can take at any multiple of them from `offset`."""
    width = min(count, WIDEST_ACCESS // buffer.type.element_bytes)
    while any(factor % width for factor in offset.terms.values()):
        width //= 2
    return width


def _neighbours(offset: Index, lane: Axis) -> int:
    """How many neighbouring elements the lanes read. Several lanes may take fields of the same one."""
    if offset.stride(lane) is not None:
        return lane.extent if offset.stride(lane) in (1, -1, 2) else 1
    first, last = (offset.substitute({lane: ZERO + number}) for number in (0, lane.high))
    count = (last - first).constant + 1
    return power_below(count) if first.terms == last.terms and count <= lane.extent else 1


class GridScope(Scope):
    """The scope of one work item, which also knows its place in the grid and hands out shared memory."""

    builder: GridBuilder

    def __init__(
        self, builder: GridBuilder, pointers: Mapping[Buffer, Value], grid: Grid, shared_start: int = 0
    ) -> None:
        """The sweep may use the shared memory from `shared_start` on."""
        super().__init__(builder, pointers)
        self.grid = grid
        self.item = self.bind(builder.item, grid.group_size)
        self.group = ZERO
        self._shared_start = self._shared_top = shared_start
        self._wide_reads: dict[Hashable, int] = {}

    # Control flow

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return nullcontext() if known(condition) else self.builder.if_(condition)

    def is_below(self, position: Index, extent: int) -> Value:
        return self.builder.constant(True, BOOL) if position.high < extent else self.value(position) < extent

    def clamp(self, position: Index, extent: int) -> Index:
        """The position, or the last one below `extent` if it lies beyond."""
        if position.high < extent:
            return position
        return self.bind(self.builder.minimum(self.value(position), extent - 1), extent)

    @contextmanager
    def within(self, position: Index, extent: int) -> Iterator[Index]:
        """Run only where the position is below `extent`."""
        with self.when(self.is_below(position, extent)):
            yield position if position.high < extent else self.bind(self.value(position), extent)

    @contextmanager
    def loop(self, count: int) -> Iterator[Index]:
        with self.builder.loop(0, count) as counter:
            yield self.bind(counter, count)

    @contextmanager
    def share(self, count: int) -> Iterator[Index]:
        """A loop whose trips the group's items divide among them."""
        size = self.grid.group_size
        with self.loop(ceil_divide(count, size)) as trip:
            with self.within(trip * size + self.item, count) as index:
                yield index

    @property
    def thread(self) -> Index:
        """The work item's number in the whole grid."""
        return self.group * self.grid.group_size + self.item

    # Memory

    def shared(self, type: Type, size: int) -> Buffer:
        """A new array in shared memory."""
        buffer = scratch_for(type, size)
        byte_count = aligned(size * buffer.type.element_bytes)
        self.pointers[buffer] = self.builder.shared_memory(self._shared_top, byte_count)
        self._shared_top += byte_count
        return buffer

    @property
    def holds_shared_memory(self) -> bool:
        return self._shared_top > self._shared_start

    @contextmanager
    def borrowing_shared(self) -> Iterator[None]:
        """Shared arrays made in here end with it, at a barrier."""
        top = self._shared_top
        yield
        self.builder.barrier()
        self._shared_top = top

    def _load(self, buffer: Buffer, offset: Index, width: int) -> Value:
        since = self._since if buffer.is_stable else None
        type = buffer.type.with_lanes(width)
        return self.builder.load(type, self.pointers[buffer], self.value(offset), since=since)

    def _load_around(self, buffer: Buffer, offset: Index, is_ragged: bool) -> tuple[Value, int]:
        """The load that has an element, and its lane there. Neighbours share one wide load."""
        width = self._wide_reads.get(_run_key(buffer, offset), 1)
        lane = offset.constant % width
        start = offset - lane
        is_inside = start.low >= 0 and start.high + width <= buffer.size
        if width == 1 or (not is_inside and buffer.size % width):
            return super().read(buffer, offset, is_ragged), 0
        if not is_inside:
            # An aligned run lies wholly inside the buffer or wholly outside, where any value will do.
            nearest = self.builder.minimum(self.builder.maximum(self.value(start), 0), buffer.size - width)
            start = self.bind(nearest, buffer.size - width + 1)
        return self._load(buffer, start, width), lane

    def read(self, buffer: Buffer, offset: Index, is_ragged: bool = True) -> Value:
        return self.builder.extract(*self._load_around(buffer, offset, is_ragged))

    def read_run(self, buffer: Buffer, start: Index, count: int) -> list[Value]:
        """Consecutive elements. `count` is a power of two that divides the constant of `start`."""
        width = _access_width(buffer, start, count)
        vectors = [self._load(buffer, start + first, width) for first in range(0, count, width)]
        return [self.builder.extract(vector, lane) for vector in vectors for lane in range(width)]

    def write_run(self, buffer: Buffer, start: Index, values: Sequence[Value]) -> None:
        """Write consecutive elements, whose count is a power of two."""
        width = _access_width(buffer, start, len(values))
        while start.constant % width:
            width //= 2
        for first in range(0, len(values), width):
            vector = self.builder.pack([x.convert(buffer.type) for x in values[first : first + width]])
            self.builder.store(vector, self.pointers[buffer], self.value(start + first))

    # Several points at once

    def run_lanes(
        self, body: Body, at: Place, lane: Axis, given: Sequence[Given] = (), stores_if: Value | None = None
    ) -> list[list[Value]]:
        """Run the body for each value of `lane`, an axis that has none, with accesses as wide as can be.

        All reads precede all stores. `given` and the result, the body's values, have one entry per lane.
        """
        if lane.extent > 1:
            self._widen_reads(body, at, lane)
        offsets = body.offsets(at)
        sources = {axis: source for offset in offsets for axis, source in offset.sources().items()}
        roots = [*(store.value for store in body.stores), *body.values]
        index_for = functools.cache(self.bind)
        lanes = []
        for number in range(lane.extent):
            fixed = {lane: ZERO + number}
            own = given[number] if given else None
            values = self.evaluate([*roots, *sources.values()], compose(at, fixed), own)
            pairs = zip(sources, values[len(roots) :], strict=True)
            bound = {axis: index_for(value, axis.extent) for axis, value in pairs}
            lanes.append((values, [offset.substitute(fixed | bound) for offset in offsets]))
        with nullcontext() if stores_if is None or not body.stores else self.when(stores_if):
            for number, store in enumerate(body.stores):
                self._write_lanes(store.buffer, [(places[number], x[number]) for x, places in lanes])
        return [values[len(body.stores) : len(roots)] for values, _ in lanes]

    def start_reads(self, body: Body, at: Place, lane: Axis) -> None:
        """Do the loads of a later `run_lanes` now, which then finds them done."""
        if lane.extent > 1:
            self._widen_reads(body, at, lane)
        for number in range(lane.extent):
            place = compose(at, {lane: ZERO + number})
            for node, offset in body.reads(place):
                if sources := offset.sources():
                    self.values.update(
                        zip(sources, self.evaluate(list(sources.values()), place), strict=True)
                    )
                if node.buffer.is_stable:
                    self._load_around(node.buffer, offset, is_ragged=True)

    def _widen_reads(self, body: Body, at: Place, lane: Axis) -> None:
        """Note the reads whose lanes are neighbours, for `read`."""
        for node, offset in body.reads(at):
            if node.buffer.is_stable and (count := _neighbours(offset, lane)) > 1:
                # As `evaluate` will have it, since two substitutions may simplify further than one.
                start = node.offset.substitute(compose(at, {lane: ZERO}))
                width = _access_width(node.buffer, start, count)
                self._wide_reads[_run_key(node.buffer, start)] = width

    def _write_lanes(self, buffer: Buffer, writes: Sequence[tuple[Index, Value]]) -> None:
        writes = sorted(writes, key=lambda write: write[0].constant)
        start = writes[0][0]
        if all(offset == start + number for number, (offset, _) in enumerate(writes)):
            self.write_run(buffer, start, [value for _, value in writes])
            return
        for offset, value in writes:
            self.write(buffer, offset, value)
