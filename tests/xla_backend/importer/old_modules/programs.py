"""The programs in this folder's files, which are named PROGRAM-VERSION.FORM after the JAX that wrote them.

To add one, run `python programs.py FILE` in an environment with that version of JAX.
"""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_random = np.random.RandomState(0)
REAL = _random.randn(2, 5, 5).astype(np.float32)
COMPLEX = (_random.randn(4, 4) + 1j * _random.randn(4, 4)).astype(np.complex64)


def _factors(a):
    """LAPACK may choose the signs of vectors, so only their magnitudes are returned."""
    linalg = lax.linalg
    hermitian = a @ a.conj().swapaxes(-1, -2)
    vectors, values = linalg.eigh(a, lower=False, symmetrize_input=False)
    u, singular_values, v = linalg.svd(a[..., :3], full_matrices=False)
    return [
        linalg.cholesky(hermitian, symmetrize_input=False),
        *linalg.qr(a[..., :3]),
        *linalg.lu(a)[:2],
        *linalg.hessenberg(a),
        *linalg.tridiagonal(hermitian, lower=False),
        *map(abs, [vectors, values, u, singular_values, v, *linalg.eig(a), *linalg.schur(a)]),
    ]


def factorize(real, complex_):
    return [*_factors(real), *_factors(complex_), *solve(real, complex_)]


def solve(real, complex_):
    return [
        lax.linalg.triangular_solve(real[0], real[1, :, :2], left_side=True, lower=True, unit_diagonal=True),
        lax.linalg.triangular_solve(complex_, complex_[:3], transpose_a=True, conjugate_a=True),
    ]


def transform(real, complex_):
    return [jnp.fft.rfft2(real), jnp.fft.irfft(complex_, 7), jnp.fft.fft2(complex_), jnp.fft.ifft(complex_.T)]


def pool(real, complex_):
    pooled = lax.reduce_window(real, -np.inf, lax.max, (1, 2, 3), (1, 1, 2), "SAME")
    return [pooled[:, jnp.argmax(complex_.real, 0)].transpose(2, 0, 1)]


def invert(real, complex_):
    return [jnp.arcsinh(complex_.real), jnp.arccos(complex_.imag / 4)]


def _export(jitted):
    try:
        from jax import export
    except ImportError:
        from jax.experimental.export import export
    untested = [f"lapack_{name}" for name in ("sgehrd", "cgehrd", "ssytrd", "chetrd")]
    checks = list(map(export.DisabledSafetyCheck.custom_call, untested))
    return export.export(jitted, disabled_checks=checks)(REAL, COMPLEX)


def _bytecode(jitted):
    stream = io.BytesIO()
    jitted.lower(REAL, COMPLEX).compiler_ir().operation.write_bytecode(stream)
    return stream.getvalue()


_FORMS = {
    "bytecode": _bytecode,
    "export": lambda jitted: _export(jitted).serialize(),
    "hlo": lambda jitted: jitted.lower(REAL, COMPLEX).as_text("hlo").encode(),
    "mhlo": lambda jitted: jitted.lower(REAL, COMPLEX).as_text("mhlo").encode(),
    "mlir": lambda jitted: jitted.lower(REAL, COMPLEX).as_text().encode(),
    "optimized": lambda jitted: jitted.lower(REAL, COMPLEX).compile().as_text().encode(),
    "portable": lambda jitted: _export(jitted).mlir_module_serialized,
}

if __name__ == "__main__":
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    for name in sys.argv[1:]:
        program, form = name.split(f"-{jax.__version__}.")
        with open(name, "wb") as file:
            file.write(_FORMS[form](jax.jit(globals()[program])))
