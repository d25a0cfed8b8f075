"""The schedule of stable argsorts: ranking or radix sort for unsigned keys, else merge sort.

If only the first elements of a row are wanted, they are extracted one by one, or selected and then sorted.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from codegen.ir import BOOL, I32, U32, U64, Type, Value
from codegen.simd import selection
from codegen.simd.loops import Blocking, MovingView, nest, walk
from codegen.simd.map import MapLoops
from codegen.simd.sweeps import SimdSchedule, TaskSweep, in_sequence, tasks_for
from codegen.targets.target import Target
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Buffer, Expression, Position, Read, scratch_for
from codegen.tensor.index import Axis, Place, flatten, volume
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.problems import Argsort, Store, joining
from codegen.tensor.scope import Scope
from codegen.tensor.totals import Variables, choose, lexicographically_less

_DIGIT_BITS = 8
_BUCKETS = 1 << _DIGIT_BITS
_NO_POSITION = 2**31 - 1
_PART_GRANULE = 256
"""The parts of a long row start at multiples of this, which whole vectors fill."""


def _extraction_work(length: int, count: int, target: Target) -> int:
    costs = target.costs.simd
    vectors = ceil_divide(length, target.lanes(4))
    return count * (costs.extraction_vector_work * vectors + costs.extraction_round_work)


def _sorting_work(length: int, target: Target) -> int:
    return target.costs.simd.sort_element_work * length


def _selection_work(length: int, target: Target) -> float:
    costs = target.costs.simd
    return costs.selection_row_work + costs.selection_element_work * length


class _RowSorter:
    """Sorts the first `length` keys in scratch. `sort` writes the problem's `count` positions to `output`."""

    def __init__(self, problem: Argsort, keys: Sequence[Buffer], length: int, target: Target) -> None:
        self.problem = problem
        self.keys = keys
        self.length, self.count = length, problem.count
        self.lanes = target.lanes(4)
        self.costs = costs = target.costs.simd
        self.work = _sorting_work(length, target)
        has_unsigned_keys = problem.precedes is None
        if _has_one_unsigned_key(problem) and _extraction_work(length, self.count, target) < self.work:
            self.sort = self._extract
            self.scratch = []
            self.work = _extraction_work(length, self.count, target)
        elif has_unsigned_keys and length <= target.vector_bytes // 4 * costs.longest_ranked_row:
            self.sort = self._rank
            self.scratch = [scratch_for(I32, length) for _ in range(2)]
        elif has_unsigned_keys and length >= costs.shortest_radix_row:
            self.sort = self._radix_sort
            self.scratch = [scratch_for(U64, 2 * length), scratch_for(I32, 4 * _BUCKETS)]
        else:
            self.sort = self._merge_sort
            self.scratch = [scratch_for(I32, 2 * length)]

    def _keys_at(self, scope: Scope, position: Value, lanes: int = 1) -> list[Value]:
        load = scope.builder.load
        loaded = [
            load(buffer.type.with_lanes(lanes), scope.pointers[buffer], position) for buffer in self.keys
        ]
        return [x.ne(0) if key.type is BOOL else x for x, key in zip(loaded, self.problem.keys, strict=True)]

    def _elements_at(self, scope: Scope, start: Value, lanes: int = 1) -> list[Value]:
        """Consecutive keys, and after them their positions, which break ties."""
        positions = scope.builder.constant_vector(range(lanes), I32) + start.convert(I32)
        return [*self._keys_at(scope, start, lanes), positions]

    def _extract(self, scope: Scope, output: Value) -> None:
        """Search the row for the least element after the last one found. No branch depends on a key."""
        builder, length = scope.builder, self.length
        lanes = min(self.lanes, length)
        type = self.keys[0].type
        last = Variables([builder.constant(0, type), builder.constant(-1, I32)])
        with builder.loop(0, self.count) as slot:
            found = last.values
            none = builder.constant(-1, type), builder.constant(_NO_POSITION, I32)
            best = Variables(builder.splat(x, lanes) for x in none)
            # Going backwards, the earlier of two equal keys wins, and the highest key still beats none.
            with builder.loop(0, length, lanes) as passed:
                elements = self._elements_at(scope, builder.maximum(length - lanes - passed, 0), lanes)
                wins = lexicographically_less(found, elements) & (elements[0] <= best.values[0])
                best.set(choose(wins, elements, best.values))
            keys, positions = best.values
            (key,) = lane_ops.fold_lanes([keys], joining("minimum"))
            ties = builder.select(keys.eq(key), positions, _NO_POSITION)
            (position,) = lane_ops.fold_lanes([ties], joining("minimum"))
            builder.store(position, output, slot)
            last.set([key, position])

    def _rank(self, scope: Scope, output: Value) -> None:
        """Count, for many elements at once, those that precede each. No branch depends on a key."""
        builder, length = scope.builder, self.length
        ranks, order = (scope.pointers[buffer] for buffer in self.scratch)
        stretches = ceil_divide(length, self.lanes * self.costs.most_ranked_registers)
        lanes = min(length, round_up(ceil_divide(length, stretches), self.lanes))
        with builder.loop(0, length, lanes) as stretch:
            start = builder.minimum(stretch, length - lanes)
            elements = self._elements_at(scope, start, lanes)
            counts = builder.variable(0, I32.with_lanes(lanes))
            with builder.loop(0, length) as position:
                precedes = lexicographically_less(self._elements_at(scope, position), elements)
                counts.set(counts.value + precedes.convert(I32))
            builder.store(counts.value, ranks, start)
        with builder.loop(0, length) as position:
            builder.store(position.convert(I32), order, builder.load(I32, ranks, position))
        with builder.loop(0, self.count) as slot:
            builder.store(builder.load(I32, order, slot), output, slot)

    def _merge_sort(self, scope: Scope, output: Value) -> None:
        builder, length = scope.builder, self.length
        precedes = self.problem.precedes or lexicographically_less
        first = scope.pointers[self.scratch[0]]
        with builder.loop(0, length) as position:
            builder.store(position.convert(I32), first, position)
        buffers = builder.variable(first), builder.variable(builder.offset(first, length, I32))
        with builder.loop(0, (length - 1).bit_length()) as level:
            source, destination = (buffer.value for buffer in buffers)
            with builder.loop(0, ((length - 1) >> (level + 1)) + 1) as pair:
                start = pair << (level + 1)
                middle, stop = (builder.minimum(start + (runs << level), length) for runs in (1, 2))
                left, right = builder.variable(start), builder.variable(middle)
                with builder.loop(start, stop) as slot:
                    i, j = left.value, right.value
                    earlier, later = (builder.load(I32, source, builder.minimum(x, stop - 1)) for x in (i, j))
                    overtakes = precedes(self._keys_at(scope, later), self._keys_at(scope, earlier))
                    takes_later = (i >= middle) | ((j < stop) & overtakes)
                    builder.store(builder.select(takes_later, later, earlier), destination, slot)
                    left.set(i + builder.index(~takes_later))
                    right.set(j + builder.index(takes_later))
            buffers[0].set(destination)
            buffers[1].set(source)
        with builder.loop(0, self.count) as slot:
            builder.store(builder.load(I32, buffers[0].value, slot), output, slot)

    def _radix_sort(self, scope: Scope, output: Value) -> None:
        """Sort by one digit at a time, from the least. An item holds 32 bits of a key above the position."""
        builder, length = scope.builder, self.length
        first, counts = (scope.pointers[buffer] for buffer in self.scratch)
        items, spare = builder.variable(first), builder.variable(builder.offset(first, length, U64))
        words = [(key, shift) for key in reversed(self.keys) for shift in range(0, key.type.bits, 32)]
        for number, (key, shift) in enumerate(words):
            digits = min(key.type.bits, 32) // _DIGIT_BITS
            with builder.loop(0, digits * _BUCKETS, self.lanes) as bucket:
                builder.store(builder.constant(0, I32.with_lanes(self.lanes)), counts, bucket)
            with builder.loop(0, length) as slot:
                position = (builder.load(U64, items.value, slot) if number else slot).convert(U32)
                word = (builder.load(key.type, scope.pointers[key], position) >> shift).convert(U64) << 32
                builder.store(word | position.convert(U64), items.value, slot)
                for digit in range(digits):
                    _take_next(builder.offset(counts, digit * _BUCKETS, I32), word, builder.index(digit))
            with builder.loop(0, digits) as place:
                source, destination = items.value, spare.value
                with builder.if_(_distribute(source, destination, counts, place, length)):
                    items.set(destination)
                    spare.set(source)
        with builder.loop(0, self.count) as slot:
            builder.store(builder.load(U64, items.value, slot).convert(I32), output, slot)


def _bucket(item: Value, place: Value) -> Value:
    return (item >> (place * _DIGIT_BITS + 32).convert(U64)) & (_BUCKETS - 1)


def _take_next(counts: Value, item: Value, place: Value) -> Value:
    """Add one to the count of the item's bucket, and return what it was."""
    count = item.builder.load(I32, counts, _bucket(item, place))
    item.builder.store(count + 1, counts, _bucket(item, place))
    return count


def _distribute(source: Value, destination: Value, counts: Value, place: Value, length: int) -> Value:
    """Order the items by one digit, unless they all share it. Returns whether they moved."""
    builder = source.builder
    counts = builder.offset(counts, place * _BUCKETS, I32)
    differ = builder.load(I32, counts, _bucket(builder.load(U64, source), place)).ne(length)
    with builder.if_(differ):
        total = builder.variable(0, I32)
        with builder.loop(0, _BUCKETS) as bucket:
            count = builder.load(I32, counts, bucket)
            builder.store(total.value, counts, bucket)
            total.set(total.value + count)
        with builder.loop(0, length) as slot:
            item = builder.load(U64, source, slot)
            builder.store(item, destination, _take_next(counts, item, place))
    return differ


class _Selection:
    """Scratch for up to `length` keys and their positions, among which `run` keeps the first `count`."""

    def __init__(self, type: Type, length: int, count: int, target: Target) -> None:
        self.count = count
        self.keys = scratch_for(type, length + target.lanes(4))
        self.positions = scratch_for(I32, length)
        self.minima = scratch_for(type, min(selection.group_count(count, target), length))
        self.scratch = [self.keys, self.positions, self.minima]

    def run(self, scope: Scope, length: Value | int) -> None:
        builder = scope.builder
        keys, positions, minima = (scope.pointers[buffer] for buffer in self.scratch)
        function = builder.module.once(selection.selector, self.keys.type)
        groups = selection.group_count(self.count, builder.target)
        builder.call(function, keys, positions, length, self.count, minima, groups)


def _has_one_unsigned_key(problem: Argsort) -> bool:
    return problem.precedes is None and len(problem.keys) == 1


def _blocks(axes: Sequence[Axis], work_of_each: float, target: Target) -> tuple[Blocking, float]:
    """The tasks that share the points of some axes, and the work of all."""
    work = work_of_each * volume(axes)
    return Blocking(axes, ceil_divide(volume(axes), tasks_for(work, target))), work


def _points(scope: Scope, axes: Sequence[Axis], blocks: Blocking, task: Value) -> Iterator[Place]:
    return (x.at for x in walk(scope, nest(axes, None), Body(), {}, blocks.box(scope, task), unroll=False))


def _output(scope: Scope, problem: Argsort, row: Place) -> Value:
    return scope.address(problem.output, flatten(problem.axes) * problem.count, row)


def _sort_rows(problem: Argsort, sorter: _RowSorter, target: Target) -> SimdSchedule:
    pairs = zip(sorter.keys, problem.keys, strict=True)
    load = MapLoops([problem.sorted], [Store(buffer, problem.sorted.index, x) for buffer, x in pairs], target)
    blocks, work = _blocks(problem.axes, sorter.work, target)

    def emit(scope: Scope, task: Value) -> None:
        for row in _points(scope, problem.axes, blocks, task):
            load.emit(scope, outer=row)
            sorter.sort(scope, _output(scope, problem, row))

    return SimdSchedule([TaskSweep(blocks.count, emit, work)], private=[*sorter.keys, *sorter.scratch])


def _select_and_sort(
    problem: Argsort, along: Axis, key: Expression, position: Expression, target: Target
) -> SimdSchedule:
    """The problem, given candidates `along` an axis, each with its key and its position in the row."""
    chosen = _Selection(key.type, along.extent, problem.count, target)
    sorter = _RowSorter(problem, [chosen.keys], problem.count, target)
    stores = [Store(chosen.keys, along.index, key), Store(chosen.positions, along.index, position)]
    load = MapLoops([along], stores, target)
    blocks, work = _blocks(problem.axes, _selection_work(along.extent, target) + sorter.work, target)

    def emit(scope: Scope, task: Value) -> None:
        builder = scope.builder
        for row in _points(scope, problem.axes, blocks, task):
            output = _output(scope, problem, row)
            load.emit(scope, outer=row)
            chosen.run(scope, along.extent)
            sorter.sort(scope, output)
            with builder.loop(0, problem.count) as slot:
                place = builder.load(I32, output, slot)
                builder.store(builder.load(I32, scope.pointers[chosen.positions], place), output, slot)

    return SimdSchedule([TaskSweep(blocks.count, emit, work)], private=[*chosen.scratch, *sorter.scratch])


def _select_in_parts(problem: Argsort, parts: Blocking, target: Target) -> SimdSchedule:
    """Each part of a row yields its own first elements, among which a second sweep finds those of the row."""
    (key,) = problem.keys
    count, along = problem.count, problem.sorted
    chosen = _Selection(key.type, parts.size, count, target)
    views = [MovingView(chosen.keys), MovingView(chosen.positions)]
    stores = [Store(views[0], along.index, key), Store(views[1], along.index, Position(along.index))]
    load = MapLoops([along], stores, target, granules=parts.granules)
    part = Axis(parts.count)
    axes = [*problem.axes, part]
    candidates = [scratch_for(view.type, volume(axes) * count) for view in views]
    slot = Axis(count)
    pairs = zip(candidates, views, strict=True)
    saves = [Store(buffer, flatten([*axes, slot]), Read(view.scratch, slot.index)) for buffer, view in pairs]
    save = MapLoops([slot], saves, target)
    blocks, work = _blocks(axes, _selection_work(parts.size, target), target)

    def emit(scope: Scope, task: Value) -> None:
        for point in _points(scope, axes, blocks, task):
            box, start, size = parts.span(scope, scope.value(part.index.substitute(point)))
            for view in views:
                view.move(scope, start)
            load.emit(scope, box, point)
            chosen.run(scope, size)
            save.emit(scope, outer=point)

    first = SimdSchedule([TaskSweep(blocks.count, emit, work)], candidates, chosen.scratch)
    candidate = Axis((parts.count - 1) * count + min(count, parts.last_size))
    offset = flatten(problem.axes) * (parts.count * count) + candidate.index
    keys, positions = (Read(buffer, offset) for buffer in candidates)
    return in_sequence(first, _select_and_sort(problem, candidate, keys, positions, target))


def schedule_argsort(problem: Argsort, target: Target) -> SimdSchedule:
    costs = target.costs.simd
    along, count = problem.sorted, problem.count
    sorter = _RowSorter(
        problem, [scratch_for(x.type, along.extent) for x in problem.keys], along.extent, target
    )
    if not _has_one_unsigned_key(problem) or count > costs.most_selected_share * along.extent:
        return _sort_rows(problem, sorter, target)
    longest = max(costs.selection_part, costs.shortest_part_per_selected * count)
    parts = Blocking([along], longest, {along: _PART_GRANULE})
    if parts.count > 1 and parts.size >= count:
        return _select_in_parts(problem, parts, target)
    if sorter.work <= _selection_work(along.extent, target) + _sorting_work(count, target):
        return _sort_rows(problem, sorter, target)
    return _select_and_sort(problem, along, problem.keys[0], Position(along.index), target)
