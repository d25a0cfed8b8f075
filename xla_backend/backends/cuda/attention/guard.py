"""Keeps cuDNN's results only where they are what the program says, and otherwise runs the fold after all.

cuDNN skips hidden pairs whatever they hold, and has its own ways with scores that are not finite. So the
guard looks at its peaks and masses, and at what the mask hides.
"""

from __future__ import annotations

from collections.abc import Sequence

from transfer.element_type import F32, S32
from xla_backend.backends.cuda.attention.outputs import MASS, PEAK, Output
from xla_backend.backends.cuda.attention.scores import LARGEST_PEAK, Band
from xla_backend.backends.cuda.attention.strides import behind_views
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, apply
from xla_backend.hlo.ir import Instruction, post_order
from xla_backend.hlo.pairwise import split_operands

_LEAST_MASS = 0.5
"""The peak's own weight is about one."""


def _largest_magnitude(array: Instruction) -> Array:
    return abs(Array(array).astype(F32)).reduce("maximum", 0, *range(array.rank)).reshape()


def is_unusual(fold: Instruction, band: Band, output: Output, given: Sequence[Instruction]) -> Array:
    """Whether the results that cuDNN has `given` may be wrong. Each comparison fails for a NaN."""
    form = fold.attributes.pairwise
    ((q, k),), _, (v,), _ = split_operands(form, fold.operands)
    peak, mass = Array(given[PEAK]), Array(given[MASS])
    is_usual = (abs(peak) <= LARGEST_PEAK) & (mass >= _LEAST_MASS) & output.is_normalised(peak, mass)
    result = (~is_usual).any()
    queries, keys = form.extents[-2:]
    if (band.first, band.last) != (1 - queries, keys - 1):
        result |= (~apply("is_finite", Array(v))).any()
    if band.largest_product is not None:
        bound = _largest_magnitude(q) * _largest_magnitude(k) * q.dimensions[-1]
        result |= ~(bound <= band.largest_product)
    return result


def _read_by(fold: Instruction) -> list[Instruction]:
    """The arrays from which a branch makes the fold's operands. It makes the ceilings too, if it can."""
    (factors,), _, matrices, ceilings = split_operands(fold.attributes.pairwise, fold.operands)
    arrays = dict.fromkeys(map(behind_views, (*factors, *matrices)))
    if ceilings and any(x.opcode == "parameter" or x.has_side_effect for x in post_order([ceilings], arrays)):
        arrays[ceilings] = None
    return list(arrays)


def refolded_if(
    condition: Array, fold: Instruction, own: Sequence[Instruction], given: Sequence[Instruction]
) -> list[Instruction]:
    """The `given` values, or under the condition the fold's `own`, which a branch then computes over them."""
    arrays = _read_by(fold)

    def keep(*parameters: Instruction) -> Sequence[Instruction]:
        return parameters[: len(given)]

    def refold(*parameters: Instruction) -> Sequence[Instruction]:
        copies = dict(zip(arrays, parameters[len(given) :], strict=True))
        for x in post_order(own, arrays):
            copies[x] = x.with_operands(copies[operand] for operand in x.operands)
        return [copies[x] for x in own]

    operands = [*given, *arrays]
    branches = [ops.trace(branch, (x.shape for x in operands)) for branch in (keep, refold)]
    choice = ops.case(condition.astype(S32).instruction, branches, operands)
    return ops.unpack(choice.changed(location=fold.location))
