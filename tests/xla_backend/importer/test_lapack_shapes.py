"""Every LAPACK call that JAX emits is accepted, and none once an array's size is changed."""

import itertools
import re

import jax
import numpy as np
import pytest
from jax.lax import linalg

from xla_backend.importer import import_module
from xla_backend.support.errors import InvalidArgumentError

CALLS = {
    "gees": lambda tall, square: linalg.schur(square),
    "geev": lambda tall, square: linalg.eig(square),
    "gehrd": lambda tall, square: linalg.hessenberg(square),
    "geqp3": lambda tall, square: linalg.qr(tall, pivoting=True, use_magma=False),
    "geqrf": lambda tall, square: linalg.qr(tall.mT),
    "gesdd": lambda tall, square: (linalg.svd(tall), linalg.svd(tall.mT, full_matrices=False)),
    "gesvd": lambda tall, square: linalg.svd(tall, algorithm=linalg.SvdAlgorithm.QR),
    "getrf": lambda tall, square: linalg.lu(tall),
    "gtsv": lambda tall, square: linalg.tridiagonal_solve(*[square[:, 0]] * 3, square[..., :3]),
    "mqr": lambda tall, square: linalg.ormqr(tall, square[:, 0], tall.mT, left=False),
    "potrf": lambda tall, square: linalg.cholesky(square),
    "evd": lambda tall, square: linalg.eigh(square),
    "trd": lambda tall, square: linalg.tridiagonal(square),
    "trsm": lambda tall, square: linalg.triangular_solve(square, tall),
}


def _lowered(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",)).as_text()


def _alone(call, operands, results):
    parameters = ", ".join(f"%p{number}: {spelled}" for number, spelled in enumerate(operands))
    target, config = re.search(r"(@lapack_\w+).*?(mhlo.backend_config = \{.*?\})", call).groups()
    arguments = ", ".join(f"%p{number}" for number in range(len(operands)))
    return f"""func.func @main({parameters}) {{
        %0:{len(results)} = stablehlo.custom_call {target}({arguments}) {{{config}}}
            : ({", ".join(operands)}) -> ({", ".join(results)})
        return }}"""


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("name", CALLS)
def test_shapes(name, dtype):
    text = _lowered(CALLS[name], np.ones((2, 7, 5), dtype), np.ones((2, 5, 5), dtype))
    calls = re.findall(r"@lapack_.*", text)
    assert any(f"{name}_ffi" in call for call in calls)
    for call in calls:
        operands, results = (re.findall(r"tensor<\S*>", x) for x in call.rpartition("} : ")[2].split("->"))
        import_module(_alone(call, operands, results))
        for number, result in enumerate(results):
            smaller = re.sub(r"\d+(?=x[a-z])", "1", result)
            with pytest.raises(InvalidArgumentError, match="the arrays of lapack_"):
                import_module(_alone(call, operands, [*results[:number], smaller, *results[number + 1 :]]))


@pytest.mark.parametrize("sizes", [(5, 3), (3, 5), (1, 1), (0, 3), (3, 0), (0, 4, 2)], ids=str)
def test_every_variant_is_accepted(sizes):
    def variants(x):
        square, results = x @ x.mT, [linalg.lu(x)]
        for first, second in itertools.product((False, True), repeat=2):
            results += [
                linalg.svd(x, full_matrices=first, compute_uv=second),
                linalg.qr(x, full_matrices=first, pivoting=second, use_magma=False),
                linalg.eig(square, compute_left_eigenvectors=first, compute_right_eigenvectors=second),
                linalg.schur(square, compute_schur_vectors=first),
                linalg.triangular_solve(square, x if first else x.mT, left_side=first),
            ]
        return results

    import_module(_lowered(variants, np.ones(sizes, np.float32)))


def test_more_reflectors_than_the_matrix_holds_are_refused():
    """JAX does not check this, and LAPACK would read them from beyond the matrix."""
    matrix = np.ones((5, 3), np.float32)
    with pytest.raises(InvalidArgumentError, match="r is at most n"):
        import_module(_lowered(linalg.ormqr, matrix, matrix[:, 0], matrix))
