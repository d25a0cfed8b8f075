"""Lets a loop know that a cache is finite, so that the hidden part of that need not be read at all.

A hidden value still spreads a NaN, so a streamed fold has to look through the blocks that it skips. If the
loop only ever writes a little of the cache, it can look once beforehand, and then at what it writes.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from transfer.element_type import PRED
from transfer.shape import Shape
from xla_backend.hlo import ops, traits
from xla_backend.hlo.arrays import Array, apply, constant, where
from xla_backend.hlo.ir import Computation, Instruction
from xla_backend.hlo.pairwise import split_operands
from xla_backend.hlo.rewrite import substitute
from xla_backend.hlo.widening import holds
from xla_backend.passes.base import RewritePass
from xla_backend.passes.pairwise.seeds import VIEWS


def _with_finite(flag: Array, values: Sequence[Instruction]) -> Instruction:
    """Whether the flag holds, and all elements of the values are finite."""
    for value in (x for x in values if x.element_type.is_float):
        magnitudes = abs(Array(value)).reshape(value.shape.element_count)
        flag &= apply("is_finite", magnitudes.reduce("maximum", 0, 0)[0])
    return flag.instruction


def _overwrites(value: Instruction) -> Instruction | None:
    """The op that makes the value by replacing some elements of its first operand, if one does."""
    if value.opcode == "get_tuple_element" and (scatter := value.operands[0]).opcode == "scatter":
        (body,) = scatter.computations
        return scatter if body.results == body.parameters[1:] else None
    return value if value.opcode == "dynamic_update_slice" else None


def _sources(value: Instruction) -> list[Instruction]:
    """Arrays that hold all of a value's numbers: the one that it started as, and those written into that."""
    written: list[Instruction] = []
    while True:
        if update := _overwrites(value):
            written.append(traits.new_values(update))
            value = update.operands[0]
        elif value.opcode in VIEWS or (
            value.opcode == "convert" and holds(value.element_type, value.operands[0].element_type)
        ):
            value = value.operands[0]
        else:
            return [value, *written]


class FiniteCacheTracking(RewritePass):
    """Gives a loop one more carry for each streamed fold in it whose matrices are such caches."""

    opcodes = ("while",)

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        condition, body = instruction.computations
        carry_count = len(body.results)
        is_cache = {x: x in body.parameters[carry_count:] for x in body.parameters}
        following = dict(zip(body.parameters, body.results, strict=False))
        is_cache |= {x: _sources(result)[0] is x for x, result in following.items()}
        flags, starts, ends = [], [], []
        replaced = {}
        for fold in body.instructions:
            if fold.opcode != "pairwise_fold":
                continue
            form = fold.attributes.pairwise
            _, _, matrices, ceilings = split_operands(form, fold.operands)
            sources = [_sources(matrix) for matrix in matrices]
            if ceilings is None or form.covers_matrices or not all(is_cache.get(x[0]) for x in sources):
                continue
            flag = Array(ops.parameter(Shape(PRED)))
            caches = [x[0] for x in sources]
            flags.append(flag.instruction)
            starts.append(
                _with_finite(
                    constant(True, PRED), [instruction.operands[body.parameters.index(x)] for x in caches]
                )
            )
            ends.append(
                _with_finite(flag, [y for x in caches if x in following for y in _sources(following[x])[1:]])
            )
            is_finite = Array(_with_finite(flag, [y for x in sources for y in x[1:]]))
            operands = [*fold.operands[:-1], where(is_finite, Array(ceilings), np.inf).instruction]
            replaced[fold] = fold.changed(
                operands=operands, pairwise=tuple(form._replace(covers_matrices=True))
            )
        if not replaced:
            return None
        tracking = Computation([*flags, *body.parameters], [*ends, *body.results], body.instructions)
        ignoring = [*(ops.parameter(x.shape) for x in flags), *condition.parameters]
        loop = ops.while_(
            substitute(condition, {}, ignoring),
            substitute(tracking, replaced),
            [*starts, *instruction.operands],
        )
        return ops.make_tuple(ops.unpack(loop.changed(**instruction.attributes))[len(flags) :])
