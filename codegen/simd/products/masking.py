"""Finds the blocks of a product whose sums its epilogue throws away, as in `tril(a @ b)`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from codegen.ir import BOOL, Value
from codegen.simd.loops import AxisLoop, Box, nest, walk
from codegen.tensor.analysis import Body
from codegen.tensor.expression import Elementwise, Expression
from codegen.tensor.index import Axis, Place
from codegen.tensor.problems import Product
from codegen.tensor.scope import Scope


class ResultMask(NamedTuple):
    """A product's sum counts only where a `condition`, which does not depend on it, `is_kept`."""

    problem: Product
    condition: Expression
    is_kept: bool

    def keeps_any(self, scope: Scope, at: Place, box: Box, granules: Mapping[Axis, int]) -> Value:
        """Whether any sum within a box counts. Its bounds are multiples of the granules."""
        builder = scope.builder
        last = self.problem.columns[-1]
        lanes = builder.target.lanes(self.problem.total.type.element_bytes)
        step = min(last.extent, math.gcd(lanes, granules.get(last, lanes)))
        vector = AxisLoop(last, step, is_vector=True, is_aligned=True) if step > 1 else None
        loops = nest([*self.problem.rows, *self.problem.columns], vector)
        found = builder.variable(False, BOOL)
        for point in walk(scope, loops, Body(), at, box, unroll=False):
            (holds,) = scope.evaluate([self.condition], point.at)
            found.set(found.value | builder.any(holds if self.is_kept else ~holds))
        return found.value


def mask_of(problem: Product) -> ResultMask | None:
    """The last choice that the only way from the sums to memory goes through, if there is one."""
    store, *others = problem.stores
    follows: set[Expression] = {problem.total}
    for node, indices, operands in Body([store]).steps({}):
        sources = [source for index in indices for source in index.sources().values()]
        if not follows.isdisjoint([*operands, *sources]):
            follows.add(node)
    node = store.value
    while not others and len(ways := [x for x in node.operands if x in follows]) == 1 and not node.indices:
        if isinstance(node, Elementwise) and node.opcode == "select" and ways[0] is not node.operands[0]:
            return ResultMask(problem, node.operands[0], ways[0] is node.operands[1])
        node = ways[0]
    return None
