"""Scatters whose threads each update a copy of the target."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from codegen.simd import scatter
from codegen.targets.costs import Costs
from codegen.targets.costs.simd import SimdCosts
from tests.support.cpu import TARGETS, check, whole_numbers

EAGER = dataclasses.replace(TARGETS["small caches"], costs=Costs(simd=SimdCosts(task_work=64)))


@pytest.mark.parametrize(
    ("method", "dtype", "window", "has_copies"),
    [
        ("max", np.float32, (), True),
        ("min", jnp.bfloat16, (3,), True),
        ("add", np.int8, (), True),
        ("multiply", np.int32, (2,), True),
        ("max", np.bool_, (), True),
        ("add", np.float32, (), False),
        ("add", jnp.bfloat16, (), False),
        ("set", np.int32, (), False),
    ],
)
def test_only_exact_updates_are_shared_out(method, dtype, window, has_copies, monkeypatch):
    calls = []
    on_copies = scatter._on_copies
    monkeypatch.setattr(scatter, "_on_copies", lambda *arguments: calls.append(1) or on_copies(*arguments))
    random = np.random.default_rng(0)
    indices = random.integers(-3, 60, 2000, np.int32)
    indices[indices == 7] = 8
    updates = whole_numbers(2000, *window)
    updates = 2 * updates + 1 if method == "multiply" else updates > 3 if dtype is np.bool_ else updates
    arguments = whole_numbers(50, *window, dtype=dtype), indices, updates.astype(dtype)
    check(lambda x, i, y: getattr(x.at[i], method)(y), *arguments, target=EAGER)
    assert bool(calls) == has_copies
