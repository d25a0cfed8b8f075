"""The schedules of elementwise work: a few consecutive points per item, or tiles that are transposed."""

from __future__ import annotations

from collections.abc import Sequence

from codegen.grid.access import Accesses, most_lanes, spread
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, GridSweep, for_each
from codegen.targets.grid import Grid
from codegen.tensor.analysis import Body, simplify_axes
from codegen.tensor.expression import Read
from codegen.tensor.index import Axis, Index, Place, compose, delinearize, locate, volume
from codegen.tensor.integers import ceil_divide
from codegen.tensor.problems import Map


def schedule_map(problem: Map, grid: Grid) -> GridSchedule:
    body = Body(problem.stores)
    (axes,), at = simplify_axes([problem.axes], body.indices({}))
    return GridSchedule([_transposing(body, axes, at, grid) or _direct(body, axes, at, grid)])


def _plain_reads(body: Body, at: Place, lane: Axis) -> list[Read]:
    """Those whose lanes are neighbours, and whose offsets need neither a guard nor another read."""
    return [
        node
        for node, offset in body.reads(at)
        if offset.stride(lane) == 1 and node.buffer.holds(offset) and not offset.sources()
    ]


def _direct(body: Body, axes: Sequence[Axis], at: Place, grid: Grid) -> GridSweep:
    """Each item takes one run of points along the last axis.

    Runs go on across the ends of rows that they do not divide, if nearly all memory does so too.
    """
    accesses = Accesses(body, at, grid)
    most = most_lanes(volume(axes), grid)
    lane = accesses.lane(axes, most)
    if lane.extent == 1 and most > 1 and len(axes) > 1:
        flat = Axis(volume(axes))
        flat_at = locate(at, axes, flat.index)
        flat_accesses = Accesses(body, flat_at, grid)
        enough = grid.costs.grid.contiguity_tolerance * accesses.contiguity(axes[-1])
        if flat_accesses.contiguity(flat) >= enough:
            axes, at = [flat], flat_at
            lane = flat_accesses.lane(axes, most)

    def emit(scope: GridScope, position: Index) -> None:
        place = locate(at, axes, spread(position, lane))
        if lane.extent > 1:
            # A division has a branch for its rare cases, and an assembler moves no load across that.
            early = _plain_reads(body, place, lane)[: grid.costs.grid.most_early_reads]
            scope.start_reads(Body(values=early), place, lane)
        scope.run_lanes(body, place, lane)

    return for_each(volume(axes) // lane.extent, emit, grid)


def _crossing_reads(body: Body, axes: Sequence[Axis], at: Place, shortest: int) -> dict[Axis, list[Read]]:
    """The reads that leap along the last axis, by the axis along which they are contiguous."""
    crossing: dict[Axis, list[Read]] = {}
    for node, offset in body.reads(at):
        if node.buffer.is_stable and abs(offset.stride(axes[-1]) or 0) >= shortest:
            for axis in axes[:-1]:
                if axis.extent >= shortest and offset.stride(axis) in (1, -1):
                    crossing.setdefault(axis, []).append(node)
    return crossing


def _transposing(body: Body, axes: Sequence[Axis], at: Place, grid: Grid) -> GridSweep | None:
    """Read tiles into shared memory along their own rows, and use them along the results', if that pays."""
    costs = grid.costs.grid
    side = costs.transposed_side
    pitch = side + 1  # So that a column's elements lie in different banks.
    if len(axes) < 2 or axes[-1].extent < costs.shortest_transposed_side or grid.group_size < side:
        return None
    crossing = _crossing_reads(body, axes, at, costs.shortest_transposed_side)
    room = grid.shared_bytes // (8 * side * pitch)
    if not crossing or not room or volume(axes) < costs.few_groups * grid.group_size:
        return None
    row = max(crossing, key=lambda axis: len(crossing[axis]))
    column = axes[-1]
    if 2 * row.extent * column.extent < side * side:
        return None  # Most of each tile would be empty, and so small a matrix stays in the cache.
    staged = crossing[row][:room]
    others = [axis for axis in axes if axis not in (row, column)]
    down, across = (ceil_divide(axis.extent, side) for axis in (row, column))

    def emit(scope: GridScope) -> None:
        rest, tile_row, tile_column = delinearize(scope.group, [volume(others), down, across])
        outer = locate(at, others, rest)
        tiles = [scope.shared(node.type, side * pitch) for node in staged]
        with scope.share(side * side) as cell:
            x, y = divmod(cell, side)
            point = {
                row: scope.clamp(tile_row * side + y, row.extent),
                column: scope.clamp(tile_column * side + x, column.extent),
            }
            for tile, value in zip(tiles, scope.evaluate(staged, compose(outer, point)), strict=True):
                scope.write(tile, y * pitch + x, value)
        scope.builder.barrier()
        with scope.share(side * side) as cell:
            y, x = divmod(cell, side)
            with scope.within(tile_row * side + y, row.extent) as i:
                with scope.within(tile_column * side + x, column.extent) as j:
                    values = [scope.read(tile, y * pitch + x) for tile in tiles]
                    place = compose(outer, {row: i, column: j})
                    scope.perform(body.stores, place, dict(zip(staged, values, strict=True)))

    return GridSweep(volume(others) * down * across, emit)
