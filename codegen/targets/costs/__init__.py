"""The cost records: all that is tuned by measurement, with one record for each kind of target.

A cost changes how fast a program runs, and perhaps the order of a sum. It never makes code wrong.
"""

from dataclasses import dataclass

from codegen.targets.costs.grid import GridCosts
from codegen.targets.costs.libraries import LibraryCosts
from codegen.targets.costs.pallas import PallasCosts
from codegen.targets.costs.passes import PassCosts
from codegen.targets.costs.simd import SimdCosts
from codegen.targets.costs.steps import StepCosts


@dataclass(frozen=True, kw_only=True, eq=False)
class Costs:
    """One target's tuning, in sections. Records compare by identity, so they are cheap in keys."""

    passes: PassCosts = PassCosts()
    simd: SimdCosts = SimdCosts()
    grid: GridCosts = GridCosts()
    steps: StepCosts = StepCosts()
    libraries: LibraryCosts = LibraryCosts()
    pallas: PallasCosts = PallasCosts()


CPU_COSTS = Costs()
GPU_COSTS = Costs(
    passes=PassCosts(
        storing=40,
        most_body_lanes=1 << 20,
        most_decoding_rows=128,
        fewest_pairs=1 << 22,
        shortest_streamed_side=128,
        fewest_streamed_row_bytes=256,
        fewest_streamed_bytes=1 << 27,
        fewest_grid_streamed_pairs=1 << 16,
    ),
    pallas=PallasCosts(chunk_size=1 << 25, divergent_chunk_size=1 << 23, most_divergent_steps=1 << 12),
)
"""Fewer pairs stay in the cache, and a fold's extra launches and longer compile would not pay."""
TENSOR_CORE_COSTS = Costs(
    passes=GPU_COSTS.passes._replace(
        most_kernel_outputs=24,
        most_streamed_lines=32,
        fewest_streamed_bytes=1 << 24,
        pair_term_work=0.15,
        pair_storing=70,
        pair_line_work=16,
        slow_pair_overhead=5,
    ),
    pallas=GPU_COSTS.pallas,
)
HELIUM_COSTS = Costs(
    simd=SimdCosts(shuffled_access_cost=4, gathered_lane_cost=3, shortest_transposed_side=1 << 30)
)
"""Helium has no instruction that picks lanes, so a shuffle moves them one by one."""
