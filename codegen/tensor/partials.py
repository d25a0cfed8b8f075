"""Reductions that are split into parts, whose totals wait in scratch for a later sweep to combine them."""

from __future__ import annotations

import dataclasses

from codegen.tensor.expression import read_as, scratch_for
from codegen.tensor.index import Axis, flatten, volume
from codegen.tensor.problems import Reduce, Store


class Partials:
    """Scratch for the totals of each part, laid out as [part, *axes]."""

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
