"""Values that span several registers change no bit of a map, whatever its reads and its tail."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from codegen.llvm.emitter import emit_llvm
from tests.support.cpu import HOST, execute, optimize, whole_numbers
from tests.support.programs import module_of
from xla_backend.backends.native.program import emit_program

X = whole_numbers(37, 150) / 8
CASES = {
    "contiguous": (jax.nn.softplus, X),
    "strided": (lambda x: jax.nn.softplus(x[:, ::2]), X),
    "padded": (lambda x: jax.nn.softplus(jnp.pad(x, 3)), X),
    "gathered": (lambda x, at: jax.nn.softplus(x[at]), X[0], np.arange(3001, dtype=np.int32) * 7 % 150),
    "after a product": (lambda x: jax.nn.softplus(x @ x[:35].T / 64), X),
}


@pytest.mark.parametrize("name", CASES)
def test_a_chain_of_math_functions(name):
    function, *arguments = CASES[name]
    kernels, results = [], []
    for least_work in (1, 1 << 60):
        simd = HOST.costs.simd._replace(least_chained_work=least_work)
        target = dataclasses.replace(HOST, costs=dataclasses.replace(HOST.costs, simd=simd))
        module = optimize(module_of(function, *arguments), target)
        kernels.append(emit_llvm(emit_program(module, target).kernels))
        results.append(execute(module, arguments, target))
    assert kernels[0] != kernels[1]
    np.testing.assert_array_equal(*results)
