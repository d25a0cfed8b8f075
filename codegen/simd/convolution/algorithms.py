"""The table of algorithms, the two short ones, and a heuristic that ranks all by sizes and target alone."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from codegen.ir import Type
from codegen.simd.convolution import staging
from codegen.simd.convolution.direct import schedule_direct, vectorizes_terms
from codegen.simd.convolution.winograd import TILE, schedule_winograd
from codegen.simd.map import schedule_stores
from codegen.simd.products.in_place.schedule import runs_in_place, schedule_in_place
from codegen.simd.products.operands import in_memory_order
from codegen.simd.products.schedule import schedule_product
from codegen.simd.products.unit_choice import choose_unit
from codegen.simd.reduce import schedule_reduce
from codegen.simd.sweeps import SimdSchedule, in_sequence
from codegen.targets.costs.simd import SimdCosts
from codegen.targets.target import Target
from codegen.targets.units import WIDE, Formats, UnitUse
from codegen.tensor.convolution import Convolution, Direction, Geometry, Loader, ResultPart, parts
from codegen.tensor.expression import Apply, Expression, substituted, zero
from codegen.tensor.index import ZERO, by_stride, locate, volume
from codegen.tensor.integers import ceil_divide


def _schedule_implicit_gemm(
    problem: Convolution, parts: Sequence[ResultPart], target: Target, source: Loader | None = None
) -> SimdSchedule:
    """A matrix product that packs patches a strip at a time."""
    if runs_in_place(problem.type, target):
        return schedule_in_place([problem.product(part, source) for part in parts], target)
    schedules = []
    for part in parts:
        product = problem.product(part, source)
        rows, reduced = (in_memory_order(x, product.lhs, {}) for x in (product.rows, product.reduced))
        schedules.append(schedule_product(dataclasses.replace(product, rows=rows, reduced=reduced), target))
    return in_sequence(*schedules)


def _schedule_padded_gemm(problem: Convolution, parts: Sequence[ResultPart], target: Target) -> SimdSchedule:
    """The same from a padded copy with its channels last, in which a row of a patch is one run of memory."""
    source, padding = staging.source_of_parts(problem, parts, target)
    return in_sequence(padding, _schedule_implicit_gemm(problem, parts, target, source))


def _unrolled_sum(problem: Convolution, part: ResultPart, weights: Expression) -> Expression:
    total = zero(problem.type)
    for tap in range(volume(part.reduced)):
        at = locate({}, part.reduced, ZERO + tap)
        source = problem.padded_source(tuple(index.substitute(at) for index in part.source))
        operands = [source, substituted(weights, at), total]
        total = Apply(problem.type, lambda builder, values: builder.multiply_add(*values), operands)
    return total


def _most_unrolled_taps(adjacent_groups: int, type: Type, target: Target) -> int:
    costs = target.costs.simd
    if target.saves_memory:
        return costs.most_taps_saving_memory
    is_wide = adjacent_groups >= costs.most_value_registers * target.lanes(type.element_bytes)
    return costs.most_taps_across_groups if is_wide else costs.most_unrolled_taps


def _schedule_depthwise(problem: Convolution, parts: Sequence[ResultPart], target: Target) -> SimdSchedule:
    """For one channel in each group: a sum over the taps alone, with vectors across groups."""

    def schedule_part(part: ResultPart) -> SimdSchedule:
        product = problem.product(part)
        axes = by_stride(part.axes, product.stores[0].offset)
        adjacent_groups = part.group.extent if product.stores[0].offset.stride(part.group) == 1 else 1
        if volume(part.reduced) > _most_unrolled_taps(adjacent_groups, problem.type, target):
            return schedule_reduce(dataclasses.replace(product.as_reduction(), axes=axes), target)
        others = [*part.reduced, *part.columns]
        weights, packing = product.rhs, SimdSchedule()
        if not (target.saves_memory and problem.type.is_integer):
            weights, packing = staging.contiguous_along(part.group, others, weights, target)
        product.total.define(_unrolled_sum(problem, part, weights))
        return in_sequence(packing, schedule_stores(axes, product.stores, target))

    return in_sequence(*map(schedule_part, parts))


_ALGORITHMS: dict[str, Callable[[Convolution, Sequence[ResultPart], Target], SimdSchedule]] = {
    "implicit_gemm": _schedule_implicit_gemm,
    "padded_gemm": _schedule_padded_gemm,
    "direct": schedule_direct,
    "depthwise": _schedule_depthwise,
    "winograd": schedule_winograd,
}
"""The schedules, by name. The first three take any convolution. No bit depends on the number of threads."""
_PACKING = ("direct", "implicit_gemm", "padded_gemm")
"""Those that take narrow operands as they are."""


def _winograd_applies(geometry: Geometry, type: Type) -> bool:
    steps = [(window.taps, window.stride, window.dilation) for window in geometry.windows]
    return type.is_float and geometry.direction is not Direction.BACKWARD_FILTER and steps == [(3, 1, 1)] * 2


def _winograd_pays(geometry: Geometry, costs: SimdCosts) -> bool:
    tiles = geometry.images * math.prod(ceil_divide(window.outputs, TILE) for window in geometry.windows)
    fill = math.prod(window.outputs for window in geometry.windows) * geometry.images / (tiles * TILE**2)
    is_deep = min(geometry.channels, geometry.features) >= costs.fewest_winograd_channels
    return is_deep and tiles >= costs.fewest_winograd_tiles and fill >= costs.least_winograd_fill


def _is_mostly_padding(geometry: Geometry, part: ResultPart, costs: SimdCosts) -> bool:
    """Whether a padded copy of the source would be far larger than both the source and its patches."""
    padded = math.prod(index.high - index.low + 1 for index in part.source)
    patches = geometry.groups * volume(part.rows) * volume(part.reduced)
    return padded > costs.most_padding_growth * (math.prod(geometry.source_dimensions) + patches)


def _unrolls_in_place(geometry: Geometry, target: Target) -> bool:
    """Whether, to save memory, each group's sum is better spelled out than made from a copy of its taps."""
    costs = target.costs.simd
    if (geometry.channels, geometry.features) != (1, 1) or geometry.direction is Direction.BACKWARD_FILTER:
        return False
    taps = volume(_main_part(geometry).reduced)
    if geometry.groups < costs.fewest_copied_groups:
        return taps <= costs.most_taps_saving_memory
    return taps <= costs.most_taps_in_place and not target.saves_code


def _main_part(geometry: Geometry) -> ResultPart:
    return max(parts(geometry), key=lambda part: (part.weight is not None, volume(part.reduced)))


def unit_of(
    geometry: Geometry, type: Type, formats: Formats, keeps_subnormals: bool, target: Target
) -> UnitUse:
    """The unit on which the convolution would run as a matrix product."""
    part = _main_part(geometry)
    terms = [axis.extent for axis in part.reduced]
    return choose_unit(
        volume(part.rows), volume(part.columns), terms, type, formats, keeps_subnormals, target
    )


def rank_algorithms(
    geometry: Geometry, type: Type, use: UnitUse, is_channels_last: bool, target: Target
) -> list[str]:
    """The algorithms that apply, likely fastest first. `use` is that of `unit_of`."""
    if runs_in_place(type, target):
        return ["depthwise" if _unrolls_in_place(geometry, target) else "implicit_gemm"]
    costs = target.costs.simd
    part = _main_part(geometry)
    columns = part.columns[-1].extent
    is_narrow = 2 * columns < target.lanes(type.element_bytes)
    # A matrix product can also run its vectors along places or phases, and a thin one along the sum.
    has_better_vectors = is_narrow and (volume(part.columns) > columns or not is_channels_last)
    is_thin = columns == 1 or volume(part.rows) < costs.fewest_direct_rows
    ranked = ["direct", "implicit_gemm"]
    is_windowed = volume(part.reduced[:-1]) > 1 and geometry.direction is not Direction.BACKWARD_FILTER
    suits_direct = is_windowed and vectorizes_terms(columns, part.reduced[-1].extent, costs)
    if ((is_thin or has_better_vectors) and not suits_direct) or _is_mostly_padding(geometry, part, costs):
        ranked.reverse()
    elif use.formats != WIDE and not suits_direct and not target.saves_memory:
        has_windows = any(window.taps > 1 for window in geometry.windows)
        ranked = ["padded_gemm", "implicit_gemm", "direct"] if has_windows else ["implicit_gemm", "direct"]
    is_backward_data = geometry.direction is Direction.BACKWARD_DATA
    if (geometry.features if is_backward_data else geometry.channels) == 1:
        ranked.insert(0 if is_narrow or is_thin else 2, "depthwise")
    if _winograd_applies(geometry, type):
        ranked.insert(
            0 if _winograd_pays(geometry, costs) and use.formats == WIDE else len(ranked), "winograd"
        )
    return ranked


def schedule_convolution(problem: Convolution, target: Target) -> SimdSchedule:
    every_part = parts(problem.geometry)
    schedules = []
    if with_terms := [part for part in every_part if part.weight is not None]:
        taken = problem if problem.algorithm in _PACKING else problem.widened()
        schedules.append(_ALGORITHMS[problem.algorithm](taken, with_terms, target))
    for part in every_part:
        if part.weight is None:
            stores = problem.epilogue(part.result, zero(problem.type))
            schedules.append(schedule_stores(by_stride(part.axes, stores[0].offset), stores, target))
    return in_sequence(*schedules)
