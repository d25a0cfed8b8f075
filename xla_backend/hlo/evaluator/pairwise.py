"""`pairwise_fold`, on the whole array of pairs. It skips no block, and sums in f64."""

from __future__ import annotations

import numpy as np

from xla_backend.hlo.evaluator.interpreter import Array, Arrays, rule, vectorize
from xla_backend.hlo.evaluator.numbers import double
from xla_backend.hlo.ir import Instruction
from xla_backend.hlo.pairwise import split_operands


def _shares(instruction: Instruction, length: int) -> list[Array]:
    """For each part, which positions of a side it takes."""
    form = instruction.attributes.pairwise
    owners = np.arange(length) // form.block % form.parts
    return [owners == part for part in range(form.parts)]


def _part(instruction: Instruction, scalars: Arrays, matrices: Arrays) -> list[Array]:
    """The results for some positions of the folded side."""
    terms_of, *scoring = map(vectorize, instruction.computations)
    results = []
    for score_of in scoring:
        (score,) = score_of(*scalars)
        peak = score.max(-1, keepdims=True)
        largest = np.finfo(score.dtype).max
        weight = np.exp(score - np.clip(peak, -largest, largest))
        scalars = [*scalars, weight]
        results = [peak, double(weight).sum(-1, keepdims=True)]
    remaining = iter(matrices)
    for kind, term in zip(instruction.attributes.pairwise.folds, terms_of(*scalars), strict=True):
        if kind == "mix":
            results.append(double(term) @ double(next(remaining)))
        elif kind == "cross":
            weighed = double(term).swapaxes(-1, -2), double(next(remaining))
            owned = _shares(instruction, term.shape[-2])
            results.append(np.stack([weighed[0][..., own] @ weighed[1][..., own, :] for own in owned]))
        else:
            results.append((np.sum if kind == "add" else np.max)(double(term), -1, keepdims=True))
    return results


@rule("pairwise_fold")
def pairwise_fold(instruction: Instruction, *operands: Array) -> Arrays:
    form = instruction.attributes.pairwise
    dtype = instruction.result_shapes[0].element_type.dtype
    factors, inputs, matrices, _ = split_operands(form, operands)
    products = [(double(kept) @ double(folded).swapaxes(-1, -2)).astype(dtype) for kept, folded in factors]
    scalars = [np.broadcast_to(x, form.extents) for x in (*products, *inputs)]
    if "cross" in form.folds:
        pairs = zip(_part(instruction, scalars, matrices), instruction.result_shapes, strict=True)
        return [result.reshape(shape.dimensions).astype(dtype) for result, shape in pairs]
    parts = [
        _part(instruction, [x[..., own] for x in scalars], [x[..., own, :] for x in matrices])
        for own in _shares(instruction, form.extents[-1])
    ]
    return [np.stack(results).astype(dtype) for results in zip(*parts, strict=True)]
