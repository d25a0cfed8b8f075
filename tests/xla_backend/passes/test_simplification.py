import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.targets.costs import CPU_COSTS
from tests.support.cpu import whole_numbers
from tests.support.programs import module_of, run
from xla_backend.passes.algebraic_simplifier import AlgebraicSimplifier
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.common_subexpression_elimination import CommonSubexpressionElimination
from xla_backend.passes.empty_array_elimination import EmptyArrayElimination
from xla_backend.passes.loop_invariant_motion import LoopInvariantMotion
from xla_backend.passes.sort_rewriter import SortRewriter

X = np.float32([[-0.0, 0.0, np.inf], [np.nan, 1e-45, 3]])


def transformed(step, function, *arguments):
    """The entry after the pass, which must not have changed a bit of the results."""
    before = CallInliner().run(module_of(function, *arguments))
    after = step.run(before)
    for actual, expected in zip(run(after, *arguments), run(before, *arguments), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        np.testing.assert_array_equal(
            np.signbit(actual) & (actual == 0), np.signbit(expected) & (expected == 0)
        )
    return after.entry


def opcodes(computation):
    return [
        x.opcode
        for x in computation.instructions
        if x.opcode not in ("parameter", "constant", "broadcast_in_dim")
    ]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x * 1 - 0).T.T, []),
        (lambda x: x + 0, ["add"]),
        (lambda x: x * 0, ["multiply"]),
        (lambda x: x / 4, ["multiply"]),
        (lambda x: x / 3, ["divide"]),
        (lambda x: x / 2.0**127, ["divide"]),
        (lambda x: x * (jnp.ones(3) * 2 + 1), ["multiply"]),
        (lambda x: x * jnp.exp(jnp.float32(1)), ["exponential", "multiply"]),
        (lambda x: lax.dynamic_slice(x, (5, 1), (1, 2)), ["slice"]),
        (lambda x: x.at[1].add(2), ["slice", "add", "dynamic_update_slice"]),
        (lambda x: lax.switch(jnp.int32(1), [jnp.abs, jnp.negative], x), ["negate"]),
    ],
)
def test_simplifier(function, expected):
    assert opcodes(transformed(AlgebraicSimplifier(CPU_COSTS.passes), function, X)) == expected


def test_equal_values_merge_but_not_across_a_barrier():
    def function(x):
        return jnp.abs(x), jnp.abs(x), jnp.abs(lax.optimization_barrier(x))

    assert opcodes(transformed(CommonSubexpressionElimination(), function, X)).count("abs") == 2


def test_empty_arrays_leave_no_work():
    def function(x):
        return x.sum(1), x @ x.T, jnp.pad(x, 1), jnp.sort(x)

    entry = transformed(EmptyArrayElimination(), function, np.zeros((2, 0), np.float32))
    assert all(0 not in operand.dimensions for x in entry.instructions for operand in x.operands)


def test_invariant_work_leaves_a_loop():
    def function(x, y):
        return lax.fori_loop(0, 3, lambda _, total: total + y @ y, x)

    entry = transformed(
        LoopInvariantMotion(CPU_COSTS.passes), function, whole_numbers(9, 9), whole_numbers(9, 9, seed=1)
    )
    (loop,) = (x for x in entry.instructions if x.opcode == "while")
    assert "dot_general" in opcodes(entry) and "dot_general" not in opcodes(loop.computations[1])


def test_equal_invariants_leave_a_loop_as_one():
    def function(x, y):
        return lax.fori_loop(0, 3, lambda _, total: total * (y @ y) + y @ y, x)

    entry = transformed(
        LoopInvariantMotion(CPU_COSTS.passes), function, whole_numbers(9, 9), whole_numbers(9, 9, seed=1)
    )
    assert [x.opcode for x in entry.instructions].count("dot_general") == 1


def test_arrays_of_equal_elements_stay_in_a_loop():
    def function(x, y):
        return lax.fori_loop(0, 3, lambda _, total: total % lax.abs(jnp.full_like(total, y)), x)

    entry = transformed(LoopInvariantMotion(CPU_COSTS.passes), function, whole_numbers(99), np.float32(-3))
    assert opcodes(entry).count("abs") == 0


def test_calls_are_inlined():
    function = jax.jit(lambda x: lax.optimization_barrier(x)[0] * 2)
    assert "call" not in opcodes(transformed(CallInliner(), lambda x: function(x) + function(-x), X))


@pytest.mark.parametrize("function", [jnp.sort, jnp.argsort, lambda x: lax.sort((x, -x), num_keys=2)])
def test_the_usual_comparators_become_keys(function):
    entry = transformed(SortRewriter(), function, X)
    assert [x.computations for x in entry.instructions if x.opcode == "argsort"] == [()]
