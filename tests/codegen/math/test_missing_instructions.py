"""What stands in for the float instructions that a target lacks."""

import dataclasses

import numpy as np
import pytest

from codegen.ir import F32, F64, I64, POINTER, Builder, KernelModule
from codegen.llvm.emitter import emit_llvm
from codegen.llvm.jit import load_module
from codegen.math.power import sqrt
from codegen.targets.host import host_target
from xla_backend.tools.testing.comparison import mismatch


@pytest.mark.parametrize(("type", "dtype"), [(F32, np.float32), (F64, np.float64)])
def test_square_roots_and_extremes_are_exact(type, dtype):
    missing = frozenset({("sqrt", type.bits), ("minimum", type.bits)})
    module = KernelModule(dataclasses.replace(host_target(), library_calls=missing))
    builder = Builder(module, "run", [POINTER, POINTER, POINTER, I64], exported=True)
    left, right, results, count = builder.parameters
    with builder.loop(0, count) as i:
        x, y = builder.load(type, left, i), builder.load(type, right, i)
        for row, value in enumerate([sqrt(x), builder.minimum(x, y), builder.maximum(x, y)]):
            builder.store(value, results, row * count + i)
    assert "@llvm." not in emit_llvm(module)

    generator, limits = np.random.default_rng(0), np.finfo(dtype)
    special = np.array(
        [0, -0.0, 1, -1, 4, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal], dtype
    )
    anything = np.frombuffer(generator.bytes(800_000), dtype)
    subnormal = (anything[:5000].view(f"u{type.element_bytes}") >> limits.nexp + 1).view(dtype)
    x = np.concatenate([special.repeat(10), anything, subnormal])
    y = np.concatenate([np.tile(special, 10), anything[::-1], subnormal[::-1]])
    actual = np.empty((3, len(x)), dtype)
    load_module(module).function(builder.function)(x.ctypes.data, y.ctypes.data, actual.ctypes.data, len(x))

    with np.errstate(invalid="ignore"):
        lower, upper = np.where(np.signbit(x), [x, y], [y, x])
        expected = [
            np.sqrt(x),
            np.where(x == y, lower, np.minimum(x, y)),
            np.where(x == y, upper, np.maximum(x, y)),
        ]
    assert mismatch(actual, np.array(expected)) == ""
