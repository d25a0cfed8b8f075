"""The schedule of stable argsorts: ranking, selection or radix sort for unsigned keys, else merge sort."""

from __future__ import annotations

from codegen.ir import BOOL, I32, U32, U64, Value
from codegen.simd.loops import Blocking, nest, walk
from codegen.simd.map import MapLoops
from codegen.simd.sweeps import SimdSchedule, TaskSweep, tasks_for
from codegen.targets.target import Target
from codegen.tensor.analysis import Body
from codegen.tensor.expression import scratch_for
from codegen.tensor.index import flatten, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Argsort, Store
from codegen.tensor.scope import Scope
from codegen.tensor.totals import lexicographically_less

_DIGIT_BITS = 8
_BUCKETS = 1 << _DIGIT_BITS


class _RowSorter:
    """Sorts one row whose keys lie in scratch. Each method writes `count` positions to `output`."""

    def __init__(self, problem: Argsort, target: Target) -> None:
        self.problem = problem
        self.length, self.count = problem.sorted.extent, problem.count
        self.lanes = target.lanes(4)
        self.keys = [scratch_for(key.type, self.length) for key in problem.keys]
        costs = target.costs.simd
        has_unsigned_keys = problem.precedes is None
        wants_few = self.count <= min(costs.longest_selection, self.length // costs.selection_divisor)
        longest_ranked = target.vector_bytes // 4 * (1 if wants_few else costs.most_ranked_registers)
        if has_unsigned_keys and self.length <= longest_ranked:
            self.sort = self._rank
            self.scratch = [scratch_for(I32, self.length) for _ in range(2)]
        elif has_unsigned_keys and len(self.keys) == 1 and wants_few:
            self.sort = self._select
            self.scratch = [scratch_for(self.keys[0].type, self.count)]
        elif has_unsigned_keys and self.length >= costs.shortest_radix_row:
            self.sort = self._radix_sort
            self.scratch = [scratch_for(U64, 2 * self.length), scratch_for(I32, 4 * _BUCKETS)]
        else:
            self.sort = self._merge_sort
            self.scratch = [scratch_for(I32, 2 * self.length)]

    def _keys_at(self, scope: Scope, position: Value) -> list[Value]:
        loaded = [scope.builder.load(buffer.type, scope.pointers[buffer], position) for buffer in self.keys]
        return [x.ne(0) if key.type is BOOL else x for x, key in zip(loaded, self.problem.keys, strict=True)]

    def _rank(self, scope: Scope, output: Value) -> None:
        """Count, for the whole row at once, the elements that precede each. No branch depends on a key."""
        builder, length = scope.builder, self.length
        ranks, order = (scope.pointers[buffer] for buffer in self.scratch)
        row = [builder.load(buffer.type.with_lanes(length), scope.pointers[buffer]) for buffer in self.keys]
        positions = builder.constant_vector(range(length), I32)
        counts = builder.variable(0, positions.type)
        with builder.loop(0, length) as position:
            element = [*self._keys_at(scope, position), position.convert(I32)]
            precedes = lexicographically_less(element, [*row, positions])
            counts.set(builder.select(precedes, counts.value + 1, counts.value))
        builder.store(counts.value, ranks)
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

    def _select(self, scope: Scope, output: Value) -> None:
        """Keep the smallest keys so far in order, and skip each vector that holds nothing smaller."""
        builder, count = scope.builder, self.count
        type = self.keys[0].type
        keys, best = scope.pointers[self.keys[0]], scope.pointers[self.scratch[0]]
        lanes = min(self.lanes, self.length)
        bound = builder.variable(-1, type)
        with builder.loop(0, self.length, lanes) as start:
            vector = builder.load(type.with_lanes(lanes), keys, builder.minimum(start, self.length - lanes))
            with builder.if_((start < count) | builder.any(vector < bound.value)):
                with builder.loop(start, builder.minimum(start + lanes, self.length)) as position:
                    key = builder.load(type, keys, position)
                    with builder.if_((position < count) | (key < bound.value)):
                        hole = builder.variable(builder.minimum(position, count - 1))
                        with builder.forever():
                            slot = hole.value
                            builder.break_if(slot.eq(0))
                            above = builder.load(type, best, slot - 1)
                            builder.break_if(above <= key)
                            builder.store(above, best, slot)
                            builder.store(builder.load(I32, output, slot - 1), output, slot)
                            hole.set(slot - 1)
                        builder.store(key, best, hole.value)
                        builder.store(position.convert(I32), output, hole.value)
                        bound.set(builder.load(type, best, builder.minimum(position, count - 1)))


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


def schedule_argsort(problem: Argsort, target: Target) -> SimdSchedule:
    sorter = _RowSorter(problem, target)
    stores = [
        Store(buffer, problem.sorted.index, x) for buffer, x in zip(sorter.keys, problem.keys, strict=True)
    ]
    load_keys = MapLoops([problem.sorted], stores, target)
    rows = volume(problem.axes)
    work = target.costs.simd.sort_element_work * rows * sorter.length
    blocks = Blocking(problem.axes, ceil_divide(rows, tasks_for(work, target)))

    def emit(scope: Scope, task: Value) -> None:
        for row in walk(scope, nest(problem.axes, None), Body(), {}, blocks.box(scope, task), unroll=False):
            load_keys.emit(scope, outer=row.at)
            sorter.sort(scope, scope.address(problem.output, flatten(problem.axes) * problem.count, row.at))

    return SimdSchedule([TaskSweep(blocks.count, emit, work)], private=[*sorter.keys, *sorter.scratch])
