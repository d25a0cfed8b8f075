"""The LLVM road's kernels, really run."""

import ctypes
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from tests.support import fiber_device
from tests.support.c_compiler import needs_gcc
from tests.support.grid_cases import CASES
from tests.support.opencl_devices import check, whole_numbers
from xla_backend.runtime.registry import get_devices
from xla_backend.tools.testing.differential import Checker
from xla_backend.tools.testing.random_programs import generate

pytestmark = needs_gcc


@pytest.fixture
def fibers():
    xb.register_backend("fibers", fiber_device.BACKEND)
    return get_devices("fibers")[0]


def _change_target(monkeypatch, **changes):
    target = dataclasses.replace(fiber_device.FiberCompiler().llvm_target(None), **changes)
    monkeypatch.setattr(fiber_device.FiberCompiler, "llvm_target", lambda *_: target)


@pytest.mark.parametrize("name", CASES)
def test_schedule_matches_the_evaluator(fibers, name):
    function, arguments, _ = CASES[name]
    check(fibers, function, *arguments)


@pytest.mark.parametrize("optimize", [False, True])
def test_shuffles_of_every_width_in_a_loop(fibers, monkeypatch, optimize):
    def program(arrays, trips):
        def body(_, arrays):
            return [x[::-1] - x.max(1, keepdims=True) for x in arrays]

        return lax.fori_loop(0, trips, body, arrays)

    _change_target(monkeypatch, optimize=optimize)
    shuffles = ctypes.c_long.in_dll(fiber_device.runtime(), "fiber_shuffle_count")
    shuffles.value = 0
    arrays = [whole_numbers(5, 90, dtype=x, limit=50) for x in (np.int8, jnp.bfloat16, np.int64, np.float64)]
    with jax.enable_x64():
        check(fibers, program, arrays, np.int32(3))
    assert shuffles.value > 0


@pytest.mark.parametrize("seed", range(50, 54))
def test_random_programs(fibers, seed):
    assert Checker("fibers").check(generate(seed)) is None


def test_the_device_shows_a_barrier_that_does_nothing(fibers, monkeypatch):
    _change_target(monkeypatch, barrier="fence seq_cst")
    function, arguments, _ = CASES["transpose"]
    with pytest.raises(AssertionError, match="not equal"):
        check(fibers, function, *arguments)
