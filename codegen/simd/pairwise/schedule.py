"""Picks the schedule of a pairwise fold."""

from __future__ import annotations

from codegen.simd.sweeps import SimdSchedule
from codegen.targets.target import Target
from codegen.tensor.pairwise import PairwiseFold


def schedule_pairwise_fold(problem: PairwiseFold, target: Target) -> SimdSchedule:
    """To keep start-up short, it imports the schedules on first use."""
    from codegen.simd.pairwise.streamed import StreamedFold
    from codegen.simd.pairwise.tiled import TiledFold

    is_streamed = problem.kept.extent <= target.costs.passes.most_streamed_lines and not problem.crosses
    return (StreamedFold if is_streamed else TiledFold)(problem, target).schedule()
