"""The roles that a product's axes may play, and how a unit then reaches each operand."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from codegen.simd.products.in_place.panels import moved_bytes
from codegen.simd.products.in_place.tiles import Extents
from codegen.targets.target import Target
from codegen.targets.units import MatrixUnit
from codegen.tensor.analysis import Body, simplify_axes, steering_indices, total_cost
from codegen.tensor.expression import Choose, Expression, Read
from codegen.tensor.index import Axis, Index, Place, by_stride, volume
from codegen.tensor.problems import Product

WORD_BYTES = 4


def _moves(indices: Sequence[Index], axes: Sequence[Axis]) -> bool:
    return any(index.stride(axis) != 0 for index in indices for axis in axes)


@dataclass(frozen=True)
class Roles:
    """The parts that a product's axes play. `at` gives the problem's own axes in terms of these."""

    problem: Product
    outer: Sequence[Axis]
    rows: Sequence[Axis]
    column: Axis
    """It may be an axis of the batch, on which both operands depend, as a depthwise filter's channels are."""
    reduced: Sequence[Axis]
    at: Place

    @functools.cached_property
    def extents(self) -> Extents:
        return Extents(volume(self.rows), self.column.extent, volume(self.reduced))

    @functools.cached_property
    def epilogue_costs(self) -> tuple[int, int]:
        """The epilogue's work for each element, and that which all rows of a column share."""
        steps = Body(self.problem.stores).steps(self.at)
        varying: set[Expression] = {self.problem.total}
        for node, indices, operands in steps:
            if _moves(indices, self.rows) or not varying.isdisjoint(operands):
                varying.add(node)
        own = sum(node.cost for node in varying)
        return own + len(self.problem.stores), max(0, total_cost(steps) - own)

    @functools.cached_property
    def has_consecutive_columns(self) -> bool:
        """Whether the results hold them side by side."""
        return all(offset.stride(self.column) == 1 for offset in Body(self.problem.stores).offsets(self.at))


def role_choices(problem: Product) -> Iterator[Roles]:
    """The terms in each operand's order, either kind of column, and all axes of rows or only the last."""
    body = Body(problem.stores, [problem.lhs, problem.rhs])
    offset = problem.stores[0].offset
    orders = {tuple(problem.reduced): None}
    for operand in (problem.lhs, problem.rhs):
        for _, read in Body(values=[operand]).reads({})[:1]:
            orders[tuple(by_stride(problem.reduced, read))] = None
    for order in orders:
        groups = [by_stride(problem.batch, offset), problem.rows, problem.columns, order]
        (batch, rows, columns, reduced), at = simplify_axes(groups, body.indices({}))
        for column in (columns[-1] if columns else Axis(1), *batch[-1:]):
            outer = [axis for axis in (*batch, *columns) if axis is not column]
            yield Roles(problem, outer, rows, column, reduced, at)
            if len(rows) > 1:
                yield Roles(problem, [*outer, *rows[:-1]], rows[-1:], column, reduced, at)


def _common_stride(offset: Index, axes: Sequence[Axis]) -> int | None:
    """The step from each row-major point of the axes to the next, if that is always the same."""
    stride = offset.stride(axes[-1]) if axes else 0
    if stride is None:
        return None
    are_even = all(offset.stride(axis) == stride * volume(axes[n + 1 :]) for n, axis in enumerate(axes))
    return stride if are_even else None


class Operand:
    """How a unit reaches one operand: where it lies, if it has `strides`, or else through a panel."""

    def __init__(self, value: Expression, roles: Roles, unit: MatrixUnit, target: Target) -> None:
        self.value = value
        body = Body(values=[value])
        indices = body.indices(roles.at)
        self.has_rows = _moves(indices, roles.rows)
        self.has_columns = _moves(indices, [roles.column])
        self.has_columns_last = self.has_columns and unit.terms == 1
        self.strides = self._strides(roles, unit)
        self._run = roles.column if self.has_columns_last else roles.reduced[-1]
        self._element_cost = self._copying_cost(body, roles.at, target)
        self._run_cost = target.costs.simd.panel_run_cost

    def _strides(self, roles: Roles, unit: MatrixUnit) -> Extents | None:
        if not isinstance(self.value, Read):
            return None
        offset = self.value.offset.substitute(roles.at)
        directions = roles.rows, [roles.column], roles.reduced
        steering = steering_indices([offset], roles.at)
        is_steered = any(_moves(steering, axes) for axes in directions)
        rows, columns, terms = (_common_stride(offset, axes) for axes in directions)
        if is_steered or rows is None or columns is None or terms is None:
            return None
        suits_unit = (unit.terms == 1 or terms == 1) and (unit.columns == 1 or columns in (0, 1))
        return Extents(rows, columns, terms) if suits_unit else None

    def _copying_cost(self, body: Body, at: Place, target: Target) -> float:
        """The instructions that each element of a panel takes."""
        steps = body.steps(at)
        only_moves = all(isinstance(node, Read | Choose) or not node.cost for node, _, _ in steps)
        is_contiguous = all(offset.stride(self._run) == 1 for _, offset in body.reads(at))
        if only_moves and is_contiguous and moved_bytes(target):
            return 2 * self.value.type.element_bytes / max(WORD_BYTES, target.integer_vector_bytes)
        lanes = target.lanes(4) if is_contiguous else 1
        return (body.cost(at) + target.costs.simd.loop_trip_cost + 1) / lanes

    def panel_size(self, block: Extents) -> int:
        if self.strides:
            return 0
        return (block.rows if self.has_rows else 1) * (block.columns if self.has_columns else 1) * block.terms

    def panel_bytes(self, block: Extents) -> int:
        return self.panel_size(block) * self.value.type.element_bytes

    def panel_cost(self, block: Extents) -> float:
        run = block.columns if self.has_columns_last else min(self._run.extent, block.terms)
        return self.panel_size(block) * (self._element_cost + self._run_cost / run)

    def block_strides(self, block: Extents) -> Extents:
        """Those with which a block's code reads it."""
        if self.strides:
            return self.strides
        columns = block.columns if self.has_columns else 1
        rows = columns * block.terms if self.has_rows else 0
        if self.has_columns_last:
            return Extents(rows, 1, columns)
        return Extents(rows, block.terms if self.has_columns else 0, 1)
