"""Sums of f32 updates with no sort. They are added as 64-bit integers, so their order changes no bit.

A first sweep finds each element's largest update. That sets the unit in which a second counts them all,
as finely as their number leaves room for. A last one adds the sum to the element, and rounds once.
"""

from __future__ import annotations

import math

from codegen.grid.scatter.atomic import AtomicUpdates
from codegen.grid.scatter.updates import Updates
from codegen.grid.scope import GridScope
from codegen.grid.sweeps import GridSchedule, for_each
from codegen.ir import F32, F64, I32, I64, Value
from codegen.tensor.expression import scratch_for
from codegen.tensor.index import Index

_FRACTION_BITS, _BIAS = 23, 127
_INFINITY = 0x7F800000
_POSITIVE, _NEGATIVE = 1, 1 << 32
"""Where the largest update is zero or infinite, the sum only counts those like it, in these units by sign."""


def _magnitude(value: Value) -> Value:
    """Integers that ascend with the absolute value, up to infinity and then NaN."""
    return value.bitcast(I32) & 0x7FFFFFFF


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 1023).convert(I64) << 52).bitcast(F64)


class FixedPointSums:
    def __init__(self, scatter: Updates) -> None:
        self.scatter = scatter
        self.result = scatter.problem.stores[0].buffer
        self.peaks, self.sums = (scratch_for(type, self.result.size) for type in (I32, I64))

    def schedule(self) -> GridSchedule:
        scatter, size = self.scatter, self.result.size
        sweeps = [
            for_each(size, self._clear, scatter.grid),
            AtomicUpdates(scatter, "maximum", self.peaks, self._size).sweep(),
            AtomicUpdates(scatter, "add", self.sums, self._counted).sweep(),
            for_each(size, self._finish, scatter.grid),
        ]
        return GridSchedule(sweeps, [self.peaks, self.sums])

    def _clear(self, scope: GridScope, element: Index) -> None:
        for buffer in (self.peaks, self.sums):
            scope.write(buffer, element, scope.builder.constant(0, buffer.type))

    def _unit_exponent(self, peak: Value) -> Value:
        """That of the unit. No update reaches twice the peak's power of two, so no sum overflows."""
        bits = 62 - self.scatter.updates.bit_length()
        return peak.builder.maximum(peak >> _FRACTION_BITS, 1) - _BIAS - bits

    def _size(self, scope: GridScope, _: Value, point: Index) -> Value:
        return _magnitude(self.scatter.update_at(scope, point))

    def _counted(self, scope: GridScope, element: Value, point: Index) -> Value:
        builder, value = scope.builder, self.scatter.update_at(scope, point)
        peak = scope.read(self.peaks, scope.bind(builder.index(element), self.result.size))
        units = value.convert(F64) * _power_of_two(-self._unit_exponent(peak))
        by_sign = builder.select(value.bitcast(I32) < 0, builder.constant(_NEGATIVE, I64), _POSITIVE)
        tally = builder.select(_magnitude(value).eq(peak), by_sign, 0)
        is_ordinary = (peak > 0) & (peak < _INFINITY)
        return builder.select(is_ordinary, builder.unary("round_even", units).convert(I64), tally)

    def _finish(self, scope: GridScope, element: Index) -> None:
        builder = scope.builder
        peak, count = scope.read(self.peaks, element), scope.read(self.sums, element)
        has_positive, has_negative = (count & (_NEGATIVE - 1)).ne(0), count >= _NEGATIVE
        total = count.convert(F64) * _power_of_two(self._unit_exponent(peak))
        for condition, special in [
            (peak.eq(0) & ~has_positive, -0.0),
            (peak.eq(0) & has_positive, 0.0),
            (peak.eq(_INFINITY) & has_positive, math.inf),
            (peak.eq(_INFINITY) & has_negative, -math.inf),
            ((peak > _INFINITY) | (peak.eq(_INFINITY) & has_positive & has_negative), math.nan),
        ]:
            total = builder.select(condition, builder.constant(special, F64), total)
        with builder.if_(peak.ne(0) | count.ne(0)):
            scope.write(
                self.result, element, (scope.read(self.result, element).convert(F64) + total).convert(F32)
            )
