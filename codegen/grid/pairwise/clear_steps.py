"""Tells the *clear* steps of a tile, in which no mask of positions hides a pair, so that none is computed.

Most steps of a causal mask or a wide window are clear. A comparison is the same for all of a step's pairs if
the ranges of its two sides do not meet, and those ranges follow from the corners of the step.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from codegen.grid.pairwise.tile import PairTile
from codegen.ir import I32, I64, Value
from codegen.tensor.expression import Apply, Elementwise, Expression, Placeholder, Position, Step
from codegen.tensor.index import Index, Place

_Range = tuple[Value, Value]
"""The least and the greatest value of an integer, in 64 bits."""


def _magnitudes(x: _Range) -> _Range:
    maximum = x[0].builder.maximum
    return maximum(maximum(x[0], -x[1]), 0), maximum(-x[0], x[1])


_RANGES: dict[str, Callable[..., _Range]] = {
    "abs": _magnitudes,
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "convert": lambda x: x,
    "negate": lambda x: (-x[1], -x[0]),
    "subtract": lambda x, y: (x[0] - y[1], x[1] - y[0]),
}


def _opcode(node: Expression) -> str:
    return node.opcode if isinstance(node, Elementwise) else ""


class ClearSteps:
    """Sorts the nodes that are evaluated at each pair by what a clear step knows of them."""

    def __init__(self, tile: PairTile, work: Sequence[Step]) -> None:
        self._tile = tile
        sides = tile.problem.kept, tile.problem.folded
        self._fixed: set[Expression] = set()
        """Those that are the same for all pairs."""
        self._comparisons: list[Expression] = []
        self._showing: dict[Expression, bool] = {}
        """For each condition that hides a product's value, the outcome that shows it."""
        ranged: set[Expression] = set()
        settled: set[Expression] = set()
        scored: set[Expression] = set()
        for node, indices, operands in work:
            is_wide = node.type in (I32, I64)
            axes = [axis for index in indices for axis in index.axes()]
            if (isinstance(node, Placeholder) and not operands) or scored.intersection(operands):
                scored.add(node)
            elif self._fixed.issuperset(operands) and not any(x in sides or x.source for x in axes):
                self._fixed.add(node)
                settled.add(node)
                ranged.update([node] * is_wide)
            elif isinstance(node, Position):
                is_linear = all(indices[0].stride(x) is not None for x in sides) and not indices[0].sources()
                ranged.update([node] * is_linear)
            elif is_wide and _opcode(node) in _RANGES and ranged.issuperset(operands):
                ranged.add(node)
            elif _opcode(node) == "compare" and ranged.issuperset(operands):
                self._comparisons.append(node)
                settled.add(node)
            elif isinstance(node, Apply) and settled.issuperset(operands):
                settled.add(node)
            is_mask = _opcode(node) == "select" and (operands[1] in scored) != (operands[2] in scored)
            if is_mask and operands[0] in settled and operands[0] not in self._fixed:
                self._showing.setdefault(operands[0], operands[1] in scored)

    @property
    def spare_work(self) -> bool:
        tile = self._tile
        return bool(self._comparisons) or tile.problem.folded.extent % tile.layout.columns > 0

    def _corner(self, first: Index, is_last: Sequence[bool]) -> Place:
        tile = self._tile
        sides = tile.problem.kept, tile.problem.folded
        spans = (tile.first_line, tile.layout.lines), (first, tile.layout.columns)
        corner = dict(tile.at)
        for side, (start, length), last in zip(sides, spans, is_last, strict=True):
            corner[side] = tile.scope.clamp(start + (length - 1) * last, side.extent)
        return corner

    def test(self, first: Index) -> tuple[Value, dict[Expression, Value]]:
        """Whether a step is clear and has all its columns, and what some nodes then are at all its pairs."""
        tile, scope, problem = self._tile, self._tile.scope, self._tile.problem
        origin = self._corner(first, [False, False])
        conditions = [scope.is_below(first + (tile.layout.columns - 1), problem.folded.extent)]

        @functools.cache
        def range_of(node: Expression) -> _Range:
            if isinstance(node, Position):
                rises = [(node.indices[0].stride(x) or 0) > 0 for x in (problem.kept, problem.folded)]
                corners = self._corner(first, [not x for x in rises]), self._corner(first, rises)
                low, high = (scope.evaluate([node], x)[0].convert(I64) for x in corners)
                return low, high
            if node in self._fixed:
                low = high = scope.evaluate([node], origin)[0].convert(I64)
            else:
                low, high = _RANGES[_opcode(node)](*map(range_of, node.operands))
            if _opcode(node) != "convert" or node.operands[0].type is not I32:
                conditions.append((low >= -(2**31)) & (high < 2**31))  # So nothing has wrapped.
            return low, high

        for left, right in (map(range_of, x.operands) for x in self._comparisons):
            conditions.append((left[1] < right[0]) | (right[1] < left[0]))
        known = dict(zip(self._comparisons, scope.evaluate(self._comparisons, origin), strict=True))
        for condition, outcome in self._showing.items():
            conditions.append(scope.evaluate([condition], origin)[0].eq(outcome))
            known[condition] = scope.builder.constant(outcome, condition.type)
        return functools.reduce(operator.and_, conditions), known
