"""Makes overlapping windows share their work, by reducing them in stages that each have few taps.

A window over several dimensions is a window over one after another. A long window is a window of short ones,
followed by the taps that those leave. Nothing is subtracted and no two operands trade places.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo import ops, traits
from xla_backend.hlo.attributes import split_reduction
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.evaluator.grouping import Grouping, grouping_of
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.rewrite import inline_elementwise
from xla_backend.lowering.reduction_order import exact_grouping
from xla_backend.passes.base import RewritePass
from xla_backend.passes.expanders.prefix_scan import constant_values, is_idempotent

_IDENTITIES = {"add": -0.0, "multiply": 1, "xor": 0}
"""Those of the monoids for which it matters how often the initial value is counted."""
_TRIAL_VALUES = (-2, 0, 1, 3, 100)
"""The initial value of any other body has to leave these as they are."""


class _Windows(NamedTuple):
    """Windows at so many `places` along one dimension, with no padding."""

    places: int
    size: int
    stride: int
    dilation: int

    @property
    def span(self) -> int:
        """How many elements lie from the first tap of all to the last."""
        return (self.places - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def split(self, block: int) -> tuple[_Windows, _Windows, _Windows]:
        """Windows of `block` taps, windows of their results, and the windows of the taps that remain."""
        step = math.gcd(self.stride if self.places > 1 else 0, block * self.dilation)
        joins = _Windows(
            self.places, self.size // block, max(1, self.stride // step), block * self.dilation // step
        )
        return _Windows(joins.span, block, step, self.dilation), joins, self._replace(size=self.size % block)


class _Stages:
    """Builds windows with one body, which start from values that may be counted any number of times."""

    def __init__(self, body: Computation, starts: Sequence[Instruction]) -> None:
        self.body = body
        self.starts = starts

    def join(self, earlier: Sequence[Instruction], later: Sequence[Instruction]) -> list[Instruction]:
        joined = inline_elementwise(self.body, [*earlier, *later])
        assert joined is not None
        return joined

    def along(
        self, inputs: Sequence[Instruction], axis: int, windows: _Windows, first: int = 0
    ) -> list[Instruction]:
        """The windows' results, if the first starts at `first`. A window of one tap is just that element."""
        stride = windows.stride if windows.size == 1 else 1
        inputs = [ops.slice_in_dimension(x, axis, first, first + windows.span, stride) for x in inputs]
        if windows.size == 1:
            return inputs
        rank = inputs[0].rank

        def only(number: int) -> list[int]:
            return [number if each == axis else 1 for each in range(rank)]

        reduced = ops.reduce_window(
            inputs,
            self.starts,
            self.body,
            window_dimensions=only(windows.size),
            window_strides=only(windows.stride),
            padding=[(0, 0)] * rank,
            base_dilations=only(1),
            window_dilations=only(windows.dilation),
        )
        return ops.unpack(reduced)

    def in_blocks(
        self, inputs: Sequence[Instruction], axis: int, windows: _Windows, block: int
    ) -> list[Instruction]:
        blocks, joins, rest = windows.split(block)
        totals = self.along(self.along(inputs, axis, blocks), axis, joins)
        if not rest.size:
            return totals
        return self.join(
            totals, self.along(inputs, axis, rest, (windows.size - rest.size) * windows.dilation)
        )


def _starts(body: Computation, initial: Sequence[Instruction]) -> Sequence[Instruction] | None:
    """What every stage can start from, if the body allows stages."""
    if monoids := traits.monoids(body):
        if is_idempotent(body, initial):
            return initial
        pairs = zip(monoids, initial, strict=True)
        return [_identity(monoid) if monoid.opcode in _IDENTITIES else value for monoid, value in pairs]
    values = constant_values(initial)
    if values is None or (grouping := grouping_of(body)) is Grouping.NONE:
        return None
    # A body that never rounds has no excuse for another result.
    if not traits.rounds(body) and {grouping, exact_grouping(body, initial)} != {Grouping.FREE}:
        return None
    for number in _TRIAL_VALUES:
        others = [np.asarray(number).astype(value.dtype) for value in values]
        is_total = number > 0 or grouping is Grouping.FREE
        if is_total and not all(map(np.array_equal, evaluate(body, [*values, *others]), others)):
            return None
    return initial


def _identity(monoid: Instruction) -> Instruction:
    identity = _IDENTITIES[monoid.opcode]
    return ops.constant(identity if monoid.element_type.is_float else int(identity), monoid.element_type)


def _in_turn(windows: Sequence[_Windows]) -> list[tuple[int, _Windows]]:
    """The dimensions that are only sliced, then the others from the last, which keeps the taps in order."""
    return sorted(enumerate(windows), key=lambda pair: (pair[1].size > 1, -pair[0]))


def _padded(instruction: Instruction) -> list[Instruction]:
    low, high = zip(*instruction.attributes.padding, strict=True)
    interior = [dilation - 1 for dilation in instruction.attributes.base_dilations]
    pairs = zip(*split_reduction(instruction.operands), strict=True)
    return [ops.pad(x, fill, low, high, interior) for x, fill in pairs]


@dataclass(frozen=True)
class WindowSharing(RewritePass):
    """Takes `reduce_window` from O(n w) to O(n log w). Narrow floats must have been widened before."""

    opcodes = ("reduce_window",)

    costs: PassCosts

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        attributes = instruction.attributes
        (body,) = instruction.computations
        is_padded = any(map(any, attributes.padding)) or instruction.operands[0].opcode == "pad"
        is_short = math.prod(attributes.window_dimensions) <= self._most_whole_taps(is_padded)
        if is_short or 0 in instruction.result_dimensions or not traits.is_elementwise(body):
            return None
        steps = attributes.window_dimensions, attributes.window_strides, attributes.window_dilations
        windows = list(map(_Windows, instruction.result_dimensions, *steps))
        initial = split_reduction(instruction.operands)[1]
        if not self._gains(windows, is_padded) or (starts := _starts(body, initial)) is None:
            return None
        stages = _Stages(body, starts)
        totals = _padded(instruction)
        for axis, along in _in_turn(windows):
            block = self._plan(along, is_padded)[1]
            is_padded &= along.size == 1
            totals = (
                stages.in_blocks(totals, axis, along, block) if block else stages.along(totals, axis, along)
            )
        if starts is not initial:
            totals = stages.join([ops.broadcast(x, totals[0].dimensions, ()) for x in initial], totals)
        return ops.make_tuple(totals)

    def _most_whole_taps(self, is_padded: bool) -> int:
        return self.costs.most_padded_taps if is_padded else self.costs.most_unrolled_taps

    def _gains(self, windows: Sequence[_Windows], is_padded: bool) -> bool:
        count, taps = math.prod(x.places for x in windows), math.prod(x.size for x in windows)
        direct = self._direct_work(count, taps, is_padded)
        sizes = [along.span for along in windows]
        staged = 0
        for axis, along in _in_turn(windows):
            staged += math.prod(sizes) // along.span * self._plan(along, is_padded)[0]
            sizes[axis] = along.places
            is_padded &= along.size == 1
        return staged < direct

    def _direct_work(self, count: int, taps: int, is_padded: bool) -> int:
        costs = self.costs
        each = costs.masked_tap_work if is_padded and taps > costs.most_padded_taps else 1
        return count * (each * taps + costs.window_stage_work + costs.storing) if taps > 1 else 0

    def _plan(self, windows: _Windows, is_padded: bool = False) -> tuple[int, int]:
        """The work of the windows, and the taps of their first stage; zero if they are best left whole."""
        plans = [(self._direct_work(windows.places, windows.size, is_padded), 0)]
        if windows.size > self._most_whole_taps(is_padded):
            for block in self._blocks(windows, is_padded):
                blocks, joins, rest = windows.split(block)
                # Only blocks that do not overlap are long, and they have nothing to share.
                first = self._direct_work(blocks.places, block, is_padded)
                plans.append((first + self._plan(joins)[0] + self._plan(rest, is_padded)[0], block))
        return min(plans)

    def _blocks(self, windows: _Windows, is_padded: bool) -> set[int]:
        """Sizes for a first stage: one that balances the stages and divides well, and some for a stride."""
        size, stride = windows.size, windows.stride
        stages = math.ceil(math.log(size, max(2, self.costs.widest_window_stage)))
        balanced = min(size ** (1 / max(2, stages)), self._most_whole_taps(is_padded) / 1.5)
        sizes = range(max(2, round(balanced / 1.5)), max(2, round(balanced * 1.5)) + 1)
        blocks = {min(sizes, key=lambda block: (size % block > 1, abs(block - balanced)))}
        if stride > 1 and windows.dilation == 1:
            blocks |= {math.gcd(size, stride), stride * max(1, round(balanced / stride))}
        return {block for block in blocks if 1 < block <= size // 2}
