"""Values that go together, such as a fold's totals or a sort's keys, in variables and in scratch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from codegen.ir import BOOL, Builder, Type, Value
from codegen.tensor.expression import read_as, scratch_for
from codegen.tensor.index import Axis, flatten, volume
from codegen.tensor.problems import MOST_RUNNING_TERMS, Combine, Reduce, Store


def choose(condition: Value, on_true: Sequence[Value], on_false: Sequence[Value]) -> list[Value]:
    return [condition.builder.select(condition, *pair) for pair in zip(on_true, on_false, strict=True)]


def lexicographically_less(left: Sequence[Value], right: Sequence[Value]) -> Value:
    less = left[-1] < right[-1]
    for first, second in zip(left[-2::-1], right[-2::-1], strict=True):
        less = (first < second) | (first.eq(second) & less)
    return less


class Variables:
    """Variables that are read and set together."""

    def __init__(self, initial: Iterable[Value]) -> None:
        self.variables = [value.builder.variable(value) for value in initial]

    @property
    def values(self) -> list[Value]:
        return [variable.value for variable in self.variables]

    def set(self, values: Iterable[Value]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            variable.set(value)


class Total(Variables):
    """The fold of some stretch of a sequence. It starts empty, and so needs no identity."""

    def __init__(self, builder: Builder, types: Sequence[Type], combine: Combine) -> None:
        super().__init__(builder.coerce(0, type) for type in types)
        self._combine = combine
        self.is_empty = builder.variable(True, BOOL)

    def set(self, values: Iterable[Value]) -> None:
        super().set(values)
        self.is_empty.set(False)

    def followed_by(self, later: Sequence[Value]) -> list[Value]:
        return choose(self.is_empty.value, later, self._combine(self.values, later))


class Prefix:
    """The fold of all that a scan has passed, in blocks of blocks so that no total takes many terms.

    A schedule keeps `block` up to date, and calls `begin_trip` before each of its `trips`.
    """

    def __init__(self, builder: Builder, types: Sequence[Type], combine: Combine, trips: int) -> None:
        self.block = Total(builder, types, combine)
        """The fold of the latest trips."""
        self._builder = builder
        self._levels: list[Total] = []
        """Each takes the totals of the one before, and the first takes those of `block`."""
        while trips > MOST_RUNNING_TERMS ** (len(self._levels) + 1):
            self._levels.append(Total(builder, types, combine))
        if self._levels:
            self._before_block = Total(builder, types, combine)
            self._trips = builder.variable(0)

    def whole(self, in_block: Sequence[Value]) -> Sequence[Value]:
        """The fold from the start of the scan, given that from the start of the block."""
        return self._before_block.followed_by(in_block) if self._levels else in_block

    def begin_trip(self) -> None:
        if not self._levels:
            return
        with self._builder.if_(self._ends_block(1) & (self._trips.value > 0)):
            self._hand_on(self.block, 0)
        self._trips.set(self._trips.value + 1)

    def _ends_block(self, depth: int) -> Value:
        return (self._trips.value & (MOST_RUNNING_TERMS**depth - 1)).eq(0)

    def _hand_on(self, full: Total, depth: int) -> None:
        """Empty a full total into the level above it, and so on upwards."""
        level = self._levels[depth]
        level.set(level.followed_by(full.values))
        full.is_empty.set(True)
        earlier = level.values
        for higher in self._levels[depth + 1 :]:
            earlier = higher.followed_by(earlier)
        self._before_block.set(earlier)
        if depth + 1 < len(self._levels):
            with self._builder.if_(self._ends_block(depth + 2)):
                self._hand_on(level, depth + 1)


class Partials:
    """Scratch in which the totals of a split reduction wait for a later sweep, laid out as [part, *axes]."""

    def __init__(self, problem: Reduce, count: int) -> None:
        self.problem = problem
        self.part = Axis(count)
        self.offset = flatten([self.part, *problem.axes])
        self.buffers = [scratch_for(total.type, count * volume(problem.axes)) for total in problem.totals]
        pairs = list(zip(problem.totals, self.buffers, strict=True))
        self.stores = [Store(buffer, self.offset, total) for total, buffer in pairs]
        self.reads = [read_as(total.type, buffer, self.offset) for total, buffer in pairs]

    def combination(self) -> Reduce:
        """The reduction that joins the parts, and does the problem's stores."""
        assert self.problem.combine
        return dataclasses.replace(
            self.problem,
            reduced=[self.part],
            inputs=self.reads,
            accumulate=self.problem.combine,
            inner_stores=(),
        )
