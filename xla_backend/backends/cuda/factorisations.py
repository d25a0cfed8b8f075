"""The algorithms of linear algebra, as calls of cuSOLVER and cuBLAS wherever those are the faster."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from codegen.targets.costs import GPU_COSTS
from stream_executor.cuda.solver import Routine
from transfer import Shape
from transfer.element_type import S32
from xla_backend.backends.cuda.library_calls import call_library
from xla_backend.hlo.arrays import Array, where
from xla_backend.passes.expanders import matrices
from xla_backend.passes.expanders.linear_algebra_calls import portable_algorithms

PORTABLE = portable_algorithms(GPU_COSTS.passes)
_LARGEST_UNROLLED = 4
_FEWEST_ELEMENTS = 1 << 12
"""Stacks of narrower matrices are elementwise work, and smaller stacks fit into one kernel."""
_MOST_ELEMENTS = 2**31 - 1
_LARGEST_BATCHED_EIGENPROBLEM = 32
_LARGEST_EIGENPROBLEM = 20_000
"""The library counts elements in 32 bits, and its workspace here is several matrices."""
_STEPS_PER_CALL = 32
"""Our steps take a whole stack at once. A call, which takes one matrix, costs about this many of them."""
_STEPS_PER_BATCHED_MATRIX = 128
"""The batched routines give each matrix few threads, so a few large matrices go one by one."""


def _steps(a: Array) -> int:
    return min(a.shape[1:])


def _is_large(a: Array, *others: Array) -> bool:
    elements = max(x.instruction.shape.element_count for x in (a, *others))
    is_wide = _steps(a) > GPU_COSTS.passes.panel_columns or (
        _steps(a) > _LARGEST_UNROLLED and elements >= _FEWEST_ELEMENTS
    )
    return is_wide and elements <= _MOST_ELEMENTS


def _suits_single_calls(a: Array) -> bool:
    return _is_large(a) and a.shape[0] * _STEPS_PER_CALL < _steps(a)


def _suits_one_call(a: Array) -> bool:
    return a.shape[0] > 1 and a.shape[0] * _STEPS_PER_BATCHED_MATRIX >= _steps(a)


def _call(
    name: str, a: Array, others: Sequence[Array], shapes: Sequence[Shape], **fields: Any
) -> list[Array]:
    """The overwritten matrices, and results of the given shapes. `others` go to the library as they are."""
    batch, rows, columns = a.shape
    routine = Routine(name=name, type=a.type.dtype.name, batch=batch, rows=rows, columns=columns, **fields)
    operands = [x.instruction for x in (a.transposed, *others)]
    flops = batch * rows * columns * max(map(_steps, [a, *(x for x in others if x.rank == 3)]))
    results = call_library(
        f"__cusolver${name}", routine, operands, [operands[0].shape, *shapes], flops, aliases=[(0, 0)]
    )
    return [Array(results[0]).transposed, *map(Array, results[1:])]


def _info(a: Array) -> Shape:
    return Shape(S32, a.shape[:1])


def _finite(a: Array) -> tuple[Array, Array]:
    """Zeros in place of each matrix that is not finite, and which those are.

    cuSOLVER's LU can lose a NaN, and its eigensolver can fail the whole call for one.
    """
    is_bad = (~(abs(a) < math.inf)).reduce("or", False, matrices.ROWS, matrices.COLUMNS)
    return where(is_bad, 0, a), is_bad


def _cholesky(a: Array) -> tuple[Array, Array]:
    if not _is_large(a):
        return PORTABLE.cholesky(a)
    factor, info = _call("potrf", a, [], [_info(a)], is_batched=_suits_one_call(a))
    # The library need not notice a NaN.
    first_nan = matrices.first_true(~(matrices.diagonal(factor).real > 0))
    return matrices.lower_triangle(factor), where(info == 0, first_nan, info)


def _lu(a: Array) -> tuple[Array, Array, Array]:
    is_batched = _is_large(a) and a.shape[1] == a.shape[2] and _suits_one_call(a)
    if not (is_batched or _suits_single_calls(a)):
        return PORTABLE.lu(a)
    shapes = [Shape(S32, (a.shape[0], _steps(a))), _info(a)]
    finite, is_bad = _finite(a)
    factors, pivots, info = _call("getrf", finite, [], shapes, is_batched=is_batched)
    return where(is_bad, math.nan, factors), pivots, info


def _qr(a: Array) -> tuple[Array, Array]:
    if not _suits_single_calls(a):
        return PORTABLE.qr(a)
    packed, taus, _ = _call("geqrf", a, [], [Shape(a.type, (a.shape[0], _steps(a))), _info(a)])
    return packed, taus


def _householder_product(packed: Array, taus: Array) -> Array:
    (_, rows, columns), count = packed.shape, taus.shape[1]
    if not (_suits_single_calls(packed) and rows >= columns >= count > 0):
        return PORTABLE.householder_product(packed, taus)
    return _call("orgqr", packed, [taus], [_info(packed)], reflectors=count)[0]


def _eigh(a: Array) -> tuple[Array, Array, Array]:
    is_batched = _is_large(a) and _steps(a) <= _LARGEST_BATCHED_EIGENPROBLEM
    if not (is_batched or (_suits_single_calls(a) and _steps(a) <= _LARGEST_EIGENPROBLEM)):
        return PORTABLE.eigh(a)
    finite, is_bad = _finite(matrices.lower_triangle(a))
    name, shapes = "syevj" if is_batched else "syevd", [Shape(a.type.real_type, a.shape[:2]), _info(a)]
    scale = matrices.safe_scale(finite, matrices.ROWS, matrices.COLUMNS)
    vectors, values, info = _call(name, matrices.over_real(finite, scale), [], shapes, is_batched=is_batched)
    return vectors, values * scale[:, 0], where(is_bad[:, 0, 0], 1, info)


def _triangular_solve(a: Array, b: Array, **options: Any) -> Array:
    if not _is_large(a, b):
        return PORTABLE.triangular_solve(a, b, **options)
    return _call("trsm", b, [a.transposed], [], is_batched=_suits_one_call(a), **options)[0]


LIBRARIES = PORTABLE._replace(
    cholesky=_cholesky,
    eigh=_eigh,
    householder_product=_householder_product,
    lu=_lu,
    qr=_qr,
    triangular_solve=_triangular_solve,
)
