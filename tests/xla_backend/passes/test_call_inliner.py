"""Calls that stay calls: each callee is compiled once, and gives what it would have given inlined."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from tests.support.costs import with_step_costs
from tests.support.cpu import HOST, check, optimize, whole_numbers
from tests.support.fuzz_guard_pages import check_guarded
from tests.support.programs import module_of
from xla_backend.backends.native.program import emit_program
from xla_backend.buffers.assignment import assign_buffers
from xla_backend.buffers.plan import Copy, all_steps
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Computation, Module
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.tools.testing.random_programs import generate

KEEPING = with_step_costs(HOST, least_inlining_growth=-1 << 30, most_inlining_growth=0)
"""A target that inlines no call that it can run."""
X = whole_numbers(10, 12)


def doubling(depth, leaf):
    function = jax.jit(leaf)
    for _ in range(depth):
        function = jax.jit(lambda x, inner=function: inner(inner(x)))
    return function


def test_a_recursive_function_adds_little_code_for_each_level():
    module = optimize(module_of(doubling(16, lambda x: x * 3 + 1), np.uint32([1, 2])))
    assert sum(function.size for function in emit_program(module, HOST).kernels.functions) < 1 << 13
    expected = np.uint32([1, 2])
    for _ in range(1 << 16):
        expected = expected * 3 + 1
    function = xb.compile(doubling(16, lambda x: x * 3 + 1), expected)
    np.testing.assert_array_equal(function(np.uint32([1, 2])), expected)


def test_small_callees_and_those_with_much_at_stake_are_inlined():
    @jax.jit
    def layer(x, w):
        for _ in range(30):
            x = jnp.tanh(x @ w) + 1
        return x

    def model(x, w):
        for _ in range(20):
            x = jnp.where(x > 0, layer(x, w), x)
        return x

    def callees(side):
        module = module_of(model, np.zeros((2, side), "f"), np.zeros((side, side), "f"))
        entry = CallInliner(HOST.costs.steps).run(module).entry
        return {x.computations for x in entry.instructions if x.opcode == "call"}

    assert (len(callees(4)), len(callees(1024))) == (1, 0)


def test_a_kept_call_updates_its_operand_in_place():
    update = jax.jit(lambda x, i: x.at[i].add(1))
    module = check(
        lambda x: lax.fori_loop(0, 5, lambda i, x: update(update(x, i), i + 2), x), X, target=KEEPING
    )
    bodies = {x.computations[0]: x.attributes.aliases for x in module.entry.walk() if x.opcode == "call"}
    programs = [Module(name="callee", entry=body, aliases=dict(pairs)) for body, pairs in bodies.items()]
    steps = [step for program in (module, *programs) for step in all_steps(assign_buffers(program).steps)]
    assert programs and sum(isinstance(x, Copy) and x.source.shape.byte_size == X.nbytes for x in steps) == 1


def test_kept_calls_take_operands_of_any_kind():
    @jax.jit
    def callee(x, y, z, empty):
        return x.at[0].set(y[1]), z * z, y, empty + 1, lax.fori_loop(0, 3, lambda _, y: y @ X.T @ X % 3, y)

    def function(x):
        first = callee(x, x, lax.complex(x, -x), x[:0])
        return first, callee(first[0], x, first[1], first[3]), x + 1

    assert "call" in check(function, X, target=KEEPING).entry.opcodes


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_as_a_callee(seed):
    sample = generate(seed)
    callee = sample.module.entry
    parameters = [ops.parameter(x.shape) for x in callee.parameters]
    entry = Computation(parameters, ops.unpack(ops.call(callee, parameters)))
    module = dataclasses.replace(sample.module, entry=entry)
    check_guarded(dataclasses.replace(sample, module=module), KEEPING)


def test_a_backend_that_inlines_every_call_refuses_too_many():
    with pytest.raises(xb.UnsupportedError, match="once its calls are inlined: the limit is 5000000"):
        xb.compile(doubling(22, lambda x: x + 1), X, platform="interpreter")


def test_kept_calls_and_tables_of_steps_survive_saving(tmp_path):
    def function(x):
        x = doubling(12, lambda x: x * 3 + 1)(x)
        for _ in range(300):
            x = jnp.cumsum(x[::-1])
        return x

    x = np.arange(100, dtype=np.uint32)
    expected = x
    for _ in range(1 << 12):
        expected = expected * 3 + 1
    for _ in range(300):
        expected = np.cumsum(expected[::-1], dtype=np.uint32)
    compiled = xb.compile(function, x)
    assert " call(" in compiled.text()
    compiled.save(tmp_path / "saved")
    np.testing.assert_array_equal(xb.load(tmp_path / "saved")(x), expected)
