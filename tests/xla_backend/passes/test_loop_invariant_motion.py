import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cpu import check, optimize, whole_numbers
from tests.support.indexing import largest_work_in_loops
from tests.support.programs import module_of

TABLE = whole_numbers(200, 200)
INVARIANTS = {
    "reduction of an iota": lambda x: (jnp.arange(5000) % 7).sum(),
    "scan": lambda x: lax.scan(lambda total, row: (total + row, None), x[0], x)[0].max(),
    "branch": lambda x: lax.cond(x[0, 0] > 0, jnp.sum, jnp.max, x),
    "factorisation": lambda x: jnp.linalg.cholesky(jnp.diag(1 + x[0, :20] ** 2)).max(),
}


@pytest.mark.parametrize("name", INVARIANTS)
@pytest.mark.parametrize("place", ["body", "condition"])
def test_invariant_work_leaves_a_loop(name, place):
    def function(x):
        def limit(asker):
            return INVARIANTS[name](x).astype(int) % 3 + 2 if asker == place else 2

        return lax.while_loop(lambda i: i < 3 * limit("condition"), lambda i: i + limit("body"), 0)

    module = check(function, TABLE)
    loop = [x for x in module.entry.instructions if x.opcode == "while"][-1]
    assert all(
        y.element_count < 9 for body in loop.computations for x in body.walk() for y in x.result_shapes
    )


def test_a_loop_that_may_never_end_stays_in_one_that_may_never_run():
    def function(count, x):
        def endless(_, total):
            return total + lax.while_loop(lambda y: y > 0, lambda y: y * 1.5 + 1, x)

        return lax.fori_loop(0, count, endless, 0.0)

    module = check(function, np.int32(0), np.float32(1))
    assert sum(x.opcode == "while" for x in module.entry.instructions) == 1


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_transposed_weights_are_not_copied(dtype):
    def function(w, x):
        return lax.fori_loop(0, 2, lambda _, x: jnp.sign(x @ w.T.astype(x.dtype)), x)

    module = check(function, whole_numbers(300, 300, dtype=dtype), whole_numbers(1, 300))
    assert all(y.element_count <= 300 for x in module.entry.instructions[2:] for y in x.result_shapes)


def test_a_short_loop_computes_only_the_rows_that_it_reads():
    def outer(i, x):
        return x.at[i].set(lax.fori_loop(0, 3, lambda j, total: total + abs(x)[i + j], x[0]))

    assert largest_work_in_loops(check(lambda x: lax.fori_loop(0, 4, outer, x), TABLE)) <= 200


@pytest.mark.parametrize(("side", "is_stored"), [(200, True), (3000, False)])
def test_a_costly_table_leaves_a_loop_unless_it_is_huge(side, is_stored):
    def function(places, x):
        return lax.fori_loop(0, 9, lambda _, x: jnp.exp(-((places[:, None] - places) ** 2)) @ x, x)

    entry = optimize(module_of(function, whole_numbers(side), whole_numbers(side, 16))).entry
    assert any(y.dimensions == (side, side) for x in entry.instructions for y in x.result_shapes) == is_stored
