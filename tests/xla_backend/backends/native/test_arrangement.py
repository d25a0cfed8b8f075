"""Tables, rounds and outlined functions: no function grows with the program, and no result changes."""

import ctypes
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.llvm.jit import load_module
from codegen.simd.context import CONTEXT, Status
from codegen.tensor.integers import round_up
from stream_executor.host.thread_pool import shared_thread_pool
from tests.support.costs import with_step_costs
from tests.support.cpu import HOST, check, execute, optimize, whole_numbers
from tests.support.fuzz_guard_pages import check_guarded
from tests.support.programs import module_of
from transfer.element_type import F32, S32
from transfer.shape import Shape
from xla_backend.backends.native.program import emit_program
from xla_backend.backends.native.tables import TableWriter
from xla_backend.buffers.plan import Copy
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Computation, Module
from xla_backend.support import limits
from xla_backend.tools.testing.random_programs import generate
from xla_backend.tools.testing.random_programs.twins import generate_twins

_ALL_TABLES = {"short_program_steps": 0, "fewest_tabled_steps": 1, "fewest_tabled_steps_when_quick": 1}
_ALL_ROUNDS = {"fork_work": 0, "moved_vector_work": 0, "least_round_gain": 0, "least_reordering_gain": 0}
EAGER = {
    "parts": with_step_costs(HOST, function_size=1),
    "tables": with_step_costs(
        HOST, **_ALL_TABLES, gain_per_inlined_instruction=0.005, most_table_symbols=2, function_size=100
    ),
    "rounds": with_step_costs(
        dataclasses.replace(HOST, thread_count=3),
        **_ALL_TABLES,
        **_ALL_ROUNDS,
        gain_per_inlined_instruction=1,
        strand_work=200,
    ),
}
"""Targets on which small programs take the paths of large ones."""


def overlap(first, second):
    if first is second or not first.kind == second.kind == "temporary":
        return first is second
    return max(first.place, second.place) < min(x.place + x.shape.byte_size for x in (first, second))


@pytest.fixture(autouse=True)
def _check_for_races(monkeypatch):
    """Two threads seldom show a race, so each round is also checked for memory that its strands share."""
    add = TableWriter.add

    def checked_add(table, strands):
        for writers, others in itertools.permutations(strands, 2):
            for writer, other in itertools.product(writers, others):
                written = [writer.step.destination] if isinstance(writer.step, Copy) else writer.step.results
                assert not any(overlap(x, y) for x in written for y in other.slots)
                assert not (writer.code.shared_bytes and other.code.needs_scratch)
        add(table, strands)

    monkeypatch.setattr(TableWriter, "add", checked_add)


def functions_of(module, target=HOST):
    return emit_program(module, target).kernels.functions


def kinds_of(module, target=HOST):
    return [function.name.rpartition("_")[0] for function in functions_of(module, target)]


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_programs(seed):
    program = generate(seed) if seed % 2 else generate_twins(seed, element_count=512)
    check_guarded(program, list(EAGER.values())[seed % len(EAGER)])


def nested_swaps(outer, inner, x, y, small):
    def inner_step(_, state):
        x, small = state
        return x[::-1] + small[0], small[::-1] - 1

    def outer_step(trip, state):
        x, y, small = state
        x, small = lax.fori_loop(0, inner, inner_step, (x[:, ::-1] + 1, small + 2))
        y = lax.switch(trip, [lambda y, n=n: y[::-1] + n for n in range(3)], y)
        return x, y, small[::-1] + y[0, :3]

    return lax.fori_loop(0, outer, outer_step, (x, y, small))


@pytest.mark.parametrize("name", EAGER)
@pytest.mark.parametrize("trips", [(2, 3), (3, 2), (5, 1)])
def test_swapped_carries_are_found_from_parts_and_tables(name, trips):
    arrays = whole_numbers(9, 11), whole_numbers(8, 13), whole_numbers(3)
    check(nested_swaps, *np.int32(trips), *arrays, target=EAGER[name], aliases={0: 2})


def long_body(count):
    def step(_, x):
        for layer in range(count):
            x = lax.optimization_barrier(x[::-1] + layer % 3)
        return x

    return lambda x: lax.fori_loop(0, 3, step, x)


def many_carries(count):
    def step(_, arrays):
        return [x[::-1] for x in arrays[1:]] + arrays[:1]

    return lambda x: lax.fori_loop(0, 3, step, [jnp.tile(x, 20)] * count)


def many_branches(count):
    branches = [lambda x, n=n: x[::-1] * (n % 3) for n in range(count)]
    return lambda x: lax.fori_loop(0, 3, lambda trip, x: lax.switch(trip * 37 + 5, branches, x + 1), x)


def many_loops(count):
    def step(_, x):
        for _ in range(count // 8):
            x = lax.fori_loop(0, 2, lambda _, x: x[::-1] + 1, x)
        return x

    return lambda x: lax.fori_loop(0, 3, step, x)


def wide_calls(count):
    turn = jax.jit(lambda arrays: [x[::-1] + 1 for x in arrays])
    return lambda x: lax.fori_loop(0, 3, lambda _, arrays: turn(turn(arrays)), [x, jnp.tile(x, 20)] * count)


@pytest.mark.parametrize("build", [long_body, many_carries, many_branches, many_loops, wide_calls])
def test_no_function_grows_with_the_program(build):
    target = with_step_costs(HOST, function_size=100, most_table_symbols=20, least_inlining_growth=-1 << 30)
    module = check(build(120), whole_numbers(4), target=target)
    assert max(function.size for function in functions_of(module, target)) < 400


def test_equal_steps_add_no_code():
    arrays = [whole_numbers(100, seed=seed) for seed in range(200)]
    modules = [check(lambda *arrays: [2 * x for x in arrays], *arrays[:count]) for count in (50, 200)]
    assert len({sum(function.size for function in functions_of(module)) for module in modules}) == 1


def test_a_small_loop_in_a_long_body_calls_nothing():
    def step(_, x):
        x = lax.fori_loop(0, 5, lambda _, x: x[::-1] * 2 - 1, long_body(100)(x))
        return long_body(100)(x)

    target = with_step_costs(HOST, function_size=200, gain_per_inlined_instruction=1e-3)
    module = optimize(module_of(lambda x: lax.fori_loop(0, 2, step, x), whole_numbers(4)), target)
    values = [x for function in functions_of(module, target) for x in function.body.walk()]
    loops = [{x.op for x in value.attribute.walk()} for value in values if value.op == "forever"]
    assert any("multiply" in x and not x & {"call", "call_indirect"} for x in loops)


def test_independent_kernels_share_a_round_and_a_chain_does_not():
    arrays = [whole_numbers(20_000, seed=seed) for seed in range(6)]
    assert "share" in kinds_of(check(lambda *arrays: [x * 2 + 1 for x in arrays], *arrays))
    assert "share" not in kinds_of(check(long_body(6), arrays[0]))


def test_products_in_one_round_keep_their_scratch_apart():
    pairs = [(whole_numbers(20 + n, 40 * n), whole_numbers(50, 40 * n)) for n in range(1, 5)]
    function = lambda *xs: [(x + 1) @ y.T for x, y in zip(xs[::2], xs[1::2], strict=True)]  # noqa: E731
    module = check(function, *(x for pair in pairs for x in pair), target=EAGER["rounds"])
    assert "share" in kinds_of(module, EAGER["rounds"])


def test_a_tile_may_have_a_loop_that_can_be_cancelled():
    x = whole_numbers(8, 100)
    tile = module_of(lambda row: lax.fori_loop(0, 3, lambda _, row: row[::-1] + 1, row), x[0]).entry
    parameter = ops.parameter(Shape(F32, x.shape))
    entry = Computation([parameter], ops.unpack(ops.tiled_call(tile, 8, [parameter], [1])))
    module = optimize(Module(name="main", entry=entry))
    (result,) = execute(module, [x])
    np.testing.assert_array_equal(result, x[:, ::-1] + 3)

    program = emit_program(module, HOST)
    pool, cancel = shared_thread_pool(HOST.thread_count), ctypes.c_int32(1)
    context = CONTEXT.structure(
        parallel_for=pool.parallel_for, pool=pool.address, cancel=ctypes.addressof(cancel)
    )
    workspace = np.zeros(program.workspace_bytes(HOST.thread_count) + 64, np.uint8)
    arrays = (ctypes.pointer(ctypes.c_void_p(array.ctypes.data)) for array in (x, result))
    run = load_module(program.kernels).function(program.entry)
    assert run(*arrays, round_up(workspace.ctypes.data, 64), ctypes.addressof(context)) == Status.CANCELLED


def test_loops_may_nest_to_the_limit_with_a_part_at_each_level():
    condition = ops.trace(lambda count: [ops.compare(count, "LT", 1)], [Shape(S32, ())])
    body = ops.trace(lambda count: [ops.elementwise("add", count, 1)], [Shape(S32, ())])
    for _ in range(limits.DEEPEST_NESTING - 1):
        count = ops.parameter(Shape(S32, ()))
        body = Computation([count], ops.unpack(ops.while_(condition, body, [count])))
    module = optimize(Module(name="main", entry=body), EAGER["parts"])
    assert execute(module, [np.int32(0)], EAGER["parts"]) == [1]
