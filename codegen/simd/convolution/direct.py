"""Direct convolution: each input element is read where it lies, and no patch is ever packed.

It is a tiled product whose microkernel finds the rows and terms of the left operand in tables. So one copy of
that serves convolutions of every shape. Vectors run along the result's channels.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from codegen.ir import Data, KernelModule, Value
from codegen.simd.convolution import staging
from codegen.simd.loops import Blocking, Span
from codegen.simd.products.fetching import CACHE_LINE
from codegen.simd.products.microkernel import TileForm
from codegen.simd.products.operands import InPlace, Operands, as_matrix
from codegen.simd.products.tiled import ProductScheduler
from codegen.simd.products.unit_choice import multiply_add
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule, in_sequence
from codegen.targets.costs.simd import SimdCosts
from codegen.targets.target import Target
from codegen.targets.units import Formats
from codegen.tensor.convolution import Convolution, ResultPart
from codegen.tensor.index import ZERO, Index, Place
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Product
from codegen.tensor.scope import Scope


def _offsets(blocking: Blocking, offset: Index) -> tuple[int, ...]:
    """How far each point of a block lies from the first. A short block's points are a prefix of these."""
    offsets = np.zeros((), np.int64)
    for axis in (blocking.split, *blocking.inner):
        length = blocking.length if axis is blocking.split else axis.extent
        offsets = np.add.outer(offsets, np.arange(length) * offset.terms.get(axis, 0))
    return tuple(offsets.ravel().tolist())


def _table_data(module: KernelModule, offsets: tuple[int, ...]) -> Data:
    return module.add_data(np.array(offsets).astype(f"i{module.index_type.element_bytes}"))


class _TabledOperands(Operands):
    """The left one is a strided read. It counts as in place, with the strides of its last row and term."""

    lhs: InPlace

    def _lhs_in_place(self) -> InPlace:
        problem = self.problem
        lhs = as_matrix(problem.lhs, problem.rows[-1:], problem.reduced[-1:], self.at)
        assert lhs
        return lhs

    def _rhs_in_place(self) -> InPlace | None:
        rhs = as_matrix(self.problem.rhs, self.problem.reduced, self.problem.columns, self.at)
        return rhs if rhs and rhs.column_stride == 1 and self.target.saves_memory else super()._rhs_in_place()

    def choose_blocks(
        self, strips: Blocking, depths: Blocking, panels: Blocking, tile: tuple[int, int]
    ) -> None:
        super().choose_blocks(strips, depths, panels, tile)
        self._tables = [_offsets(blocks, self.lhs.offset) for blocks in (strips, depths)]

    def lhs_tables(self, scope: Scope) -> list[Value]:
        builder = scope.builder
        return [builder.address_of(builder.module.once(_table_data, table)) for table in self._tables]

    def lhs_block(self, scope: Scope, at: Place, rows: Span, terms: Span) -> Value:
        corner = {
            axis: scope.bind(start, axis.extent) for axis, (start, _) in {**rows.box, **terms.box}.items()
        }
        origin = dict.fromkeys(self.lhs.offset.axes(), ZERO)
        return scope.address(self.lhs.buffer, self.lhs.offset, {**origin, **corner, **at})


class _DirectScheduler(ProductScheduler):
    """A tiled product whose blocks suit patches."""

    operands_type = _TabledOperands

    def _depth_bytes(self) -> int:
        """If each term takes a line of the cache, as in a filter's gradient, fewer fit in it."""
        assert self.operands.lhs_in_place
        is_spread = self.operands.lhs_in_place.column_stride * self.term_bytes >= CACHE_LINE
        terms = self.costs.spread_block_terms if is_spread else self.costs.direct_block_terms
        return terms * self.term_bytes

    def _strips(self) -> Blocking:
        """Strips are whole lines of the image where possible, and high, so that few tiles are left short."""
        costs, target, rows = self.costs, self.target, self.problem.rows
        filling_l1 = target.l1_bytes // (self.n * self.term_bytes)
        highest = max(costs.fewest_direct_block_rows, min(costs.direct_block_rows, filling_l1))
        return Blocking(rows, highest, {rows[-1]: ceil_divide(costs.strip_rows, 2)})

    def _form(self, width: int) -> TileForm:
        return super()._form(width)._replace(lhs_step=0, has_tables=True)


def schedule_strided(problem: Product, target: Target) -> SimdSchedule:
    """A product whose left operand is a strided read, in the type of the sums."""
    return _DirectScheduler(problem, multiply_add(problem.total.type, target), target).schedule()


def vectorizes_terms(columns: int, channels: int, costs: SimdCosts) -> bool:
    """Whether vectors run along the channels that are summed, because the result has too few of its own."""
    return columns <= costs.few_columns and channels >= costs.many_summed_channels


def _schedule_part(problem: Product, target: Target) -> SimdSchedule:
    *taps, channel = problem.reduced
    has_few_columns = vectorizes_terms(problem.columns[-1].extent, channel.extent, target.costs.simd)
    if not has_few_columns or problem.lhs.indices[0].stride(channel) != 1:
        return schedule_strided(problem, target)
    wide = problem.widened()
    rhs, packing = staging.contiguous_along(channel, [*wide.batch, *wide.columns, *taps], wide.rhs, target)
    return in_sequence(packing, schedule_reduce(dataclasses.replace(wide, rhs=rhs).as_reduction(), target))


def schedule_direct(problem: Convolution, parts: Sequence[ResultPart], target: Target) -> SimdSchedule:
    """The source is widened once, and the weights as they are packed."""
    source, padding = staging.source_of_parts(problem.widened(), parts, target)
    formats: Formats = ("wide", problem.formats[1])
    products = (dataclasses.replace(problem.product(part, source), formats=formats) for part in parts)
    return in_sequence(padding, *(_schedule_part(product, target) for product in products))
