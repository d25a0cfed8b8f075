import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cpu import check, whole_numbers
from tests.support.indexing import largest_work_in_loops, simplified

USES = {
    "slice": lambda x, i: x[1:3, ::2, 4:],
    "dynamic slice": lambda x, i: lax.dynamic_slice(x, (i, i + 1, i), (4, 5, 6)),
    "reshape": lambda x, i: x[:, None].reshape(1, 6, 7, 1, 8),
    "reduce": lambda x, i: x.sum(0) + x.max(0),
    "product": lambda x, i: jnp.einsum("abc,ade->bdce", x, 2 * x),
    "concatenate": lambda x, i: jnp.concatenate([x, jnp.ones((6, 2, 8)), -x], 1),
}


@pytest.mark.parametrize("axes", [(), (0,), (2,), (0, 1)], ids=str)
@pytest.mark.parametrize("use", USES)
def test_a_broadcast_moves_past_its_user(use, axes):
    def function(x, i):
        return USES[use](lax.broadcast_in_dim(x, (6, 7, 8), axes), i)

    entry = simplified(function, np.asarray(whole_numbers(*(6 + axis for axis in axes))), np.int32(1))
    assert entry.results[0].opcode == "broadcast_in_dim"


CHOICES = {
    "where": lambda i, limit, update, rows: jnp.where(i < limit, update(rows), rows),
    "cond": lambda i, limit, update, rows: lax.cond(i < limit, update, lambda x: x, rows),
    "switch": lambda i, limit, update, rows: lax.switch(
        (i + limit) % 3, [update, lambda x: x, lambda x: x.at[i + 1].add(x[i])], rows
    ),
}


@pytest.mark.parametrize("unroll", [1, 2])
@pytest.mark.parametrize("choice", CHOICES)
def test_the_gradient_of_a_mapped_loop_keeps_one_flag_for_each_trip(choice, unroll):
    def total(table, limit):
        def trip(rows, i):
            return CHOICES[choice](i, limit, lambda x: x.at[i].set(x[i - 1] + table[i]), rows), None

        return (lax.scan(trip, table, jnp.arange(8), unroll=unroll)[0] * table).sum()

    gradient = jax.grad(lambda *arguments: jax.vmap(total)(*arguments).sum())
    assert largest_work_in_loops(check(gradient, whole_numbers(2, 200, 4), np.int32([3, 7]))) < 100
