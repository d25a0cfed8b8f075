import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cpu import check, whole_numbers
from tests.support.indexing import indices, largest_work_in_loops, simplified

ARRAY = whole_numbers(4, 6, 5)


def bytewise(x, i):
    """A scatter whose indices stay unsigned, so that none is negative."""
    numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    return lax.scatter_add(x, i.astype(np.uint8)[:, None], jnp.ones((len(i), x.shape[1])), numbers)


def overlapping(x, i):
    numbers = lax.ScatterDimensionNumbers((1, 2), (0,), (1, 2))
    return lax.scatter_add(x, i.reshape(2, 2), jnp.arange(12.0).reshape(2, 2, 3), numbers)


UPDATES = {
    "element": lambda x, i: x.at[i[0], i[1], i[2]].set(7),
    "repeated elements": lambda x, i: x.at[i, i // 2, 1].multiply(3),
    "rows": lambda x, i: x.at[i, i[::-1]].add(jnp.arange(5.0)),
    "replaced rows": lambda x, i: x.at[i // 3, 2].set(jnp.arange(20.0).reshape(4, 5)),
    "batched": lambda x, i: jax.vmap(lambda rows, j: rows.at[j].set(9))(x, i),
    "unsigned": lambda x, i: jax.vmap(bytewise)(x, i[:, None]),
    "window": lambda x, i: lax.dynamic_update_slice(x, jnp.arange(12.0).reshape(2, 3, 2), i[:3]),
    "chain": lambda x, i: lax.dynamic_update_slice(x.at[i[0], 2].max(2), x[:1, :2], i[1:]).at[i, 0].add(1),
    "flattened": lambda x, i: x.ravel().at[i].add(i.astype(x.dtype) % 3).reshape(x.shape),
    "transposed": lambda x, i: x.T.at[i[0], :, i[1]].set(jnp.arange(6.0)).T,
}
MOVES = {
    "none": lambda x: x,
    "scale": lambda x: x * 3,
    "negate": jnp.negative,
    "square": lambda x: x * x,
    "convert": lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
    "reverse": lambda x: x[::-1, :, ::-1],
    "transpose": lambda x: x.transpose(2, 0, 1).reshape(x.shape),
    "shift": lambda x: jnp.pad(x, ((0, 0), (2, 0), (0, 0)))[:, :-2],
    "roll": lambda x: jnp.pad(x[1:], ((0, 1), (0, 0), (0, 0))) + jnp.pad(x[:1], ((3, 0), (0, 0), (0, 0))),
}


def passes_over_array(opcode, function, *arguments):
    entry = simplified(function, *arguments)
    count = entry.results[0].shape.element_count
    return any(x.opcode == opcode and x.shape.element_count == count for x in entry.instructions)


@pytest.mark.parametrize("guard_shape", [(), (4, 1, 1), (6, 1), (4, 6, 5)], ids=str)
@pytest.mark.parametrize("name", UPDATES)
def test_a_guard_moves_into_the_updates(name, guard_shape):
    def updated_if(guard, x, i):
        return jnp.where(guard, UPDATES[name](x, i), x)

    def updated_unless(guard, x, i):
        return jnp.where(guard, x, UPDATES[name](x, i))

    random = np.random.default_rng([len(name), *guard_shape])
    for function in (updated_if, updated_unless):
        guard = np.asarray(random.random(guard_shape) < 0.5)
        assert not passes_over_array("select", function, guard, ARRAY, indices(random, 4))


def test_a_guard_skips_the_largest_unsigned_index():
    def function(guard, x, i):
        return jnp.where(guard, bytewise(x, i), x)

    assert not passes_over_array("select", function, np.False_, whole_numbers(256, 2), np.int32([3, 255]))


@pytest.mark.parametrize("name", UPDATES)
def test_an_array_of_updates_is_added_in_place(name):
    def function(x, i):
        return x - 2 * UPDATES[name](jnp.zeros_like(x), i)[::-1] + UPDATES[name](jnp.zeros_like(x), i[::-1])

    is_dense = passes_over_array("add", function, ARRAY, indices(np.random.default_rng(len(name)), 4))
    assert not is_dense


@pytest.mark.parametrize("seed", range(40))
def test_random_sums_and_choices_of_updates_keep_their_values(seed):
    random = np.random.default_rng(seed)
    updates, moves = [*UPDATES.values(), overlapping], list(MOVES.values())

    def function(x, i, guard):
        arrays = [x, jnp.zeros_like(x)]
        for step in range(6):
            a, b = (arrays[-random.integers(len(arrays)) // 2 - 1] for _ in range(2))
            updated = random.choice(updates)(a, jnp.roll(i, step))
            choices = [
                updated,
                random.choice(moves)(updated),
                b + updated,
                b - updated,
                jnp.where(guard, updated, b),
            ]
            arrays.append(choices[random.integers(len(choices))])
        return arrays[-1] + x, arrays[-2]

    guard = random.random([(), (4, 1, 1), (6, 5)][seed % 3]) < 0.5
    simplified(function, ARRAY, indices(random, 4, [np.int32, np.int8][seed % 2]), np.asarray(guard))


def test_repeated_updates_are_summed_before_they_are_scaled():
    def function(x, i, values):
        return x - 0.3 * jnp.zeros_like(x).at[i].add(values)

    x, values = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((90, 3), (9, 3)))
    assert not passes_over_array("subtract", function, x, np.int32([1, 5, 1, 1, 95, 5, -1, 89, 0]), values)


def test_adding_a_plain_zero_still_clears_the_sign_of_zeros():
    module = check(
        lambda x, i: jnp.signbit(x.at[i].set(-1) + 0.0), np.full(2000, -0.0, np.float32), np.int32(3)
    )
    assert any(x.opcode == "add" and x.dimensions == (2000,) for x in module.entry.walk())


@pytest.mark.parametrize("stops", [[30], [30, 5, 0]], ids=str)
def test_a_mapped_loop_fills_its_buffer_in_place(stops):
    def fill(log, stop):
        def trip(state):
            i, log = state
            log = log.at[i].set(i)
            return i + 1 + log[i - 1] % 2, log

        return lax.while_loop(lambda state: state[0] < stop, trip, (0, log))[1]

    module = check(jax.vmap(fill), whole_numbers(len(stops), 1100, dtype=np.int32), np.int32(stops))
    assert largest_work_in_loops(module) <= len(stops) * 2


READS = {
    "row": lambda x, i: x[i],
    "rows": lambda x, i: x[jnp.stack([i, 2 * i, i])].sum(0),
    "window": lambda x, i: lax.dynamic_slice_in_dim(x, i, 3).sum(0),
    "fixed": lambda x, i: x[0] * i + x[-1],
    "padded": lambda x, i: jnp.pad(x, ((2, 2), (0, 0)))[i],
    "moved": lambda x, i: x[1:][::-1].T[:, i],
    "joined": lambda x, i: jnp.concatenate([x, 2 * x])[100 * i],
    "branch": lambda x, i: lax.switch(i % 3, [lambda: x[i], lambda: x[2 * i] + x[1], lambda: jnp.ones(4)]),
    "inner loop": lambda x, i: lax.fori_loop(0, 3, lambda j, total: total + x[i + j], jnp.zeros(4)),
}
WRITES = {
    "plain": lambda x, i, row: x.at[i].set(row),
    "where": lambda x, i, row: jnp.where(i % 2, x.at[i].set(row), x),
    "cond": lambda x, i, row: lax.cond(i % 2, lambda: x.at[i].set(row), lambda: x),
    "added": lambda x, i, row: jnp.where(i % 2, x, x.at[i + 1].add(row)),
    "swapped": lambda x, i, row: jnp.where(i % 2, x.at[i].set(x[2 * i] + row).at[2 * i].set(x[i]), x),
}


@pytest.mark.parametrize(("read", "write"), list(zip(READS, [*WRITES, *WRITES], strict=False)))
def test_the_gradient_of_a_loop_over_a_table_touches_only_rows(read, write):
    def total(table, weights):
        def trip(i, rows):
            return WRITES[write](rows, i, READS[read](table, i) + rows[i - 1])

        return (lax.fori_loop(0, 6, trip, table) * weights).sum()

    table = whole_numbers(300, 4)
    assert largest_work_in_loops(check(jax.grad(total), table, table[::-1])) < 100


def test_many_fixed_reads_have_a_gradient_in_place():
    def total(x):
        return functools.reduce(lambda total, i: total + x[i] * x[i + 1], range(0, 40, 2), 0.0)

    module = check(jax.grad(total), whole_numbers(2000))
    assert not any(x.opcode == "add" and x.dimensions == (2000,) for x in module.entry.walk())


def test_shares_that_overlap_or_leave_gaps_are_summed_as_written():
    def function(x, first, second, i):
        first, second = (jnp.where(flags[:, None, None], x, 0) for flags in (first, second))
        return first.at[0, i].set(5) + second

    x = np.where(ARRAY == 0, np.inf, ARRAY).astype(np.float32)
    assert not passes_over_array(
        "add", function, x, np.bool_([0, 0, 1, 1]), np.bool_([0, 1, 0, 1]), np.int32(2)
    )
