"""Reductions and scans accumulate in f32 and in blocks, whatever their body, and keep their terms' order."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from codegen.simd.schedule import schedule
from tests.support import cpu, opencl_devices
from tests.support.long_folds import CASES, assert_near
from tests.support.programs import module_of
from xla_backend.lowering.fusion import FusionLowering
from xla_backend.tools.testing.comparison import drift
from xla_backend.tools.testing.random_programs.long_folds import generate_long_fold

GRIDS = {
    "few items": {"parallel_items": 4},
    "lone items": {"max_group_size": 1, "subgroup_size": 1},
    "little shared memory": {"max_group_size": 256, "shared_memory_bytes": 1024},
}


@pytest.mark.parametrize("platform", ["cpu", "interpreter", "opencl"])
@pytest.mark.parametrize("name", CASES)
def test_a_long_fold_is_near_its_exact_result(name, platform):
    function, x, exact = CASES[name]
    assert_near(xb.compile(function, x, platform=platform)(x), exact)


@pytest.mark.parametrize("target", cpu.TARGETS)
def test_random_folds_on_other_processors(target):
    first = 100 * list(cpu.TARGETS).index(target)
    for program in map(generate_long_fold, range(first, first + 8)):
        module = cpu.optimize(program.module, cpu.TARGETS[target])
        assert not drift(*cpu.execute(module, program.arguments, cpu.TARGETS[target]), program.exact), (
            module.name
        )


@pytest.mark.parametrize("grid", GRIDS)
def test_random_folds_on_other_grids(grid):
    device, first = opencl_devices.device_with(**GRIDS[grid]), 1000 + 100 * list(GRIDS).index(grid)
    for program in map(generate_long_fold, range(first, first + 4)):
        executable = device.compile(program.module, xb.Options(verify=True))
        results = opencl_devices.execute(device, executable, program.arguments)
        assert not drift(*results, program.exact), program.module.name


def test_a_body_of_the_users_own_gets_threads_and_the_same_bits_from_any_number():
    def function(x):
        return lax.reduce(x, -np.inf, jnp.logaddexp, (0,))

    x = np.random.default_rng(0).normal(size=300_007).astype(np.float32)
    (fusion,) = cpu.kernels_of(cpu.optimize(module_of(function, x)).entry)
    problem = FusionLowering(fusion, cpu.HOST.costs.passes).problem
    assert schedule(problem, cpu.HOST).sweeps[0].task_count > 1
    targets = [dataclasses.replace(cpu.HOST, thread_count=count) for count in (1, 2, 5)]
    results = [cpu.execute(cpu.optimize(module_of(function, x), target), [x], target) for target in targets]
    assert len({result.tobytes() for (result,) in results}) == 1
