"""What a sort's schedule is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from codegen.grid.scope import GridScope
from codegen.ir import Value
from codegen.tensor.expression import Buffer, Position
from codegen.tensor.index import Index, Place, locate, volume
from codegen.tensor.problems import Argsort


@dataclass(frozen=True, kw_only=True)
class SortRequest:
    """An argsort, with the extras that scatters need. An entry is an element's keys and position."""

    problem: Argsort
    at: Place = field(default_factory=dict)
    """Any other axes that the keys use, in terms of the problem's."""
    key_bits: int | None = None
    """How many low bits of the only key can be set, if not all."""
    sorted_keys: Buffer | None = None
    """Where the only key goes, in the order of the problem's output."""

    @property
    def rows(self) -> int:
        return volume(self.problem.axes)

    @property
    def length(self) -> int:
        return self.problem.sorted.extent

    def entry(self, scope: GridScope, row: Index, column: Index) -> list[Value]:
        problem = self.problem
        at = locate(locate(self.at, [problem.sorted], column), problem.axes, row)
        return scope.evaluate([*problem.keys, Position(problem.sorted.index)], at)

    def deliver(self, scope: GridScope, row: Index, rank: Index, entry: Sequence[Value]) -> None:
        """Store an entry whose final place is known, if that is among the wanted ones."""
        count = self.problem.count
        with scope.within(rank, count) as rank:
            scope.write(self.problem.output, row * count + rank, entry[-1])
            if self.sorted_keys:
                scope.write(self.sorted_keys, row * count + rank, entry[0])
