import itertools
import operator

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.targets.costs import CPU_COSTS
from tests.support.cpu import check, execute, optimize, whole_numbers
from tests.support.programs import module_of, run
from xla_backend.hlo.integer_ranges import Range, decided
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.counter_ranges import CounterRanges
from xla_backend.passes.pipeline import Pipeline
from xla_backend.passes.standard import simplification_passes


def _filling(first, stop, offset):
    return lambda x, _: lax.fori_loop(first, stop, lambda i, x: x.at[i].add(x[i + offset]), x)


def _nested(x, n):
    def row(i, x):
        return lax.fori_loop(i, n, lambda j, x: x.at[j].add(x[i - 1]), x)

    return lax.fori_loop(1, 5, row, x)


def _wrapping(x, _):
    def step(state):
        i, x = state
        return i + np.int8(100), x.at[0].add(jnp.where(i < 0, 1, 2))

    return lax.while_loop(lambda state: state[0] < 120, step, (np.int8(0), x))[1]


def _second_counter(x, _):
    def step(state, _):
        i, total = state
        return (i + -3, total + x[i]), None

    return lax.scan(step, (np.int32(6), x[0]), length=5)[0][1]


@pytest.mark.parametrize(
    ("function", "selects"),
    [
        (_filling(1, 40, -1), 0),
        (_filling(0, 40, -1), 1),
        (_filling(-9, -2, 1), 0),
        (_filling(30, 60, 5), 0),
        (_nested, 0),
        (_wrapping, 1),
        (_second_counter, 1),
    ],
)
def test_only_needless_wraps_are_dropped(function, selects):
    arguments = whole_numbers(40, dtype=np.int32), np.int32(45)
    module = module_of(function, *arguments)
    passes = [CallInliner(), *simplification_passes(CPU_COSTS.passes), CounterRanges()]
    simplified = Pipeline(passes, verify=True).run(module)
    assert sum(x.opcode == "select" for x in simplified.entry.walk()) == selects
    np.testing.assert_array_equal(execute(optimize(simplified), arguments)[0], run(module, *arguments)[0])


@pytest.mark.parametrize(("stop", "size"), [(38, 3), (39, 3), (40, 1), (41, 1)])
def test_a_bounded_index_is_still_clamped_where_it_leaves_its_array(stop, size):
    def step(i, x):
        doubled = 2 * lax.dynamic_slice(x, [i, i], [size, 1])
        return lax.dynamic_update_slice(x, doubled, [i, 0]).at[i + size - 1, i].add(x[3, i])

    optimized = check(lambda x: lax.fori_loop(0, stop, step, x), whole_numbers(40, 50, dtype=np.int32))
    assert {x.attributes.highest for x in optimized.entry.walk()} == {None, stop - 1, stop + size - 2}


@pytest.mark.parametrize("direction", ["LT", "LE", "EQ", "NE", "GE", "GT"])
def test_a_comparison_is_decided_only_if_all_values_agree(direction):
    for low, high in itertools.combinations_with_replacement(range(-2, 3), 2):
        outcomes = {getattr(operator, direction.lower())(x, 0) for x in range(low, high + 1)}
        assert decided(direction, Range(low, high)) == (outcomes.pop() if len(outcomes) == 1 else None)
