"""A target's cost record changes what the passes decide, and never a value."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.llvm.emitter import emit_llvm
from tests.support.cpu import TARGETS, check, execute, optimize, whole_numbers
from tests.support.programs import module_of
from xla_backend.backends.native.program import emit_program

TARGET = TARGETS["small caches"]
X = whole_numbers(128, 64)
DEFINITE = X[:12] @ X[:12].T
IMAGES = whole_numbers(2, 8, 6, 6)


def tuned(**fields):
    costs = dataclasses.replace(TARGET.costs, passes=TARGET.costs.passes._replace(**fields))
    return dataclasses.replace(TARGET, costs=costs)


def opcodes_of(module):
    return [x.opcode for x in module.entry.walk()]


def pooled(x):
    return lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "VALID")


CASES = {
    "most_kernel_outputs": (1, "fusion", lambda x: (x + 1, x * 2), X),
    "most_kernel_work": (2, "fusion", lambda x: abs(x * 3 + 1) * x - 2, X),
    "cheap_work": (100, "fusion", lambda x: jnp.exp(x[0] / 4)[None] * x, whole_numbers(3, 80)),
    "caches_per_tiled_array": (100, "tiled_call", lambda x: x - x.max(1, keepdims=True), X),
    "most_folded_elements": (
        1,
        "multiply",
        lambda x: x + jnp.array([1.0, 2.0]) * np.float32([3, 4]),
        X[0, :2],
    ),
    "most_unrolled_terms": (3, "dot_general", lambda x: x @ x.T, X[:, :3]),
    "fewest_channels_last": (
        9,
        "transpose",
        lambda x: lax.conv(x, np.tile(IMAGES, (4, 1, 1, 1)), (1, 1), "SAME"),
        IMAGES,
    ),
    "most_unrolled_pooling_terms": (1, "scatter", jax.grad(lambda x: pooled(x).sum()), X[:9, :9]),
    "shortest_dft": (65, "dft", lambda x: jnp.fft.fft(x).real, X[:8]),
    "most_unrolled_columns": (12, "while", jnp.linalg.cholesky, DEFINITE),
    "panel_columns": (5, "dot_general", jnp.linalg.cholesky, DEFINITE),
}
"""For some fields: another value, an opcode whose count that changes, a function and its argument."""


@pytest.mark.parametrize("field", CASES)
def test_a_field_changes_a_decision_and_no_value(field):
    value, opcode, function, argument = CASES[field]
    atol = 1e-4 if field in ("cheap_work", "shortest_dft", "most_unrolled_columns", "panel_columns") else 0
    usual, changed = (
        check(function, argument, target=x, atol=atol) for x in (TARGET, tuned(**{field: value}))
    )
    assert opcodes_of(usual).count(opcode) != opcodes_of(changed).count(opcode)


def test_lowering_reads_the_record_too():
    targets = [TARGET, tuned(most_unrolled_taps=1)]
    usual, changed = (emit_llvm(emit_program(check(pooled, X, target=x), x).kernels) for x in targets)
    assert usual != changed


@pytest.mark.parametrize("fields", [{"panel_columns": 5}, {"most_unrolled_columns": 1}, {"panel_columns": 1}])
def test_factorisations_are_right_with_any_panels(fields):
    def function(a):
        q, r = jnp.linalg.qr(a)
        return q @ r

    target = tuned(**fields)
    (product,) = execute(optimize(module_of(function, X[:13, :11]), target), [X[:13, :11].copy()], target)
    np.testing.assert_allclose(product, X[:13, :11], atol=1e-5)
