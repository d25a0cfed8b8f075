"""Makes one `pairwise_fold` of each group of requests."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from codegen.tensor.integers import ceil_divide, power_above
from codegen.tensor.pairwise import part_count
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, apply, unpack
from xla_backend.hlo.attributes import PairwiseForm
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.pairwise import pairwise_fold
from xla_backend.passes.pairwise.ceilings import Ceilings
from xla_backend.passes.pairwise.folds import Folds, Request, on_side
from xla_backend.passes.pairwise.terms import HALVES

Group = Sequence[Request]
"""Requests that agree on their score. The first gives the kept side, and those of the other are crosses."""


def roots_of(group: Group) -> list[Instruction]:
    return [term for request in group for term in (request.score, request.term) if term]


def _joined_parts(results: Sequence[Array], kinds: Sequence[str]) -> list[Array]:
    """The op's results without their first dimension. An online softmax's are brought to one peak."""
    if kinds[0] == "peak" and results[0].shape[0] > 1:
        largest = np.finfo(results[0].type.dtype).max
        own, common = (
            apply("clamp", -largest, x, largest)
            for x in (results[0], results[0].reduce("maximum", -np.inf, 0))
        )
        results = [results[0], *(x * apply("exponential", own - common) for x in results[1:])]
    joins = (("maximum", -np.inf) if kind in ("peak", "maximum") else ("add", 0) for kind in kinds)
    return [(x.reduce(*join, 0) if x.shape[0] > 1 else x)[0] for x, join in zip(results, joins, strict=True)]


class FoldPasses:
    """The passes over one plane."""

    def __init__(self, folds: Folds, is_for_grid: bool) -> None:
        self.is_for_grid = is_for_grid
        self.folds = folds
        self.terms = folds.terms
        self.costs = costs = folds.terms.plane.costs
        longest = max(self.terms.extents(0)[-2:])
        self.is_streamed = min(self.terms.extents(0)[-2:]) <= costs.most_streamed_lines
        self.block = max(costs.pair_block, power_above(ceil_divide(longest, costs.most_pair_blocks)))
        if longest <= costs.longest_finely_cut_side and not (is_for_grid or self.is_streamed):
            self.block = min(self.block, costs.fine_pair_block)

    @functools.cached_property
    def ceilings(self) -> Ceilings:
        return Ceilings(self.folds, self.block)

    def _leaves(self, group: Group) -> tuple[list[Instruction], list[Instruction]]:
        """The terms that are products, and those that are inputs."""
        cone = list(self.terms.cone(roots_of(group)))
        return [x for x in cone if x in self.terms.products], list(filter(self.terms.is_input, cone))

    def operands(self, group: Group) -> list[Instruction]:
        """Those of the group's op, but for its ceilings."""
        terms, kept = self.terms, group[0].kept
        products, inputs = self._leaves(group)
        arrays = []
        for product in map(terms.products.__getitem__, products):
            pair = [terms.matrix_of(product.factors[side], side, product.depth) for side in (kept, 1 - kept)]
            is_narrow = pair[0].type is pair[1].type and pair[0].type in HALVES
            arrays += pair if is_narrow else [x.astype(terms.type) for x in pair]
        arrays += [on_side(terms.array_of(x), kept) for x in inputs]
        for side, (view, width, is_narrow) in ((x.kept, x.matrix) for x in group if x.matrix):
            matrix = terms.matrix_of(view, 1 - side, width)
            arrays.append(matrix if is_narrow else matrix.astype(terms.type))
        return [x.instruction for x in arrays]

    def _part_count(self, group: Group) -> int:
        if self.is_streamed and self.is_for_grid:
            return 1  # Its schedule splits the folded side, and joins the totals in one launch.
        kept = group[0].kept
        has_crosses = any(x.kept != kept for x in group)
        return part_count(self.terms.extents(kept), self.block, has_crosses, self.costs)

    def _body(self, leaves: Sequence[Instruction], results: Sequence[Instruction]) -> Computation:
        copies = {x: ops.parameter(x.shape) for x in leaves}
        parameters = list(copies.values())
        for x in self.terms.cone(results):
            if x not in copies:
                copies[x] = x.with_operands(copies[operand] for operand in x.operands)
        return Computation(parameters, [copies[x] for x in results])

    def build(self, group: Group) -> dict[Instruction, Instruction]:
        """What replaces the totals of each request."""
        terms, weight = self.terms, self.folds.weight
        kept, score = group[0].kept, group[0].score
        given = [Request(kept, kind, weight, score=score) for kind in ("peak", "add")] if score else []
        own = [x for x in group if x not in given]
        leaves = [x for kind in self._leaves(group) for x in kind]
        bodies = [self._body([*leaves, *([weight] if score else [])], [x.term for x in own])]
        bodies += [self._body(leaves, [score])] if score else []
        operands = self.operands(group)
        # To bound a mask that is not selected would take another pass over a streamed fold's keys.
        has_mask = self.ceilings.has_mask and (bool(self.ceilings.masks) or not self.is_streamed)
        has_ceilings = has_mask and terms.extents(kept)[-1] > self.block
        operands += [self.ceilings.of(group, not self.is_streamed).instruction] if has_ceilings else []
        form = PairwiseForm(
            extents=terms.extents(kept),
            product_count=len(self._leaves(group)[0]),
            folds=tuple(x.kind if x.kept == kept else "cross" for x in own if x.kind != "peak"),
            block=self.block,
            parts=self._part_count(group),
            has_ceilings=has_ceilings,
            covers_matrices=not self.is_streamed,
        )
        op = pairwise_fold(form, operands, bodies, terms.precision).changed(location=terms.dots[0].location)
        served = [*given, *own]
        results = dict(zip(served, _joined_parts(unpack(op), [x.kind for x in served]), strict=True))
        return {self.folds.requests[x].instruction: results[x].instruction for x in group}
