"""The start of a kernel on a device that may launch it while the kernel before is still running."""

from __future__ import annotations

from collections.abc import Mapping

from codegen.ir import I32, VOID, Value
from codegen.ir.grid import WIDEST_ACCESS, GridBuilder
from codegen.targets.grid import Grid
from codegen.tensor.integers import ceil_divide


def _prefetch(builder: GridBuilder, grid: Grid, group_count: int, pointer: Value, byte_count: int) -> None:
    """Ask for the start of an array to be brought into the cache, a share by each subgroup."""
    assert grid.overlap
    subgroups = grid.group_size // grid.subgroup_size
    total = min(byte_count, grid.costs.grid.most_prefetched_bytes) // WIDEST_ACCESS * WIDEST_ACCESS
    share = ceil_divide(total, group_count * subgroups * WIDEST_ACCESS) * WIDEST_ACCESS
    start = (builder.group * subgroups + builder.item // grid.subgroup_size) * share
    with builder.if_((builder.item % grid.subgroup_size).eq(0) & (start < total)):
        count = builder.minimum(total - start, share).convert(I32)
        builder.spelled(grid.overlap.prefetch, VOID, address=builder.offset(pointer, start), bytes=count)


def begin_kernel(builder: GridBuilder, grid: Grid, group_count: int, streamed: Mapping[int, int]) -> None:
    """Wait for the kernel before. Every kernel must begin so, for then all earlier ones have ended too.

    `streamed` has the sizes of the arguments that the kernel will read whole, by their numbers.
    """
    if grid.overlap is None:
        return
    # A waiting group holds on to its processor. So a kernel that fills the machine keeps back those behind
    # the next, lest they crowd onto the first processors that come free.
    costs = grid.costs.grid
    is_small = group_count < costs.fewest_filling_groups
    if is_small:
        builder.spelled(grid.overlap.admit, VOID)
    for number, byte_count in streamed.items():
        _prefetch(builder, grid, group_count, builder.parameters[number], byte_count)
    builder.spelled(grid.overlap.wait, VOID)
    if not is_small and group_count <= costs.most_admitting_groups:
        builder.spelled(grid.overlap.admit, VOID)
