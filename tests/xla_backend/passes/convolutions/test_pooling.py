"""Pooling and its gradient in both layouts."""

import jax
import numpy as np
import pytest
from jax import lax

from codegen.llvm.emitter import emit_llvm
from tests.support.cpu import HOST, check, execute, optimize, whole_numbers
from tests.support.programs import module_of
from xla_backend.backends.native.program import emit_program


def pooling(layout, kind, window, stride, padding):
    def sizes(spatial):
        return [spatial if letter in "HW" else 1 for letter in layout]

    initial, op = {"max": (-np.inf, lax.max), "sum": (0.0, lax.add)}[kind]
    return lambda x: lax.reduce_window(x, initial, op, sizes(window), sizes(stride), padding)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("kind", ["max", "sum"])
@pytest.mark.parametrize(("window", "stride", "padding"), [(2, 2, "VALID"), (3, 2, "SAME"), (3, 3, "SAME")])
def test_values_and_vectors(layout, kind, window, stride, padding):
    pool = pooling(layout, kind, window, stride, padding)
    x = whole_numbers(*({"N": 1, "C": 16, "H": 7, "W": 64}[letter] for letter in layout))

    def with_gradient(x, dy):
        y, pull_back = jax.vjp(pool, x)
        return y, *pull_back(dy)

    module = check(with_gradient, x, whole_numbers(*jax.eval_shape(pool, x).shape, seed=1))
    kernels = emit_llvm(emit_program(module, HOST).kernels).split("define ")
    assert all(" x float>" in kernel for kernel in kernels if "store float" in kernel)


def test_tiling_windows_have_a_gradient_with_no_window_and_no_negative_zero():
    x, dy = whole_numbers(1, 5, 4, 3), np.full((1, 2, 2, 3), -0.0, np.float32)
    pool = pooling("NHWC", "sum", 2, 2, "VALID")
    module = optimize(module_of(lambda dy: jax.vjp(pool, x)[1](dy), dy))
    assert "reduce_window" not in [instruction.opcode for instruction in module.entry.walk()]
    assert not np.signbit(execute(module, [dy])[0]).any()


@pytest.mark.parametrize(("kind", "window"), [("max", 3), ("sum", 2), ("sum", 3)])
def test_a_channels_first_gradient_stays_channels_last_between_convolutions(kind, window):
    def loss(w, x):
        y = pooling("NCHW", kind, window, 2, "SAME")(lax.conv(x, w, (1, 1), "SAME"))
        return lax.conv(y, w, (1, 1), "SAME").sum()

    module = check(jax.grad(loss), whole_numbers(8, 8, 3, 3), whole_numbers(2, 8, 6, 6))
    transposes = {x.operands[0].opcode for x in module.entry.walk() if x.opcode == "transpose"}
    assert transposes == {"parameter"}
    assert sum(x.opcode == "transpose" for x in module.entry.walk()) <= 2
