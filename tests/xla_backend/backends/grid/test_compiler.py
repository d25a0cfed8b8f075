"""Which capabilities decide a grid's tuning. Nothing here needs a device."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from codegen.targets.costs import CPU_COSTS, GPU_COSTS
from codegen.targets.costs.steps import StepCosts
from tests.support.programs import module_of
from xla_backend.backends.grid import compiler
from xla_backend.backends.interpreter import InterpreterExecutor

LARGE, SMALL = np.zeros((512, 256), np.float32), np.zeros(700, np.float32)


def emit(function, argument, **capabilities):
    class Described(xb.KernelCompiler):
        def capabilities(self, executor):
            return xb.Capabilities(**capabilities)

        def build(self, program, executor):
            raise xb.UnsupportedError("this device is only described")

    described, executor = Described(), InterpreterExecutor(0)
    module = described.optimized_module(module_of(function, argument), executor, xb.Options())
    return described.emit_program(module, executor, xb.Options())


def used_twice(x):
    y = jnp.exp(x)
    return y.sum(0), y.sum(1), y[::-1] * 2


def small_loop(x):
    return lax.fori_loop(0, 5, lambda _, y: y[::-1] + 1, x)


@pytest.mark.parametrize("has_cheap_barriers", [False, True])
@pytest.mark.parametrize(("parallel_items", "costs"), [(4096, CPU_COSTS), (4097, GPU_COSTS)])
def test_parallel_items_alone_pick_the_costs(parallel_items, costs, has_cheap_barriers):
    capabilities = xb.Capabilities(parallel_items=parallel_items, has_cheap_barriers=has_cheap_barriers)
    assert compiler._grid(capabilities).costs is costs


def test_barriers_change_no_large_kernel_where_the_costs_do():
    sources = {}
    for items in (4096, 4097):
        sources[items] = emit(used_twice, LARGE, parallel_items=items).source
        without = emit(used_twice, LARGE, parallel_items=items, has_cheap_barriers=False)
        assert without.source == sources[items]
    assert sources[4096] != sources[4097]


@pytest.mark.parametrize("parallel_items", [4096, 1 << 17])
@pytest.mark.parametrize(("has_cheap_barriers", "group_size"), [(False, 1), (True, 256)])
def test_only_cheap_barriers_give_merged_steps_many_items(has_cheap_barriers, group_size, parallel_items):
    program = emit(small_loop, SMALL, parallel_items=parallel_items, has_cheap_barriers=has_cheap_barriers)
    assert [kernel.group_size for kernel in program.kernels] == [group_size]
    assert ("barrier(" in program.source) == has_cheap_barriers


def test_another_record_merges_other_steps(monkeypatch):
    costs = dataclasses.replace(GPU_COSTS, steps=StepCosts(most_points_in_loop=SMALL.size - 1))
    assert len(emit(small_loop, SMALL).kernels) == 1
    monkeypatch.setattr(compiler, "GPU_COSTS", costs)
    assert len(emit(small_loop, SMALL).kernels) > 1
