"""What both schedules share: the walk along the folded side, and the arithmetic of an online softmax."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from codegen.ir import BOOL, Value
from codegen.math.exponential import exp
from codegen.math.primitives import select
from codegen.simd.loops import AxisLoop, walk
from codegen.tensor import factors
from codegen.tensor import lanes as lane_ops
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Buffer
from codegen.tensor.index import Index, Place
from codegen.tensor.integers import ceil_divide
from codegen.tensor.pairwise import PLAINLY_HIDDEN, UNDERFLOW, Ceilings, PairwiseFold, nearest_finite
from codegen.tensor.scope import Scope


def fill(scope: Scope, scratch: Buffer, number: float) -> None:
    builder = scope.builder
    lanes = math.gcd(scratch.size, builder.target.lanes(scratch.type.element_bytes))
    with builder.loop(0, scratch.size, lanes) as offset:
        builder.store(
            builder.constant(number, scratch.type.with_lanes(lanes)), scope.pointers[scratch], offset
        )


def higher(value: Value, peak: Value) -> Value:
    """One instruction, which passes over a NaN. That shows in the mass instead: see `final_peak`."""
    return select(value > peak, value, peak)


def final_peak(peak: Value, mass: Value) -> Value:
    return select(mass.ne(mass), mass, peak)


def rescaling(before: Value, after: Value) -> Value:
    """The factor that brings totals from one peak to a higher one."""
    return exp(nearest_finite(before) - nearest_finite(after))


class Stretch(NamedTuple):
    """The positions of the folded side in one tile of pairs."""

    number: Index
    first: Value
    size: Value


class FoldedWalk:
    """Loops over the stretches of `steps` positions that count for some lines, from `first_line` on."""

    def __init__(self, scope: Scope, problem: PairwiseFold, at: Place, first_line: Index, steps: int) -> None:
        self.scope = scope
        self.builder = scope.builder
        self.problem = problem
        self.at = at
        self.first_line = first_line
        self.steps = steps

    @contextlib.contextmanager
    def stretches(
        self, lowest_peak: Callable[[], Value], clear_totals: Callable[[], None]
    ) -> Iterator[Stretch]:
        scope, builder, steps = self.scope, self.builder, self.steps
        length = self.problem.folded.extent
        count, together = ceil_divide(length, steps), self.problem.block // steps
        with self._blocks(lowest_peak, clear_totals) as block:
            start = scope.value(block * together)
            stop = builder.minimum(start + together, count) if count % together else start + together
            with builder.loop(start, stop) as counter:
                number = scope.bind(counter, count)
                first = scope.value(number * steps)
                size = builder.minimum(length - first, steps) if length % steps else builder.index(steps)
                yield Stretch(number, first, size)

    @contextlib.contextmanager
    def _blocks(self, lowest_peak: Callable[[], Value], clear_totals: Callable[[], None]) -> Iterator[Index]:
        """Those that a mask seems to hide come in the last round, when the peaks are known.

        A part that has only such blocks could skip none of them. So in a round before, it borrows a peak: it
        goes through a visible block of another part, and then forgets the totals.
        """
        scope, builder, problem, ceilings = self.scope, self.builder, self.problem, self.problem.ceilings
        count = ceil_divide(problem.folded.extent, problem.block)
        parts = 1 if problem.crosses else problem.part.extent
        own = scope.value(self.at[problem.part] % parts)
        if ceilings is None:
            with builder.loop(own, count, parts) as number:
                yield scope.bind(number, count)
            return
        may_borrow = problem.softmax is not None and parts > 1
        floor = builder.variable(
            nearest_finite(builder.constant(-math.inf if problem.softmax else 0, problem.type))
        )
        has_peak = builder.variable(False, BOOL)
        with builder.loop(0, 2 + may_borrow) as round:
            is_borrowing = round.eq(1) & may_borrow
            first = builder.select(is_borrowing, 0, own)
            step = builder.select(is_borrowing, builder.index(1), parts)
            trips = builder.select(is_borrowing, count, (count - own + parts - 1) // parts)
            with builder.loop(0, trips) as trip:
                block = scope.bind(first + trip * step, count)
                ceiling = self._ceiling(ceilings, block)
                suits_round = (ceiling < PLAINLY_HIDDEN) ^ (round <= may_borrow)
                is_due = suits_round & ~(is_borrowing & has_peak.value)
                counts = builder.variable(is_due & ~(ceiling - floor.value < UNDERFLOW[problem.type.bits]))
                if not ceilings.covers_matrices:
                    with builder.if_(is_due & ~counts.value):
                        counts.set(self._has_odd_matrix(block))
                with builder.if_(counts.value):
                    yield block
                    if problem.softmax:
                        floor.set(nearest_finite(lowest_peak()))
                    if may_borrow:
                        has_peak.set(True)
                        with builder.if_(is_borrowing):
                            clear_totals()

    def _ceiling(self, ceilings: Ceilings, block: Index) -> Value:
        place = {ceilings.kept_block: self.first_line // self.problem.block, ceilings.folded_block: block}
        return self.scope.evaluate([ceilings.value], {**self.at, **place})[0]

    def _has_odd_matrix(self, block: Index) -> Value:
        """Whether a block of any matrix may hold a NaN or an infinity."""
        scope, builder, problem = self.scope, self.builder, self.problem
        found = builder.constant(bool(problem.crosses), BOOL)
        first = scope.value(block * problem.block)
        for mix in problem.mixes:
            code, magnitude, infinity = factors.infinity_test(mix.format, problem.type)
            lanes = builder.target.lanes(code.element_bytes)
            largest = builder.variable(0, code.with_lanes(lanes))
            with builder.loop(
                first, builder.minimum(first + problem.block, problem.folded.extent)
            ) as position:
                at = {**self.at, problem.folded: scope.bind(position, problem.folded.extent)}
                for point in walk(scope, [AxisLoop(mix.width, lanes, is_vector=True)], Body(), at):
                    (elements,) = scope.evaluate([mix.matrix], point.at)
                    bits = lane_ops.resize(elements.bitcast(code), lanes) & magnitude
                    largest.set(builder.maximum(largest.value, bits))
            found |= builder.any(largest.value >= infinity)
        return found
