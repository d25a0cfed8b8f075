"""The op `pairwise_fold`, which folds an array over pairs, such as attention's scores, and never stores it.

The array has the dimensions `[*batch, kept, folded]`. All operands have that rank, and a size of one in any
batch dimension along which they do not vary. For each pair, the first computation makes one *term* for each
fold, from the values of the short products and then the elements of the inputs.

With a second computation, the op is an online softmax. That one makes a *score* from the same scalars, and
the first takes one more: the weight `exp(score - peak)`. The peak is the highest score along `folded`, and in
this difference an infinite one counts as the nearest finite number. Each term must be proportional to the
weight, and be summed. Two more results then come first: the peak, and the sum of the weights.

Each result is `[parts, *batch, kept, width]`. The folded side is cut into blocks, which are dealt out to the
parts in turn, and each part has a peak and totals of its own. A part may take a higher score of the same line
for its peak, which changes nothing once the parts are joined.

An op with a `cross` folds both sides in one pass, and has no softmax. Its parts take blocks of the kept side.
So a cross gives `[parts, *batch, folded, width]`, and the other results have a single part.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from transfer.shape import Shape
from xla_backend.hlo.attributes import PairwiseForm
from xla_backend.hlo.ir import Computation, Instruction

_T = TypeVar("_T")


class Operands(NamedTuple, Generic[_T]):
    """The op's operands, or their values, by their role."""

    factors: Sequence[tuple[_T, _T]]
    """For each short product, `[*batch, kept, depth]` and `[*batch, folded, depth]`, of one type."""
    inputs: Sequence[_T]
    """Each is `[*batch, kept, folded]`, with a size of one on any side along which it does not vary."""
    matrices: Sequence[_T]
    """For each mix, `[*batch, folded, width]`, and for each cross, `[*batch, kept, width]`."""
    ceilings: _T | None
    """A number for each square block of pairs, which never changes a result. It promises that the block adds
    nothing to any line whose peak is so far above it that `exp(ceiling - peak)` is zero. Without a softmax,
    the peak counts as zero."""


def split_operands(form: PairwiseForm, operands: Sequence[_T]) -> Operands[_T]:
    first = 2 * form.product_count
    stop = len(operands) - form.has_ceilings
    middle = stop - len(form.matrix_folds)
    factors = list(zip(operands[:first:2], operands[1:first:2], strict=True))
    ceilings = operands[-1] if form.has_ceilings else None
    return Operands(factors, operands[first:middle], operands[middle:stop], ceilings)


def pairwise_fold(
    form: PairwiseForm, operands: Sequence[Instruction], computations: Sequence[Computation], precision: str
) -> Instruction:
    """The op, on operands in the order of `Operands`. Products, terms, scores and results have one type."""
    element_type = computations[-1].results[0].element_type
    matrices = iter(split_operands(form, operands).matrices)
    *batch, kept, folded = form.extents
    kept_parts = 1 if "cross" in form.folds else form.parts
    shapes = []
    for kind in [*["maximum", "add"] * (len(computations) - 1), *form.folds]:
        parts, lines = (form.parts, folded) if kind == "cross" else (kept_parts, kept)
        width = next(matrices).dimensions[-1] if kind in form.matrix_folds else 1
        shapes.append(Shape(element_type, (parts, *batch, lines, width)))
    attributes = {"pairwise": tuple(form), "precision": precision}
    return Instruction("pairwise_fold", Shape.tuple_of(shapes), operands, attributes, computations)
