"""Atomic updates, with no sort, where their order changes no bit: for integers, and for floats' extremes.

Updates of one address wait for one another. So a group first joins its own in a table in shared memory,
where the first element to ask for a slot keeps it. An element that many updates meet asks early.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from codegen.grid.scatter.updates import Updates
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, GridSweep
from codegen.ir import I32, U32, Type, Value
from codegen.tensor.expression import Buffer, Position
from codegen.tensor.index import Index
from codegen.tensor.integers import ceil_divide, power_above, power_below

_FREE = -1
"""The owner of a slot that no element has."""
_EXTREMES = {"maximum": "max", "minimum": "min"}
_INTEGER_OPS = {"add": "add", "and": "and", "or": "or", "xor": "xor"} | _EXTREMES


Term = Callable[[GridScope, Value, Index], Value]
"""What an update contributes, from the offset of its element and from its point."""


def can_be_atomic(scatter: Updates, ops: Collection[str]) -> bool:
    """Whether the device has atomics, and unsorted updates join a single result by one of these ops."""
    problem, grid = scatter.problem, scatter.grid
    if not (grid.atomics and problem.joining) or problem.is_sorted or grid.group_size == 1:
        return False
    op, *others = problem.joining.ops
    return op in ops and not others and max(problem.stores[0].buffer.size, scatter.point_count) < 2**30


def can_update_atomically(scatter: Updates) -> bool:
    """Whether the result's own elements can take the updates."""
    type = scatter.problem.stores[0].buffer.type
    return can_be_atomic(scatter, _EXTREMES if type.is_float else _INTEGER_OPS) and type.bits >= 32


def schedule_atomic(scatter: Updates) -> GridSchedule:
    assert scatter.problem.joining
    (op,), result = scatter.problem.joining.ops, scatter.problem.stores[0].buffer
    updates = AtomicUpdates(scatter, op, result, lambda scope, _, point: scatter.update_at(scope, point))
    return GridSchedule([updates.sweep()])


def _identity(op: str, type: Type) -> float:
    lowest = -math.inf if type.is_float else -(type.kind == "signed") << (type.bits - 1)
    highest = math.inf if type.is_float else lowest + (1 << type.bits) - 1
    return {"and": -1, "maximum": lowest, "minimum": highest}.get(op, 0)


class AtomicUpdates:
    """Joins a term for each update onto a buffer like the result. Each group takes consecutive ones."""

    def __init__(self, scatter: Updates, op: str, buffer: Buffer, term: Term) -> None:
        grid = scatter.grid
        assert grid.atomics
        self.scatter = scatter
        self.atomics = grid.atomics
        self.op, self.buffer, self.term = op, buffer, term
        costs = grid.costs.grid
        self.batch = costs.atomic_batch
        items = costs.atomic_fills * grid.parallel_items
        each = max(ceil_divide(scatter.point_count, items), costs.fewest_atomic_trips)
        self.trips = ceil_divide(min(each, ceil_divide(scatter.point_count, grid.group_size)), self.batch)
        self.share = self.trips * self.batch * grid.group_size
        room = power_below(grid.shared_bytes // (8 + self.buffer.type.element_bytes))
        self.slots = min(costs.most_atomic_slots, room, power_above(min(self.buffer.size, self.share)))

    def sweep(self) -> GridSweep:
        return GridSweep(ceil_divide(self.scatter.point_count, self.share), self._emit)

    def _emit(self, scope: GridScope) -> None:
        builder, type = scope.builder, self.buffer.type
        owners, totals = scope.shared(I32, self.slots), scope.shared(type, self.slots)
        with scope.share(self.slots) as slot:
            empty = builder.constant(_FREE, I32), builder.constant(_identity(self.op, type), type)
            scope.write_each([owners, totals], slot, empty)
        builder.barrier()
        with scope.loop(self.trips) as trip:
            size = scope.grid.group_size
            first = scope.group * self.share + trip * (self.batch * size) + scope.item
            for applies, element, value in [self._load(scope, first + x * size) for x in range(self.batch)]:
                with builder.if_(applies):
                    self._offer(scope, owners, totals, element.convert(I32), value)
        builder.barrier()
        with scope.share(self.slots) as slot:
            owner = scope.read(owners, slot)
            with builder.if_(owner.ne(_FREE)):
                self._join(scope, self.buffer, owner, scope.read(totals, slot))

    def _load(self, scope: GridScope, position: Index) -> list[Value]:
        """Whether there is an update to make, the offset of its element, and its term."""
        scatter = self.scatter
        point = scope.clamp(position, scatter.point_count)
        wanted = [scatter.problem.guard, Position(scatter.problem.stores[0].offset)]
        applies, element = scope.evaluate(wanted, scatter.place_of(point))
        return [
            applies & scope.is_below(position, scatter.point_count),
            element,
            self.term(scope, element, point),
        ]

    def _offer(self, scope: GridScope, owners: Buffer, totals: Buffer, element: Value, value: Value) -> None:
        builder = scope.builder
        # The higher bits keep the elements of one column apart.
        slot = (element + (element >> (self.slots.bit_length() - 1))) & (self.slots - 1)
        owner = builder.spelled(
            self.atomics.compare_exchange.format(type="i32"),
            I32,
            address=builder.offset(scope.pointers[owners], builder.index(slot), I32),
            expected=builder.constant(_FREE, I32),
            operand=element,
        )
        with builder.if_(owner.eq(_FREE) | owner.eq(element)):
            if self.op == "add" and value.type.bits == 64:
                self._add_halves(
                    builder.offset(scope.pointers[totals], builder.index(slot), value.type), value
                )
            else:
                self._join(scope, totals, slot, value)
        with builder.else_():
            self._join(scope, self.buffer, element, value)

    def _join(self, scope: GridScope, buffer: Buffer, offset: Value, value: Value) -> None:
        builder, type = scope.builder, buffer.type
        address = builder.offset(scope.pointers[buffer], builder.index(offset), type)
        if not type.is_float:
            is_unsigned = type.kind == "unsigned" and self.op in _EXTREMES
            self._update("u" * is_unsigned + _INTEGER_OPS[self.op], address, value)
            return
        # As integers, positive floats ascend and negative ones descend. A NaN becomes the one that wins.
        is_maximum = self.op == "maximum"
        winner = (1 << type.bits - 1) - 1 if is_maximum else -1
        bits = builder.select(value.eq(value), value.bitcast(type.with_kind("signed")), winner)
        # Any earlier value of the element serves here. It also keeps a NaN of the other sign from losing.
        seen = builder.load(type, address)
        with builder.if_(seen.eq(seen) & ~(value < seen if is_maximum else value > seen)):
            with builder.if_(bits >= 0):
                self._update(_EXTREMES[self.op], address, bits)
            with builder.else_():
                self._update("umin" if is_maximum else "umax", address, bits)

    def _add_halves(self, address: Value, value: Value) -> None:
        """In shared memory a 64-bit addition is a loop that retries, which is slow where many items meet."""
        low, high = value.convert(U32), (value >> 32).convert(U32)
        high += (self._update("add", address, low) + low < low).convert(U32)
        with value.builder.if_(high.ne(0)):
            self._update("add", value.builder.offset(address, 1, U32), high)

    def _update(self, op: str, address: Value, operand: Value) -> Value:
        text = self.atomics.update.format(op=op, type=f"i{operand.type.bits}")
        return operand.builder.spelled(text, operand.type, address=address, operand=operand)
