"""Adapts linear algebra ops, XLA's custom calls and jaxlib's LAPACK calls to a few algorithms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from codegen.targets.costs.passes import PassCosts
from transfer.element_type import F32
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, where
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.expanders import jacobi
from xla_backend.passes.expanders.cholesky import cholesky
from xla_backend.passes.expanders.expansion import lapack_routine
from xla_backend.passes.expanders.lu import lu
from xla_backend.passes.expanders.matrices import column_numbers, row_numbers
from xla_backend.passes.expanders.qr import householder_product, qr
from xla_backend.passes.expanders.svd import Svd
from xla_backend.passes.expanders.triangular_solve import triangular_solve
from xla_backend.support.errors import InvalidArgumentError

Algorithm = Callable[..., Sequence[Array | None]]
"""From stacks of matrices or vectors to the same. None stands for a result that holds nothing."""


class Algorithms(NamedTuple):
    """The algorithms that all these ops come down to. A backend with a library may replace some."""

    cholesky: Callable[[Array], tuple[Array, Array]]
    eigh: Callable[[Array], tuple[Array, Array, Array]]
    householder_product: Callable[[Array, Array], Array]
    lu: Callable[[Array], tuple[Array, Array, Array]]
    qr: Callable[[Array], tuple[Array, Array]]
    svd: Callable[[Array, bool], tuple[Array, Array, Array, Array]]
    triangular_solve: Callable[..., Array]


def portable_algorithms(costs: PassCosts) -> Algorithms:
    """Those that are made of core ops alone."""
    tuned = (cholesky, householder_product, lu, qr, triangular_solve)
    bound: dict[str, Any] = {x.__name__: functools.partial(x, costs=costs) for x in tuned}
    svd = Svd(
        right_vectors=jacobi.right_vectors, qr=bound["qr"], householder_product=bound["householder_product"]
    )
    return Algorithms(eigh=jacobi.eigh, svd=svd, **bound)


def _check_operands(instruction: Instruction, signature: str) -> None:
    """Checks them against a signature: a word for each, with a letter for each dimension after the batch."""
    words = signature.split()
    operands = instruction.operands
    error = InvalidArgumentError(f"{instruction!r} needs inexact operands of one type and of shapes {words}")
    if len(operands) != len(words) or not operands[0].element_type.real_type.is_float:
        raise error
    batch = operands[0].dimensions[:-2]
    element_type = operands[0].element_type
    sizes: dict[str, int] = {}
    for operand, word in zip(operands, words, strict=True):
        sizes = dict(zip(word, operand.dimensions[len(batch) :], strict=False)) | sizes
        if operand.shape != Shape(element_type, (*batch, *(sizes.get(letter, -1) for letter in word))):
            raise error


def _on_stacks(instruction: Instruction, signature: str, algorithm: Algorithm) -> Instruction:
    """Run an algorithm with the batch dimensions merged into one, in at least single precision."""
    _check_operands(instruction, signature)
    matrix = instruction.operands[0]
    shapes = instruction.shape.tuple_shapes or (instruction.shape,)
    batch = matrix.dimensions[:-2]
    results: Sequence[Array | None] = [None] * len(shapes)
    if all(operand.shape.element_count for operand in instruction.operands if operand.rank == matrix.rank):
        stacks = [
            Array(operand).reshape(math.prod(batch), *operand.dimensions[len(batch) :])
            for operand in instruction.operands
        ]
        results = algorithm(*(stack.astype(F32) if stack.type.bits < 32 else stack for stack in stacks))
    if len(results) != len(shapes):
        raise InvalidArgumentError(f"{instruction!r} must have {len(results)} results")
    finished = []
    for result, shape in zip(results, shapes, strict=True):
        if result is not None and (*batch, *result.shape[1:]) != shape.dimensions:
            raise InvalidArgumentError(f"{instruction!r}: its operands do not give the result {shape}")
        value = Array(ops.full(shape, 0)) if result is None else result.astype(shape.element_type)
        finished.append(value.reshape(*shape.dimensions).instruction)
    return ops.make_tuple(finished) if instruction.shape.is_tuple else finished[0]


def _expand_cholesky(instruction: Instruction, algorithms: Algorithms) -> Instruction:
    lower = instruction.attributes.lower

    def algorithm(a: Array) -> list[Array]:
        factor, info = algorithms.cholesky(a if lower else a.transposed)
        invalid = complex(np.nan, np.nan) if a.type.is_complex else np.nan
        factor = where(info[:, None, None] == 0, factor, invalid)
        return [factor if lower else factor.transposed]

    return _on_stacks(instruction, "nn", algorithm)


def _expand_triangular_solve(instruction: Instruction, algorithms: Algorithms) -> Instruction:
    signature = "mm mn" if instruction.attributes.left_side else "nn mn"
    solve = functools.partial(algorithms.triangular_solve, **instruction.attributes)
    return _on_stacks(instruction, signature, lambda a, b: [solve(a, b)])


def _expand_householder_product(instruction: Instruction, algorithms: Algorithms) -> Instruction:
    return _on_stacks(instruction, "mn k", lambda a, taus: [algorithms.householder_product(a, taus)])


def _expand_eigh(instruction: Instruction, algorithms: Algorithms) -> Instruction:
    """XLA's `Eigh`, with "lower,sort,sweeps,tolerance". Sorting and full convergence suit any of them."""
    lower = not instruction.attributes.backend_config.startswith(b"0")

    def algorithm(a: Array) -> list[Array]:
        vectors, values, info = algorithms.eigh(a if lower else a.adjoint)
        return [where(info[:, None, None] == 0, vectors, np.nan), where(info[:, None] == 0, values, np.nan)]

    return _on_stacks(instruction, "nn", algorithm)


# LAPACK's routines. Each takes the algorithms, its options, which are letters, and then its arrays.

Options = Mapping[str, str]


def _potrf(algorithms: Algorithms, options: Options, a: Array) -> list[Array]:
    lower = options["uplo"] == "L"
    a = a if lower else a.transposed
    factor, info = algorithms.cholesky(a)
    factor = where(row_numbers(a) >= column_numbers(a), factor, a)
    return [factor if lower else factor.transposed, info]


def _trsm(algorithms: Algorithms, options: Options, a: Array, b: Array) -> list[Array]:
    solution = algorithms.triangular_solve(
        a,
        b,
        left_side=options["side"] == "L",
        lower=options["uplo"] == "L",
        unit_diagonal=options["diag"] == "U",
        transpose_a={"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[options["trans_x"]],
    )
    return [solution]


def _syevd(algorithms: Algorithms, options: Options, a: Array) -> Sequence[Array]:
    return algorithms.eigh(a if options["uplo"] == "L" else a.adjoint)


def _gesdd(algorithms: Algorithms, options: Options, a: Array) -> list[Array | None]:
    """The SVD. The first result is the operand's memory, which LAPACK destroys."""
    u, values, v_adjoint, info = algorithms.svd(a, options["mode"] == "A")
    return [a, values, None, None, info] if options["mode"] == "N" else [a, values, u, v_adjoint, info]


_ROUTINES: dict[str | None, tuple[Algorithm, str]] = {
    "geqrf": (lambda algorithms, _, a: algorithms.qr(a), "nm"),
    "gesdd": (_gesdd, "nm"),
    "getrf": (lambda algorithms, _, a: algorithms.lu(a), "nm"),
    "orgqr": (lambda algorithms, _, a, taus: [algorithms.householder_product(a, taus)], "nm k"),
    "potrf": (_potrf, "nn"),
    "syevd": (_syevd, "nn"),
    "trsm": (_trsm, "mm nm"),
}
"""Each routine's algorithm, with the signature of its operands as they are stored."""
_ROUTINES |= {"gesvd": _ROUTINES["gesdd"], "heevd": _ROUTINES["syevd"], "ungqr": _ROUTINES["orgqr"]}


def _expand_lapack(instruction: Instruction, algorithms: Algorithms) -> Instruction:
    """A LAPACK call. Its matrices are column-major, so each array holds a matrix's transpose."""
    config = instruction.attributes.config
    options = {name: chr(value) for name, value in config if isinstance(value, np.uint8)}
    routine, signature = _ROUTINES[lapack_routine(instruction)]
    if options.get("side") == "R":
        signature = "nn nm"

    def flipped(array: Array) -> Array:
        return array.transposed if array.rank == 3 else array

    def algorithm(*stacks: Array) -> list[Array | None]:
        try:
            results = routine(algorithms, options, *map(flipped, stacks))
        except KeyError as error:
            raise InvalidArgumentError(f"{instruction!r}: missing or unknown option {error}") from error
        return [None if result is None else flipped(result) for result in results]

    return _on_stacks(instruction, signature, algorithm)


_RULES = {
    "cholesky": _expand_cholesky,
    "triangular_solve": _expand_triangular_solve,
    "Eigh": _expand_eigh,
    "ProductOfElementaryHouseholderReflectors": _expand_householder_product,
    "Qr": lambda instruction, algorithms: _on_stacks(instruction, "mn", algorithms.qr),
}


def expand(instruction: Instruction, costs: PassCosts, algorithms: Algorithms | None = None) -> Instruction:
    """The op in terms of a backend's algorithms, or else of the portable ones."""
    return _RULES.get(instruction.name, _expand_lapack)(instruction, algorithms or portable_algorithms(costs))
