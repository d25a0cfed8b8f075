"""Cases of dots, convolutions, linear algebra, FFTs and random bits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from transfer.element_type import BF16, F16, F32, S8, S32, U64, ElementType, Kind
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator.numbers import convert
from xla_backend.hlo.ir import Instruction
from xla_backend.tools.kit.catalog.operands import Operands, add, only_f32, usual, variant
from xla_backend.tools.testing.random_programs.dice import has_arithmetic
from xla_backend.tools.testing.random_programs.reductions import convolution_numbers


def _dot(
    lhs: Sequence[int], rhs: Sequence[int], axes: tuple[int, int], make: Operands, **more: Any
) -> Instruction:
    left, right = make.factors(*make.sizes(*lhs)), make.factors(*make.sizes(*rhs))
    return ops.dot_general(left, right, ([axes[0]], [axes[1]]), **more)


_matrix_product = partial(_dot, (9, 35), (35, 19), (1, 0))
add("dot_general", "matrices", has_arithmetic, _matrix_product)
add("dot_general", "large", usual, partial(_dot, (137, 261), (261, 131), (1, 0)))
add("dot_general", "aligned", usual, partial(_dot, (128, 64), (64, 256), (1, 0)))
add("dot_general", "left transposed", usual, partial(_dot, (70, 33), (70, 131), (0, 0)))
add("dot_general", "right transposed", usual, partial(_dot, (33, 70), (131, 70), (1, 1)))
add("dot_general", "matrix and vector", usual, partial(_dot, (67, 131), (131,), (1, 0)))
add("dot_general", "vectors", usual, partial(_dot, (1031,), (1031,), (0, 0)))
add("dot_general", "batched", usual, partial(_dot, (3, 17, 35), (3, 35, 19), (2, 1), batching=([0], [0])))
add("dot_general", "empty sum", only_f32, partial(_dot, (3, 0), (0, 5), (1, 0)))
add("dot_general", "highest", only_f32, partial(_dot, (128, 64), (64, 128), (1, 0), precision="HIGHEST"))
add("dot_general", "into f32", lambda x: x in (BF16, F16), partial(_matrix_product, element_type=F32))
add("dot_general", "into s32", lambda x: x is S8, partial(_matrix_product, element_type=S32))


def _ragged_dot(ragged: str, extents: Sequence[int], shares: Sequence[float], make: Operands) -> Instruction:
    """Each group ends at a share of the ragged rows or terms."""
    rows, terms, columns = make.sizes(*extents)
    stack = [len(shares)] if ragged == "rows" else []
    lhs, rhs = make.factors(rows, terms), make.factors(*stack, terms, columns)
    ends = np.multiply(shares, rows if ragged == "rows" else terms).astype(np.int32)
    return ops.ragged_dot(lhs, rhs, make.given(ends), ragged)


for _ragged in ("rows", "terms"):
    add("ragged_dot", _ragged, has_arithmetic, partial(_ragged_dot, _ragged, (19, 21, 9), (0.3, 0.3, 0.9)))
    add(
        "ragged_dot",
        f"many {_ragged}",
        usual,
        partial(_ragged_dot, _ragged, (137, 141, 67), (0, 0.01, 0.8, 2)),
    )
    add(
        "ragged_dot",
        f"shared {_ragged}",
        only_f32,
        partial(_ragged_dot, _ragged, (70, 67, 33), (0.7, -1, 0.9)),
    )

_CHANNELS_LAST = {"input": (0, 3, 1, 2), "kernel": (2, 3, 0, 1), "output": (0, 3, 1, 2)}
_CHANNELS_FIRST = {"input": (0, 1, 2, 3), "kernel": (1, 0, 2, 3), "output": (0, 1, 2, 3)}
"""For each array, its dimensions in the order that `convolution_numbers` takes."""
_PLAIN_CONVOLUTION = {
    "window_strides": (1, 1),
    "lhs_dilation": (1, 1),
    "rhs_dilation": (1, 1),
    "padding": ((1, 1), (1, 1)),
    "feature_group_count": 1,
    "batch_group_count": 1,
    "precision": "DEFAULT",
}


def _convolution(
    make: Operands,
    layout: dict[str, Any] = _CHANNELS_LAST,
    channels: tuple[int, int] = (3, 5),
    **changes: Any,
) -> Instruction:
    """A plain convolution with some attributes changed. `channels` are each group's inputs and outputs."""
    attributes: dict[str, Any] = _PLAIN_CONVOLUTION | changes
    for array, order in layout.items():
        attributes |= convolution_numbers(array, *order)
    feature_groups, batch_groups = attributes["feature_group_count"], attributes["batch_group_count"]
    batch, height, width, inputs, outputs = make.sizes(2, 9, 11, *channels)
    sizes = {
        "input": (batch * batch_groups, inputs * feature_groups, height, width),
        "kernel": (inputs, outputs * feature_groups * batch_groups, 3, 2),
    }
    lhs, rhs = (make.factors(*(sizes[kind][i] for i in np.argsort(layout[kind]))) for kind in sizes)
    return ops.convolution(lhs, rhs, attributes)


_CONVOLUTIONS: dict[str, dict[str, Any]] = {
    "many channels": {"channels": (16, 32)},
    "strided, channels first": {"layout": _CHANNELS_FIRST, "window_strides": (2, 3)},
    "transposed": {"lhs_dilation": (2, 2), "padding": ((2, 1), (0, -1))},
    "dilated": {"rhs_dilation": (2, 3), "padding": ((2, 2), (0, 3))},
    "depthwise": {"channels": (1, 1), "feature_group_count": 6},
    "feature groups": {"feature_group_count": 2},
    "batch groups": {"batch_group_count": 2},
    "highest": {"channels": (16, 32), "precision": "HIGHEST"},
}
add("convolution", "channels last", has_arithmetic, _convolution)
for _name, _changes in _CONVOLUTIONS.items():
    add("convolution", _name, only_f32, partial(_convolution, **_changes))


def _is_inexact(element_type: ElementType) -> bool:
    return (element_type.is_float or element_type.is_complex) and element_type.bits >= 16


def _definite(make: Operands, batch: int, size: int) -> Instruction:
    """Well-conditioned Hermitian matrices."""
    root = make.normal(batch, size, size)
    return make.given(convert(root @ root.swapaxes(1, 2).conj() / size / 4 + np.eye(size), make.type))


def _cholesky(size: int, lower: bool, make: Operands) -> Instruction:
    return ops.cholesky(_definite(make, *make.sizes(2, size)), lower)


add("cholesky", "lower", _is_inexact, partial(_cholesky, 3, True))
add("cholesky", "upper", only_f32, partial(_cholesky, 19, False))


def _solve(size: int, is_plain: bool, make: Operands) -> Instruction:
    batch, size, count = make.sizes(2, size, 5)
    return ops.triangular_solve(
        _definite(make, batch, size),
        make.factors(batch, *((size, count) if is_plain else (count, size))),
        left_side=is_plain,
        lower=is_plain,
        unit_diagonal=not is_plain,
        transpose_a="NO_TRANSPOSE" if is_plain else "TRANSPOSE",
    )


add("triangular_solve", "left, lower", _is_inexact, partial(_solve, 3, True))
add("triangular_solve", "right, upper, unit", only_f32, partial(_solve, 19, False))


def _fft(fft_type: str, lengths: Sequence[int], make: Operands) -> Instruction:
    batch, *sizes = make.sizes(3, *lengths)
    return ops.fft(make.factors(batch, *sizes), fft_type, sizes)


add("fft", "forward", lambda x: x.is_complex, partial(_fft, "FFT", [16]))
add("fft", "inverse of two dimensions", lambda x: x.is_complex, partial(_fft, "IFFT", [6, 7]))
add("fft", "real", lambda x: x.is_float and x.bits >= 32, partial(_fft, "RFFT", [20]))


@variant("fft", "inverse real", lambda x: x.is_complex)
def _inverse_real_fft(make: Operands) -> Instruction:
    batch, length = make.sizes(3, 20)
    spectrum = np.fft.rfft(make.random.standard_normal((batch, length)))
    return ops.fft(make.given(convert(spectrum, make.type)), "IRFFT", [length])


def _random_bits(algorithm: str, words: int, make: Operands) -> Instruction:
    state = make.given(make.assortment(U64, words))
    return ops.rng_bit_generator(state, Shape(make.type, make.sizes(9, 13)), algorithm)


for _algorithm, _words in (("THREE_FRY", 2), ("PHILOX", 3)):
    _build = partial(_random_bits, _algorithm, _words)
    add("rng_bit_generator", _algorithm, lambda x: x.kind is Kind.UNSIGNED and x.bits >= 8, _build)
