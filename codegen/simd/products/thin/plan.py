"""What is decided about a thin product before any code: its factors, its tile, its loops and its blocks.

It follows from the shapes and the processor. Only the panels, which shape no sum, follow the thread count.
"""

from __future__ import annotations

from codegen.math import narrow_floats
from codegen.simd import flushing
from codegen.simd.loops import AxisLoop, block_loops, nest
from codegen.simd.products.microkernel import CACHE_LINE
from codegen.simd.products.operands import FLIPPED_ZERO
from codegen.simd.products.thin.stream import Side, Stream
from codegen.simd.sweeps import parts_for
from codegen.targets.target import Target
from codegen.targets.units import UnitUse, uses_of
from codegen.tensor import factors
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Apply, Expression, Read
from codegen.tensor.index import Axis, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import MOST_RUNNING_TERMS, Product


def unit_uses(problem: Product, target: Target) -> list[UnitUse]:
    sums = factors.sums_name(problem.total.type)
    return uses_of(target.matrix_units, sums, problem.formats, problem.keeps_subnormals)


class ThinPlan:
    """`lhs` times `rhs`, in tiles of `height` rows that `column_loops` and `term_loops` walk.

    The terms are cut into `blocks`, whose sums stay in registers, and those are shared out along `part`.
    The columns are cut into `panels`.
    """

    def __init__(self, problem: Product, stream: Stream, target: Target) -> None:
        self.problem = problem
        self.stream = stream
        self.target = target
        self.costs = target.costs.simd
        self.type = problem.total.type
        self.lanes = target.lanes(self.type.element_bytes)
        self.rows = volume(problem.rows)
        self.is_computed = flushing.computes_on_floats(Body(values=[problem.rhs]), target)
        self.use = self._choose_use()
        self.group = self.use.unit.group if self.use else 1
        self.may_flush = not problem.keeps_subnormals and flushing.is_at_risk(self.type, target)
        self.lhs, self.rhs = self._for_unit(self.use) if self.use else self._for_multiply_adds()
        self.decoding = min(Body(values=[self.rhs]).cost({}) - 1, self.costs.most_thin_decoding)
        """About the instructions that make a vector of right factors."""
        arithmetic = (self.rows / self.group + self.decoding) / self.lanes
        reading = stream.bytes_per_element * self.costs.thin_byte_work
        self.work = volume([*problem.batch, *problem.columns, *problem.reduced]) * max(arithmetic, reading)
        if self._loads_pairs():
            self.stream = self.stream.in_pairs()
        self.height, width = self._choose_tile()
        runs = width if stream.is_along_terms else self.costs.thin_runs
        byte_count = volume([*problem.columns, *problem.reduced]) * stream.bytes_per_element
        is_large = byte_count > self.costs.cached_weight_l2s * target.l2_bytes
        self.reads_far_apart = (reading > arithmetic or is_large) and self._splits_into(runs)
        if self.reads_far_apart:
            self.stream = self.stream.in_runs(runs)
        self._choose_loops(width)
        self.blocks = block_loops(self.term_loops, self._block_depth())
        self._share_out(width)

    # Factors

    def _choose_use(self) -> UnitUse | None:
        """The fastest unit that works lane by lane. Computed floats would have to be narrowed for one."""
        if self.is_computed and self.type.is_float:
            return None
        uses = unit_uses(self.problem, self.target)
        fitting = [use for use in uses if use.unit.is_lanewise and use.unit.columns == self.lanes]
        return max(fitting, key=lambda use: use.unit.speed, default=None)

    def _for_unit(self, use: UnitUse) -> tuple[Expression, Expression]:
        problem = self.problem
        lhs = factors.widened(problem.lhs, problem.formats[0], factors.held_as(use.formats[0], self.type))
        rhs = factors.widened(problem.rhs, problem.formats[1], factors.held_as(use.formats[1], self.type))
        if use.flips_sign:
            lhs = Apply(lhs.type, lambda _, codes: codes[0] ^ FLIPPED_ZERO, [lhs])
        return lhs, rhs

    def _for_multiply_adds(self) -> tuple[Expression, Expression]:
        wide = self.problem.widened()
        if not self.is_computed:
            return wide.lhs, wide.rhs
        rhs = Apply(self.type, lambda _, values: narrow_floats.as_factor(*values), [wide.rhs], cost=0)
        if not self.may_flush:
            return wide.lhs, rhs
        # Quantised weights are subnormal only if their scales are, which does not repay a test of each.
        is_quantised = self.stream.bytes_per_element <= 1
        return flushing.flushed(wide.lhs), rhs if is_quantised else flushing.flushed(rhs)

    @property
    def thread_flushes(self) -> bool:
        """Whether threads flush subnormals while they multiply."""
        return self.may_flush and not self.is_computed

    # The order of reading

    def _loads_pairs(self) -> bool:
        """Whether to load bfloats two to a word. Each then widens in one instruction, rather than two."""
        columns = self.stream.columns
        if self.use or self.stream.is_along_terms or columns.phases or self.target.byte_order != "little":
            return False
        is_plain = self.problem.formats[1] == "bf16" and isinstance(self.problem.rhs, Read)
        length = columns.axes[-1].extent
        return is_plain and length % 2 == 0 and length >= 2 * self.lanes

    def _splits_into(self, runs: int) -> bool:
        """Whether the rows of memory can be read as so many distant runs, which memory serves fastest.

        Neighbouring rows would share pages, in which hardware prefetchers follow only one stream.
        """
        stream = self.stream
        rows, *others = stream.across.axes
        if others or runs == 1 or (self.use and not stream.is_along_terms):
            return False
        # Spare columns are never stored, whereas spare terms would be summed.
        row_bytes = stream.along.size * stream.bytes_per_element
        is_deep = row_bytes >= self.costs.uneven_run_bytes * self.rows
        if rows.extent % runs and not (stream.is_along_terms and is_deep and rows.extent > runs * runs):
            return False
        return (stream.offset.stride(rows) or 0) > 0

    # Tiles and loops

    def _choose_tile(self) -> tuple[int, int]:
        """The rows and the width that take the fewest instructions. Each group of rows decodes anew.

        The width counts vectors of columns or, if vectors run along terms, columns.
        """
        costs, stream = self.costs, self.stream
        registers = self.target.vector_registers - costs.spare_thin_registers
        extra_rows = 2 if self.use and self.use.flips_sign else 1
        tiles = {}
        for width in range(min(costs.most_tile_vectors, self.lanes), 0, -1):
            if stream.is_along_terms or width.bit_count() == 1:
                vectors = width * volume(stream.columns.phases)
                groups = ceil_divide(self.rows, max(1, registers // vectors - extra_rows))
                loads = (self.rows + groups * costs.thin_trip_cost) / vectors
                tiles[ceil_divide(self.rows, groups), width] = groups * self.decoding + loads
        return min(tiles, key=tiles.__getitem__)

    def _vector_loop(self, side: Side, lanes: int, vectors: int) -> AxisLoop:
        """A loop over so many vectors of the innermost axis, or of the last two if that one fills none."""
        *outer, last = side.axes
        if outer and last.extent < lanes and self.stream.offset.stride(outer[-1]) == last.extent:
            step = min(outer[-1].extent, vectors * lanes // last.extent)
            return AxisLoop(outer[-1], step, is_vector=True, inner=[last])
        return AxisLoop(last, min(last.extent, vectors * lanes), is_vector=True)

    def _choose_loops(self, width: int) -> None:
        stream = self.stream
        columns, terms = stream.columns, stream.terms
        if stream.is_along_terms:
            lanes = self.lanes * self.group
            in_line = CACHE_LINE // (lanes * stream.step_bytes)
            vectors = max(1, min(in_line, self.costs.most_tile_vectors // volume(terms.phases)))
            column_loop = AxisLoop(columns.axes[-1], min(width, columns.axes[-1].extent))
            term_loop = self._vector_loop(terms, lanes, vectors)
        else:
            column_loop = self._vector_loop(columns, self.lanes, width)
            term_loop = AxisLoop(terms.axes[-1], min(self.group, terms.axes[-1].extent))
        self.column_loops = nest(columns.axes, column_loop)
        self.term_loops = nest(terms.axes, term_loop)

    # Blocks

    def _block_depth(self) -> int:
        """How many steps along the terms a tile takes before its sums leave the registers."""
        costs, stream = self.costs, self.stream
        phases = volume(stream.terms.phases)
        longest = MOST_RUNNING_TERMS // phases
        if stream.is_along_terms:
            in_cache = self.target.l1_bytes // (2 * self.rows * phases * self.lhs.type.element_bytes)
            return min(max(in_cache, costs.fewest_thin_vectors * self.lanes), longest * self.lanes)
        if self.reads_far_apart:
            streams = costs.thin_runs
        else:
            streams = costs.most_thin_streams if self.rows > self.height else costs.fewest_thin_streams
        row_bytes = min(volume(stream.columns.axes), costs.widest_thin_panel) * stream.step_bytes
        return min(max(streams, costs.thin_prefetch_bytes // row_bytes), longest)

    def _most_parts(self, fewest_trips: int) -> int:
        return min(self.blocks.count, volume(self.stream.terms.axes) // (fewest_trips * self.rows))

    def _share_out(self, width: int) -> None:
        """Make enough units of work. Panels need no joining, so they come first while they read long runs."""
        costs, stream = self.costs, self.stream
        columns, matrices = volume(stream.columns.axes), volume(self.problem.batch)
        wanted = ceil_divide(parts_for(self.work, self.target), matrices)
        if stream.is_along_terms:
            widest, narrowest = columns, width
        else:
            widest, narrowest = costs.widest_thin_panel, costs.shortest_thin_run // stream.step_bytes
        if self.reads_far_apart and not stream.is_along_terms:
            # Panels would break the runs, so they only serve threads that the parts leave idle.
            most = max(1, min(self._most_parts(costs.fewest_streamed_part_trips), wanted))
            parts = 1 << most.bit_length() - 1
            wanted = min(wanted, ceil_divide(self.target.thread_count, matrices))
        else:
            parts = min(self._most_parts(costs.fewest_part_trips), wanted // max(1, columns // narrowest))
        self.part = Axis(max(parts, ceil_divide(self.blocks.count, MOST_RUNNING_TERMS)))
        fewest_panels = max(ceil_divide(columns, widest), ceil_divide(wanted, self.part.extent))
        panels = 1 << (fewest_panels - 1).bit_length()
        self.panels = block_loops(self.column_loops, ceil_divide(columns, panels))

    @property
    def prefetch_distance(self) -> int:
        """The elements from one of the large operand to one further along its run of memory.

        If that is short, the other is its like in the next block, or a few tiles on.
        """
        stream = self.stream
        row = stream.offset.stride(stream.across.axes[0]) if self.reads_far_apart else None
        taken = self.blocks.size if stream.is_along_terms else self.panels.size
        size = stream.buffer.type.element_bytes
        if row and taken * stream.step_bytes >= min(row * size, self.costs.shortest_thin_run):
            return self.costs.run_prefetch_bytes // size
        axis, steps = self.blocks.split, self.blocks.length
        if stream.is_along_terms:
            loop = self.column_loops[-1]
            tile_bytes = loop.step * self.blocks.size * stream.step_bytes
            tiles = ceil_divide(self.costs.thin_prefetch_bytes, tile_bytes)
            axis, steps = (
                (stream.columns.axes[0], tiles) if self.reads_far_apart else (loop.axis, tiles * loop.step)
            )
        return steps * (stream.offset.stride(axis) or 0)
