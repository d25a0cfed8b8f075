"""`lax.Tolerance` on the functions that JAX itself would lower to several ops."""

import inspect

import jax
import numpy as np
import pytest
import scipy.special
from jax import lax

from xla_backend.passes.result_accuracy import REAL_ULPS

X = np.linspace(0.01, 9, 20_000, dtype=np.float32)
EXACT = {"erfc": scipy.special.erfc, "exp2": np.exp2, "log2": np.log2, "logistic": scipy.special.expit}
TAKING_ACCURACY = [
    name
    for name in EXACT
    if hasattr(lax, name) and "accuracy" in inspect.signature(getattr(lax, name)).parameters
]


def apply(name, x, **tolerance):
    return np.asarray(jax.jit(lambda x: getattr(lax, name)(x, accuracy=lax.Tolerance(**tolerance)))(x))


@pytest.mark.parametrize("name", TAKING_ACCURACY)
def test_a_bound_is_met_or_refused(name, device):
    rtol = REAL_ULPS["jax.erfc"][0] * 2.0**-23 if name == "erfc" else 6e-8
    np.testing.assert_allclose(apply(name, X, rtol=rtol), EXACT[name](X.astype(np.float64)), rtol=rtol)
    with pytest.raises(jax.errors.JaxRuntimeError, match="cannot keep the result_accuracy"):
        apply(name, X, rtol=5e-8)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_bound_on_a_complex_function_is_met(name, device):
    z = X + 1j * X[::-1]
    np.testing.assert_allclose(
        apply(name, z, rtol=6e-8), getattr(np, name)(z.astype(np.complex128)), rtol=6e-8
    )
