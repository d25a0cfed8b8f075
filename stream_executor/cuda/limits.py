"""What kernels are made for. It is the same for every GPU, so that all of them sum in the same order."""

from __future__ import annotations

from codegen.targets.grid import Grid

OLDEST_ARCHITECTURE = 80
MOST_KERNEL_ARGUMENTS = 500
"""Their addresses may take 4096 bytes."""
GRID = Grid(group_size=256, shared_bytes=48 << 10, subgroup_size=32, parallel_items=1 << 17)

_TEGRA = frozenset({87, 88, 101, 110})
"""They share machine code neither with other GPUs nor with one another."""


def needs_ptx(built_for: int, gpu: int) -> bool:
    """Whether machine code is of no use to a GPU that is no older, so that the driver must compile PTX."""
    if built_for in _TEGRA or gpu in _TEGRA:
        return built_for != gpu
    return built_for // 10 != gpu // 10
