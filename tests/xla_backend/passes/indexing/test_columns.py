import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.support.cpu import check, whole_numbers

TRIPS = {
    "plain": lambda j, q: q.at[:, j].set(q[:, j - 1] + 1),
    "twice": lambda j, q: q.at[1:, j].add(q[:-1, 0]).at[0, j].set(q[5, j]),
    "guarded": lambda j, q: jnp.where(j % 2, q.at[:, j].set(-q[:, j - 1]), q),
    "projected": lambda j, q: q.at[:, j].set(jnp.sign(q @ jnp.sign(q[:, j] @ q))),
}


def carried_dimensions(function, *arguments):
    loops = (x for x in check(function, *arguments).entry.walk() if x.opcode == "while")
    return {shape.dimensions for loop in loops for shape in loop.result_shapes}


@pytest.mark.parametrize("name", TRIPS)
def test_a_loop_over_columns_carries_rows(name):
    def fill(q):
        return lax.fori_loop(0, 9, TRIPS[name], q)

    assert (9, 200) in carried_dimensions(fill, whole_numbers(200, 9))
    assert (9, 2, 200) in carried_dimensions(jax.vmap(fill), whole_numbers(2, 200, 9))


def test_a_loop_over_a_few_of_many_columns_transposes_nothing():
    assert (200, 90) in carried_dimensions(
        lambda q: lax.fori_loop(0, 3, TRIPS["plain"], q), whole_numbers(200, 90)
    )
