"""The algorithms of linear algebra, as calls of cuSOLVER and cuBLAS wherever those are the faster."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from codegen.targets.costs import Costs
from stream_executor.cuda.solver import Routine
from transfer import Shape
from transfer.element_type import S32
from xla_backend.backends.cuda.library_calls import call_library
from xla_backend.hlo.arrays import Array, where
from xla_backend.passes.expanders import jacobi, matrices
from xla_backend.passes.expanders.linear_algebra_calls import Algorithms, portable_algorithms
from xla_backend.passes.expanders.svd import Svd, right_vectors_by_eigh

_MOST_ELEMENTS = 2**31 - 1
_LARGEST_JACOBI_EIGENPROBLEM = 32
_LARGEST_EIGENPROBLEM = 20_000
"""The library counts elements in 32 bits, and its workspace here is several matrices."""


def _steps(a: Array) -> int:
    """How many rows or columns an algorithm takes in turn. Arrays here are stacks of matrices."""
    return min(a.shape[1:])


def _call(
    name: str, a: Array, others: Sequence[Array], shapes: Sequence[Shape], **fields: Any
) -> list[Array]:
    """Call a `Routine` on `a` and, untransposed, `others`. Return `a` overwritten, and the other results."""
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


class _Solvers:
    """Each algorithm calls a library, or else the portable algorithm of its name."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs.libraries
        self._panel_columns = costs.passes.panel_columns
        self._portable = portable_algorithms(costs.passes)
        self.svd = Svd(
            right_vectors=self._right_vectors, qr=self.qr, householder_product=self.householder_product
        )

    def _is_large(self, a: Array, *others: Array) -> bool:
        elements = max(x.instruction.shape.element_count for x in (a, *others))
        is_long_stack = elements >= self._costs.fewest_stack_elements
        is_wide = _steps(a) > self._costs.widest_elementwise_matrix
        return (_steps(a) > self._panel_columns or (is_long_stack and is_wide)) and elements <= _MOST_ELEMENTS

    def _suits_single_calls(self, a: Array) -> bool:
        return self._is_large(a) and a.shape[0] * self._costs.steps_per_solver_call < _steps(a)

    def _suits_batched_call(self, a: Array) -> bool:
        return a.shape[0] > 1 and a.shape[0] * self._costs.steps_per_batched_matrix >= _steps(a)

    def cholesky(self, a: Array) -> tuple[Array, Array]:
        if not self._is_large(a):
            return self._portable.cholesky(a)
        factor, info = _call("potrf", a, [], [_info(a)], is_batched=self._suits_batched_call(a))
        # The library need not notice a NaN.
        first_nan = matrices.first_true(~(matrices.diagonal(factor).real > 0))
        return matrices.lower_triangle(factor), where(info == 0, first_nan, info)

    def lu(self, a: Array) -> tuple[Array, Array, Array]:
        is_batched = self._is_large(a) and a.shape[1] == a.shape[2] and self._suits_batched_call(a)
        if not (is_batched or self._suits_single_calls(a)):
            return self._portable.lu(a)
        shapes = [Shape(S32, (a.shape[0], _steps(a))), _info(a)]
        finite, is_bad = _finite(a)
        factors, pivots, info = _call("getrf", finite, [], shapes, is_batched=is_batched)
        return where(is_bad, math.nan, factors), pivots, info

    def qr(self, a: Array) -> tuple[Array, Array]:
        if not self._suits_single_calls(a):
            return self._portable.qr(a)
        packed, taus, _ = _call("geqrf", a, [], [Shape(a.type, (a.shape[0], _steps(a))), _info(a)])
        return packed, taus

    def householder_product(self, packed: Array, taus: Array) -> Array:
        _, rows, columns = packed.shape
        count = taus.shape[1]
        if not (self._suits_single_calls(packed) and rows >= columns >= count > 0):
            return self._portable.householder_product(packed, taus)
        return _call("orgqr", packed, [taus], [_info(packed)], reflectors=count)[0]

    def eigh(self, a: Array) -> tuple[Array, Array, Array]:
        is_large = self._is_large(a) or _steps(a) > self._costs.largest_own_eigenproblem
        if (
            not is_large
            or _steps(a) > _LARGEST_EIGENPROBLEM
            or a.instruction.shape.element_count > _MOST_ELEMENTS
        ):
            return self._portable.eigh(a)
        finite, is_bad = _finite(matrices.lower_triangle(a))
        name = "syevj" if _steps(a) <= _LARGEST_JACOBI_EIGENPROBLEM else "syevd"
        is_batched = name == "syevj" or _steps(a) <= self._costs.largest_batched_eigenproblem
        shapes = [Shape(a.type.real_type, a.shape[:2]), _info(a)]
        scale = matrices.safe_scale(finite, matrices.ROWS, matrices.COLUMNS)
        vectors, values, info = _call(
            name, matrices.over_real(finite, scale), [], shapes, is_batched=is_batched
        )
        return vectors, values * scale[:, 0], where(is_bad[:, 0, 0], 1, info)

    def _right_vectors(self, a: Array) -> tuple[Array, Array, Array]:
        if not (self._is_large(a) and 2 * _steps(a) <= _LARGEST_EIGENPROBLEM):
            return jacobi.right_vectors(a)
        return right_vectors_by_eigh(a, self.eigh, lambda v: self.householder_product(*self.qr(v)))

    def triangular_solve(self, a: Array, b: Array, **options: Any) -> Array:
        if not self._is_large(a, b):
            return self._portable.triangular_solve(a, b, **options)
        return _call("trsm", b, [a.transposed], [], is_batched=self._suits_batched_call(a), **options)[0]


def library_algorithms(costs: Costs) -> Algorithms:
    solvers = _Solvers(costs)
    return Algorithms(*(getattr(solvers, name) for name in Algorithms._fields))
