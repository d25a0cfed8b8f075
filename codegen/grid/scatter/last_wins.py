"""Scatters that replace elements, with no sort: each element finds its last update by number."""

from __future__ import annotations

from codegen.grid.scatter.atomic import AtomicUpdates
from codegen.grid.scatter.updates import Updates
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, for_each
from codegen.ir import I32
from codegen.tensor.expression import scratch_for
from codegen.tensor.index import Index

_NONE = -1


def schedule_last_wins(scatter: Updates) -> GridSchedule:
    result = scatter.problem.stores[0].buffer
    winners = scratch_for(I32, result.size)

    def clear(scope: GridScope, element: Index) -> None:
        scope.write(winners, element, scope.builder.constant(_NONE, I32))

    def finish(scope: GridScope, element: Index) -> None:
        winner = scope.builder.index(scope.read(winners, element))
        with scope.builder.if_(winner.ne(_NONE)):
            scope.write(result, element, scatter.update_at(scope, scope.bind(winner, scatter.point_count)))

    contest = AtomicUpdates(
        scatter, "maximum", winners, lambda scope, _, point: scope.value(point).convert(I32)
    )
    sweeps = [
        for_each(result.size, clear, scatter.grid),
        contest.sweep(),
        for_each(result.size, finish, scatter.grid),
    ]
    return GridSchedule(sweeps, [winners])
