"""Chooses the blocks of a tiled product, and how threads share them.

Whatever affects the order of a sum follows from the shapes and the processor, and never from the threads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection

from codegen.simd.loops import Blocking
from codegen.simd.products.fetching import CACHE_LINE
from codegen.simd.products.microkernel import choose_tile
from codegen.simd.products.operands import Operands
from codegen.simd.products.unit_choice import cycles_on
from codegen.simd.sweeps import SimdSchedule, splits_for, tasks_for
from codegen.targets.target import Target
from codegen.targets.units import UnitUse
from codegen.tensor.index import Axis, volume
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.problems import Product


class ProductBlocks:
    """A product in blocks: `m` rows in `strips`, by `n` columns in `panels`, over `k` terms in `depths`."""

    operands_type = Operands

    def __init__(self, problem: Product, use: UnitUse, target: Target, fixed: Collection[Axis] = ()) -> None:
        self.target = target
        self.costs = target.costs.simd
        self.use = use
        self.unit = use.unit
        self.operands = self.operands_type(problem, use, target, fixed)
        self.problem = self.operands.problem
        self.type = problem.total.type
        self.m, self.n, self.k = self._sizes()
        self.term_bytes = self.problem.rhs.type.element_bytes
        self.work = volume(problem.batch) * self._cycles() * self.costs.multiply_adds_per_cycle
        self.fetches = self._waits_for_memory()
        blocks_in_l2 = self.costs.fetched_blocks_in_l2 if self.fetches else self.costs.blocks_in_l2
        self.block_bytes = target.l2_bytes // blocks_in_l2
        """The room for a block of the right operand."""
        self._choose_blocks()
        self._choose_shares()
        self.preparation = SimdSchedule()
        if self._repacks_lhs():
            self.preparation = self.operands.pack_whole_lhs(self.tile_rows if self.unit.tiles else 0)
            self._choose_shares()

    def _sizes(self) -> list[int]:
        """The rows, columns and terms of one matrix, for which blocks are chosen."""
        return list(map(volume, (self.problem.rows, self.problem.columns, self.problem.reduced)))

    def _cycles(self) -> float:
        """About how long one matrix takes, be it to multiply or to pass through the cache."""
        m, n, k = self.m, self.n, self.k
        moved_bytes = (m + n) * k * self.term_bytes + m * n * self.type.element_bytes
        vectors = moved_bytes / max(self.target.vector_bytes, self.type.element_bytes)
        return max(cycles_on(self.unit, m, n, k), vectors * self.costs.l2_vector_cycles)

    def _waits_for_memory(self) -> bool:
        """Whether the right operand is large, and each of its lines so little work that fetching counts."""
        source, costs = self.operands.rhs_source, self.costs
        if source is None or (self.operands.rhs_in_place and not self.operands.prepacked):
            return False
        byte_count = self.n * self.k * self.operands.source_bytes
        line_cycles = cycles_on(self.unit, self.m, self.n, self.k) * CACHE_LINE / byte_count
        is_large = byte_count * costs.blocks_in_l2 > self.target.l2_bytes
        return is_large and line_cycles < costs.most_fetched_line_cycles

    def _depth_bytes(self) -> int:
        return (2 if self.operands.lhs_in_place else 1) * self.costs.depth_bytes

    def _choose_blocks(self) -> None:
        problem, costs, unit = self.problem, self.costs, self.unit
        depth_bytes = self._depth_bytes()
        source = self.operands.rhs_source
        if self.fetches and source and source.column_stride == 1 and not unit.tiles:
            # Shallow blocks are wide, and so are long runs of memory. Each costs a pass over the sums.
            cells = max(costs.shallowest_fetched_cells, self.m)
            depth_bytes = min(depth_bytes, cells * self.operands.cell.element_bytes)
        deepest = int(depth_bytes // self.term_bytes * costs.depth_slack)
        granule = round_up(costs.depth_granule * unit.group, unit.terms)
        self.depths = Blocking(problem.reduced, deepest, {problem.reduced[-1]: granule})
        splits = splits_for(self.work, volume(problem.axes), self.depths.count, self.target)
        self.splits = 1 << splits.bit_length() - 1
        if self.depths.count % self.splits:
            # Parts with unequal numbers of blocks would keep threads waiting.
            even = round_up(ceil_divide(self.k, round_up(self.depths.count, self.splits)), granule)
            self.depths = Blocking(problem.reduced, even, {problem.reduced[-1]: granule})
            self.splits = min(self.splits, self.depths.count)
        self.strips = self._strips()
        strips = [(self.strips.pieces - 1, self.strips.size), (1, self.strips.last_size)]
        self.tile_rows, self.tile_columns = choose_tile(strips, self.n, unit, self.target)

    def _strips(self) -> Blocking:
        """Shallow blocks have higher strips, unless threads would then get less even shares."""
        problem, costs, unit = self.problem, self.costs, self.unit
        is_deep = self.depths.size * self.term_bytes > costs.shallow_block_bytes and len(problem.rows) == 1
        strip_rows = round_up(costs.strip_rows, 2 * unit.rows)
        heights = [strip_rows] if is_deep else [2 * strip_rows, strip_rows]
        options = [Blocking(problem.rows, height, {problem.rows[-1]: strip_rows}) for height in heights]
        return min(
            options, key=lambda x: min(self.m, ceil_divide(x.count, self.target.thread_count) * x.size)
        )

    def _panels(self, width: int) -> Blocking:
        """Panels of about this width. Those of an operand that was packed before must begin at a fragment."""
        first, *inner = columns = self.problem.columns
        steps = {columns[-1]: self.tile_columns}
        if self.operands.prepacked and inner and inner[-1].extent % self.unit.columns:
            steps = {first: self.unit.columns // math.gcd(self.unit.columns, volume(inner))}
        return Blocking(columns, width, steps)

    def _choose_shares(self) -> None:
        """Choose the share of the work: a panel by a group of strips, for one split and batch position."""
        problem, costs = self.problem, self.costs
        widest = max(self.tile_columns, self.block_bytes // (self.depths.size * self.term_bytes))
        self.tasks = tasks_for(self.work / costs.multiply_adds_per_cycle, self.target)
        threads = min(self.tasks, self.target.thread_count)

        def panels(count: int) -> Blocking:
            return self._panels(min(widest, round_up(ceil_divide(self.n, count), self.tile_columns)))

        panel_counts = {
            ceil_divide(self.n, widest) + extra for extra in (0, 1, 2, threads - 1, 2 * threads - 1)
        }
        if self.fetches and self.depths.count == 1:
            panel_counts |= {round_up(count, threads) * factor for count in panel_counts for factor in (1, 2)}
        group_counts = {1, threads, 2 * threads, costs.units_per_thread * threads}
        options = itertools.product(map(panels, panel_counts), group_counts)
        self.panels, groups = min(options, key=lambda option: self._estimate(option[0], option[1], threads))
        if self.depths.count > 1:
            # The sums of a whole group wait in scratch between the blocks of the depth.
            fewest = ceil_divide(self.m * self.panels.size * self.type.element_bytes, self.target.l2_bytes)
            groups = round_up(fewest, groups)
        self.groups = min(groups, self.strips.count)
        self.shares = self.splits * volume(problem.batch) * self.panels.count * self.groups
        self.tasks = min(self.tasks, self.shares)

    def _repacks_lhs(self) -> bool:
        """Whether many panels would each pack the left operand, all of which would stay in the caches."""
        costs = self.costs
        byte_count = volume(self.problem.batch) * self.m * self.k * self.term_bytes
        is_repeated = not self.operands.lhs_in_place and self.panels.count > costs.most_lhs_packings
        return is_repeated and byte_count <= costs.packed_lhs_l2s * self.target.l2_bytes

    def _estimate(self, panels: Blocking, groups: int, threads: int) -> float:
        """The time until all threads finish, in multiply-adds of vectors' lanes per cell of the sum."""
        costs, operands, unit = self.costs, self.operands, self.unit
        groups = min(groups, self.strips.count)
        rows = min(self.m, ceil_divide(self.strips.count, groups) * self.strips.size)
        lhs_cost = costs.in_place_cost if operands.lhs_in_place else costs.packing_cost
        rhs_cost = costs.in_place_cost if operands.rhs_in_place else costs.packing_cost
        plain_speed = costs.multiply_adds_per_cycle * self.target.lanes(operands.cell.element_bytes)
        shares = self.splits * volume(self.problem.batch) * panels.count * groups
        # A thread that takes all panels also gets the narrow last one.
        width = panels.size if ceil_divide(shares, threads) % panels.count else self.n / panels.count
        multiplying = rows * width * min(1, plain_speed * unit.group / unit.speed)
        each = multiplying + lhs_cost * rows + rhs_cost * width
        first_fetch = costs.fetching_cost * panels.size if self.fetches and self.depths.count == 1 else 0
        lateness = costs.late_thread_units if threads > 1 else 0
        return first_fetch + each * (ceil_divide(shares, threads) + lateness)
