"""Chooses a product's unit, tile and blocks, by an estimate of the instructions that each choice takes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from codegen.ir import Type
from codegen.simd.loops import Blocking
from codegen.simd.products.in_place.operands import WORD_BYTES, Operand, Roles, role_choices
from codegen.simd.products.in_place.tiles import Extents
from codegen.simd.products.unit_choice import multiply_add
from codegen.targets.costs.simd import SimdCosts
from codegen.targets.target import Target
from codegen.targets.units import Formats, MatrixUnit, UnitUse, uses_of
from codegen.tensor import factors
from codegen.tensor.analysis import Body
from codegen.tensor.index import volume
from codegen.tensor.integers import ceil_divide, round_up
from codegen.tensor.problems import MOST_RUNNING_TERMS, Product


@dataclass(frozen=True)
class Plan:
    """One way to run a product. All blocks have the same rows and columns, so the last ones overlap."""

    roles: Roles
    use: UnitUse
    type: Type
    operands: Sequence[Operand]
    tile: Extents
    block: Extents
    depth: Blocking
    """The blocks of the reduced axes."""

    @functools.cached_property
    def counts(self) -> Extents:
        """How many blocks there are in each direction."""
        rows, columns, _ = map(ceil_divide, self.roles.extents, self.block)
        return Extents(rows, columns, self.depth.count)

    @property
    def has_columns_outside(self) -> bool:
        """Whether blocks of rows are the inner loop, as they are if only the columns need a panel."""
        return not any(operand.has_rows for operand in self.operands if not operand.strides)

    def keeps_panel(self, operand: Operand) -> bool:
        """Whether an operand's panel serves a whole inner loop of blocks."""
        changes = operand.has_rows if self.has_columns_outside else operand.has_columns
        return self.depth.count == 1 and not changes

    @property
    def scratch_bytes(self) -> int:
        panels = sum(operand.panel_bytes(self.block) for operand in self.operands)
        return panels + self.block.rows * self.block.columns * self.type.element_bytes

    def _tile_cost(self, costs: SimdCosts) -> float:
        unit, tile, terms = self.use.unit, self.tile, self.block.terms
        across = tile.columns // unit.columns
        step = tile.rows * across * unit.cycles
        for operand, format in zip(self.operands, self.use.formats, strict=True):
            loads = (tile.rows if operand.has_rows else 1) * (across if operand.has_columns else 1)
            is_widened = operand.value.type is not factors.held_as(format, self.type)
            # Only a vector is widened as it is loaded. A word is put together from its elements.
            is_assembled = is_widened and _operand_bytes(self.use, self.type) <= WORD_BYTES
            step += loads * (2 * unit.terms - 1 if is_assembled else 1)
        trips = 1 + ceil_divide(terms, tile.terms)
        return ceil_divide(terms, unit.terms) * step + 2 * tile.rows * across + trips * costs.loop_trip_cost

    def _epilogue_cost(self, target: Target) -> float:
        """That of all blocks. What it reads and computes for a column, it does anew in each."""
        roles = self.roles
        rows, columns, _ = roles.extents
        costs = target.costs.simd
        lanes = min(epilogue_lanes(target), columns)
        own, shared = roles.epilogue_costs
        set_up = 2 * (shared + costs.loop_trip_cost)  # It also finds addresses, and spills what it makes.
        cost = ceil_divide(columns, lanes) * (rows * own + self.counts.rows * set_up)
        is_scattered = lanes > 1 and not roles.has_consecutive_columns
        return cost + rows * columns * costs.scattered_lane_cost * is_scattered

    def cost(self, target: Target) -> float:
        """About the instructions that it takes."""
        costs = target.costs.simd
        block, counts = self.block, self.counts
        blocks = math.prod(counts)
        tiles = block.rows // self.tile.rows * (block.columns // self.tile.columns)
        total = blocks * (tiles * self._tile_cost(costs) + costs.block_call_cost)
        inner = counts.rows if self.has_columns_outside else counts.columns
        for operand in self.operands:
            total += operand.panel_cost(block) * (blocks // inner if self.keeps_panel(operand) else blocks)
        return volume(self.roles.outer) * (total + self._epilogue_cost(target))


def epilogue_lanes(target: Target) -> int:
    return target.lanes(4)


def summing_units(sums: Type, formats: Formats, keeps_subnormals: bool, target: Target) -> list[UnitUse]:
    """The units that add consecutive terms to one sum. Any other would need its operands packed."""
    uses = uses_of(target.matrix_units, factors.sums_name(sums), formats, keeps_subnormals)
    return [use for use in uses if use.unit.rows == use.unit.columns == 1 and not use.flips_sign]


def _uses(problem: Product, target: Target) -> Iterator[UnitUse]:
    """Those units, and the plain multiply-add on scalars and on vectors."""
    type = problem.total.type
    yield from summing_units(type, problem.formats, problem.keeps_subnormals, target)
    plain = multiply_add(type, target.for_integers() if type.is_integer and type.bits == 32 else target)
    for columns in sorted({1, plain.unit.columns}):
        yield plain._replace(unit=plain.unit._replace(columns=columns, cycles=1))


def _operand_bytes(use: UnitUse, sums: Type) -> int:
    return use.unit.terms * factors.held_as(use.formats[0], sums).element_bytes


def _tiles(extents: Extents, use: UnitUse, type: Type, target: Target) -> Iterator[Extents]:
    """The largest tiles that fit the registers and the product, and the smallest."""
    costs, unit = target.costs.simd, use.unit
    most_sums = costs.most_float_sums if type.is_float and unit.columns == 1 else costs.most_sums
    if use.instruction and _operand_bytes(use, type) <= WORD_BYTES:
        most_sums = costs.most_sums_beside_words
    widest = extents.columns // unit.columns
    shapes = {(rows, min(widest, most_sums // rows)) for rows in range(1, min(extents.rows, most_sums) + 1)}
    for rows, across in sorted({*shapes, (1, 1)} if widest else ()):
        yield Extents(rows, across * unit.columns, unit.terms)


def _unrolled(
    tile: Extents, block: Extents, operands: Sequence[Operand], unit: MatrixUnit, target: Target
) -> Extents:
    """The tile with as many terms for a trip as stay within the budget of code and the reach of a load."""
    costs = target.costs.simd
    if target.saves_code:
        return tile
    term_bytes = max(abs(x.block_strides(block).terms) * x.value.type.element_bytes for x in operands)
    in_reach = costs.load_reach_bytes // max(1, term_bytes * unit.terms)
    affordable = costs.most_unrolled_products // (tile.rows * tile.columns // unit.columns)
    return tile._replace(terms=max(1, min(in_reach, affordable)) * unit.terms)


def _block_lengths(extent: int, tile: int, granule: int, longest: int) -> list[int]:
    """Some multiples of a tile's length that nearly divide an extent. Only at a granule may a block end."""
    counts = {ceil_divide(extent, 1 << power) for power in range(longest.bit_length())}
    lengths = {round_up(ceil_divide(extent, count), math.lcm(tile, granule)) for count in counts}
    lengths |= {extent} if extent % tile == 0 else set()
    return sorted(length for length in lengths if length <= min(extent, longest))


def _plans(roles: Roles, use: UnitUse, target: Target) -> Iterator[Plan]:
    """Each tile and block, with as many terms as the scratch and the accuracy of a running sum allow."""
    problem = roles.problem
    type, extents = problem.total.type, roles.extents
    budget = target.costs.simd.most_in_place_scratch_bytes
    operands = [Operand(value, roles, use.unit, target) for value in (problem.lhs, problem.rhs)]
    steps = {roles.reduced[-1]: use.unit.terms}
    most_sums = budget // type.element_bytes
    for tile in _tiles(extents, use, type, target):
        heights = _block_lengths(extents.rows, tile.rows, 1, most_sums)
        widths = _block_lengths(extents.columns, tile.columns, epilogue_lanes(target), most_sums)
        for rows, columns in itertools.product(heights, widths):
            room = budget - rows * columns * type.element_bytes
            term_bytes = sum(operand.panel_bytes(Extents(rows, columns, 1)) for operand in operands)
            terms = min(extents.terms, MOST_RUNNING_TERMS) if type.is_float else extents.terms
            terms = min(terms, room // term_bytes) if term_bytes else terms
            if room < 0 or terms < min(use.unit.terms, extents.terms):
                continue
            depth = Blocking(roles.reduced, terms, steps)
            if not type.is_float or depth.count <= MOST_RUNNING_TERMS:
                block = Extents(rows, columns, depth.size)
                unrolled = _unrolled(tile, block, operands, use.unit, target)
                yield Plan(roles, use, type, operands, unrolled, block, depth)


def choose_plan(problem: Product, target: Target) -> Plan | None:
    """Of the plans that are about the fastest, that with the least scratch. None if a reduction is faster."""
    costs = target.costs.simd
    results, depth = volume(problem.axes), volume(problem.reduced)
    if results * depth <= costs.tiny_product_terms or depth == 1:
        return None
    plans = [
        (plan.cost(target), plan)
        for oriented in (problem, problem.transposed())
        for roles in role_choices(oriented)
        for use in _uses(oriented, target)
        for plan in _plans(roles, use, target)
    ]
    least = min((cost for cost, _ in plans), default=math.inf)
    term_cost = Body(values=[problem.lhs, problem.rhs]).cost({}) + 1 + costs.loop_trip_cost
    reduction_cost = results * (depth * term_cost + Body(problem.stores).cost({}))
    if least > reduction_cost / target.lanes(problem.total.type.element_bytes):
        return None
    fast = (plan for cost, plan in plans if cost <= least * costs.in_place_tolerance)
    return min(fast, key=lambda plan: plan.scratch_bytes)
