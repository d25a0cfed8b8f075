"""Reads a fold's score as a scaled product in a band of diagonals, and as a very low number outside it.

A *diagonal* is a key's position less a query's. A mask that is shown to be the same all along each diagonal
is evaluated at the first pair of each, so its spelling does not matter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from transfer.element_type import F32, S32, S64, ElementType
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.evaluator import evaluate_constant
from xla_backend.hlo.ir import Instruction, post_order
from xla_backend.hlo.pairwise import split_operands
from xla_backend.passes.pairwise.digits import Unsuited

LARGEST_PEAK = 1024.0
"""Within this, the last bits of a score hardly move its weight, and a hidden score has none."""
_HIGHEST_HIDDEN = -4 * LARGEST_PEAK
_LARGEST_POSITION = 1 << 30
"""The sum of two does not wrap."""
_FOLDABLE = opcodes.ELEMENTWISE | opcodes.MOVEMENT | {"constant", "iota"}
_MOST_EVALUATED_ELEMENTS = 1 << 26


class Band(NamedTuple):
    """The scores are `scale * product` from the `first` diagonal to the `last`."""

    scale: float
    first: int
    last: int
    largest_product: float | None
    """If the mask is added or multiplied, the magnitude up to which it surely hides a product."""
    is_rounded: bool
    """Whether the program rounds its scores to the type of the factors."""


class _Known(NamedTuple):
    """A term that no product enters."""

    values: np.ndarray
    """One for the first pair of each diagonal."""
    drift: int = 0
    """What a step along a diagonal adds."""


class _Linear(NamedTuple):
    """For each diagonal, a term that is `factor * product + offset`. No offset was ever above zero."""

    factor: np.ndarray
    offset: np.ndarray
    reads_product: np.ndarray


def _is_evaluable(op: Instruction) -> bool:
    return op.opcode in _FOLDABLE and op.shape.element_count <= _MOST_EVALUATED_ELEMENTS


def _linear(term: _Known | _Linear) -> _Linear:
    if isinstance(term, _Linear):
        return term
    return _Linear(np.zeros_like(term.values), term.values, np.zeros(term.values.shape, bool))


def _drift(opcode: str, drifts: Sequence[int]) -> int:
    if not any(drifts) or (opcode == "compare" and drifts[0] == drifts[1]):
        return 0
    signs = {"add": (1, 1), "subtract": (1, -1), "negate": (-1,), "convert": (1,)}.get(opcode)
    if signs is None:
        raise Unsuited
    return sum(sign * drift for sign, drift in zip(signs, drifts, strict=True))


def _with_known(opcode: str, term: _Linear, known: np.ndarray) -> _Linear:
    """Only ops that keep the order of scores, and raise none by a constant, so that nothing cancels."""
    if opcode == "multiply" and (np.isfinite(known) & (known >= 0)).all():
        return _Linear(term.factor * known, term.offset * known, term.reads_product)
    if opcode == "add" and (known <= 0).all():
        return term._replace(offset=term.offset + known)
    raise Unsuited


class _Diagonals:
    """The terms of one score, each as vectors with an element for each diagonal."""

    def __init__(self, queries: int, keys: int) -> None:
        self.numbers = np.arange(1 - queries, keys)
        self._longest = min(queries, keys)

    def _known(self, values: np.ndarray, drift: int, element_type: ElementType) -> _Known:
        if drift:
            reach = np.abs(values.astype(np.float64)).max() + abs(drift) * self._longest
            if element_type not in (S32, S64) or reach >= _LARGEST_POSITION:
                raise Unsuited
        return _Known(values, drift)

    def of_input(self, operand: Instruction) -> _Known:
        if not all(map(_is_evaluable, post_order([operand]))):
            raise Unsuited
        matrices = evaluate_constant(operand).reshape(-1, *operand.dimensions[-2:])
        matrix = matrices[0]
        later = matrix[tuple(slice(1 if size > 1 else 0, None) for size in matrix.shape)]
        earlier = matrix[: later.shape[0], : later.shape[1]]
        drift = int(later[0, 0]) - int(earlier[0, 0]) if operand.element_type in (S32, S64) else 0
        steps_evenly = (
            (later.astype(np.int64) - earlier == drift).all() if drift else (later == earlier).all()
        )
        if not steps_evenly or (matrices != matrix).any():
            raise Unsuited
        starts = (
            np.clip(x, 0, size - 1)
            for x, size in zip((-self.numbers, self.numbers), matrix.shape, strict=True)
        )
        return self._known(matrix[tuple(starts)], drift, operand.element_type)

    def of_product(self) -> _Linear:
        ones = np.ones(self.numbers.shape, np.float32)
        return _Linear(ones, np.zeros_like(ones), ones > 0)

    def of_op(self, op: Instruction, operands: Sequence[_Known | _Linear]) -> _Known | _Linear:
        if op.opcode == "constant":
            return _Known(np.broadcast_to(op.attributes.value, self.numbers.shape))
        known = [x for x in operands if isinstance(x, _Known)]
        if len(known) == len(operands):
            drift = _drift(op.opcode, [x.drift for x in known])
            arrays = [ops.constant(x.values, y.element_type) for x, y in zip(known, op.operands, strict=True)]
            values = evaluate_constant(op.changed(Shape(op.element_type, self.numbers.shape), arrays))
            return self._known(values, drift, op.element_type)
        if op.opcode == "select":
            arms = zip(_linear(operands[1]), _linear(operands[2]), strict=True)
            return _Linear(*(np.where(known[0].values, x, y) for x, y in arms))
        if len(operands) != 2 or not known:
            raise Unsuited
        (term,) = (x for x in operands if isinstance(x, _Linear))
        if op.opcode == "subtract" and term is operands[0]:
            return _with_known("add", term, -known[0].values)
        return _with_known(op.opcode, term, known[0].values)


def _before_rounding(score: Instruction, narrow: ElementType) -> Instruction:
    if score.opcode == "convert" and score.operands[0].element_type is narrow:
        (rounded,) = score.operands
        if rounded.opcode == "convert" and rounded.operands[0].element_type is F32:
            return rounded.operands[0]
    return score


def find_band(fold: Instruction) -> Band:
    """That of a softmax over one product. It raises `Unsuited` if the score is anything else."""
    form = fold.attributes.pairwise
    ((left, _),), inputs, _, _ = split_operands(form, fold.operands)
    product, *parameters = fold.computations[1].parameters
    (result,) = fold.computations[1].results
    root = _before_rounding(result, left.element_type)
    diagonals = _Diagonals(*form.extents[-2:])
    terms: dict[Instruction, _Known | _Linear] = {product: diagonals.of_product()}
    terms |= zip(parameters, map(diagonals.of_input, inputs), strict=True)
    with np.errstate(all="ignore"):
        for op in post_order([root], terms):
            terms[op] = diagonals.of_op(op, [terms[x] for x in op.operands])
    factor, offset, reads_product = _linear(terms[root])
    scale = float(factor.max())
    is_visible = (factor == scale) & (offset == 0)
    visible = diagonals.numbers[is_visible]
    is_band = len(visible) and len(visible) == visible[-1] - visible[0] + 1
    if not (is_band and 0 < scale < np.inf and (offset[~is_visible] <= _HIGHEST_HIDDEN).all()):
        raise Unsuited
    added = offset[~is_visible & reads_product]
    # A quarter of the mask leaves it far below any peak. Nor may a score overflow, if it is rounded.
    room = min(-float(added.max()), _largest_number(left.element_type)) / 4 if len(added) else None
    return Band(scale, int(visible[0]), int(visible[-1]), room and room / scale, root is not result)


def _largest_number(element_type: ElementType) -> float:
    return min(float(ml_dtypes.finfo(element_type.dtype).max), 2.0**64)
