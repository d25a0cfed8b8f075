import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cpu import check, whole_numbers
from tests.support.indexing import indices, largest_work_in_loops, simplified
from xla_backend.hlo import traits

ARRAY = whole_numbers(8, 8, 6)

STEPS = {
    "elementwise": lambda x, i: jnp.where(x > 0, x + 1, -x),
    "broadcast": lambda x, i: x + abs(x[0, :, :1]) + jnp.arange(6),
    "transpose": lambda x, i: x.transpose(1, 0, 2),
    "reverse": lambda x, i: x[::-1, :, ::-1],
    "slice": lambda x, i: abs(jnp.pad(x, 1))[2:, :-2, 1:-1],
    "dynamic slice": lambda x, i: lax.dynamic_slice(abs(jnp.pad(x, 1)), i[:3], x.shape),
    "reshape": lambda x, i: abs(x.reshape(8, 8, 2, 3)).reshape(x.shape),
    "concatenate": lambda x, i: jnp.concatenate([x[..., 2:], -x[..., :2]], 2),
    "reduce": lambda x, i: (x[..., None] * jnp.arange(-1, 2)).max(-1),
    "rows": lambda x, i: x @ ARRAY[0, :6],
    "columns": lambda x, i: jnp.einsum("ab,bcd->acd", ARRAY[:, :, 0], x),
    "batched product": lambda x, i: jnp.einsum("abc,acd->abd", x, ARRAY[:, :6]),
    "gather": lambda x, i: x[:, jnp.tile(i, 2)],
    "batched gather": lambda x, i: jnp.take_along_axis(x, x.astype(int), 1, mode="clip"),
    "window": lambda x, i: lax.dynamic_update_slice(x, ARRAY[:3, :1, :4], i[1:]),
    "scatter": lambda x, i: x.at[i, :, i // 2].add(ARRAY[:4, :, 0]),
    "batched scatter": lambda x, i: jax.vmap(lambda y, j: y.at[j].set(ARRAY[0, :2]))(
        x, jnp.tile(i, 4).reshape(8, 2)
    ),
    "batched window": lambda x, i: jax.vmap(
        lambda y, j: lax.dynamic_update_slice(y, ARRAY[0, :2, :3], (j, j))
    )(x, jnp.tile(i, 2)),
}
READS = {
    "row": lambda x, i: x[i[0]],
    "box": lambda x, i: x[1:3, 5:, 1:5],
    "window": lambda x, i: lax.dynamic_slice(x, i[:3], (2, 3, 6)),
    "strides": lambda x, i: x[1::3, ::4],
    "diagonal": lambda x, i: x[jnp.arange(8), jnp.arange(8)],
    "elements": lambda x, i: x[i, i[::-1], i // 2],
    "columns": lambda x, i: x[:, i[:2, None]],
    "batched": lambda x, i: jax.vmap(lambda y, j: y[j], (1, 0), 1)(x, jnp.tile(i, 2)),
    "two": lambda x, i: x[i[0], 1] + x[2, i[1]],
}


@pytest.mark.parametrize("step", STEPS)
def test_each_op_is_computed_where_it_is_read(step):
    random = np.random.default_rng(len(step))
    for name, read in READS.items():
        entry = simplified(lambda x, i, read=read: read(abs(STEPS[step](x, i)), i), ARRAY, indices(random, 4))
        assert entry.results[0].shape.element_count < 100
        if name == "row":
            large = [x for x in entry.instructions if x.shape.element_count >= ARRAY.size]
            assert not any(traits.is_hero(x) or x.opcode == "abs" for x in large)


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_keep_their_values(seed):
    random = np.random.default_rng(seed)

    def function(x, i):
        for step in random.choice(list(STEPS.values()), 4):
            x, i = step(x, i), jnp.roll(i, 1)
        return random.choice(list(READS.values()))(x, i)

    simplified(function, ARRAY, indices(random, 4, [np.int32, np.int16][seed % 2]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, 0] + jax.jacfwd(abs)(x[:, 0])[jnp.arange(200), jnp.arange(200)],
        lambda x: (x @ x.T)[jnp.arange(200), jnp.arange(200)],
        lambda x: jax.nn.relu(x @ x.T + 1)[-1],
        lambda x: abs(x[:, None] - x).sum(-1)[:3] @ x,
    ],
)
def test_no_array_over_all_pairs_is_made_for_a_few_of_them(function):
    module = check(function, whole_numbers(200, 9))
    assert all(y.element_count < 200 * 200 for x in module.entry.instructions for y in x.result_shapes)


@pytest.mark.parametrize(
    "read",
    [
        lambda x, i: abs(x)[i],
        lambda x, i: jnp.roll(abs(x), 1, 0)[i],
        lambda x, i: jnp.pad(-x, ((1, 0), (0, 0)))[i],
    ],
)
def test_a_loop_reads_its_carry_before_it_updates_it(read):
    def trip(i, state):
        rows, total = state
        return rows.at[i].set(total).at[2 * i].set(rows[i]), read(rows, i) @ jnp.eye(9) + 1

    module = check(lambda x: lax.fori_loop(0, 5, trip, (x, x[0])), whole_numbers(200, 9))
    assert largest_work_in_loops(module) < 100


@pytest.mark.parametrize("sort", [jnp.sort, jnp.argsort])
@pytest.mark.parametrize("part", [np.s_[:, :5], np.s_[1, 3:9], np.s_[:, -7:-2], np.s_[:, :-6:-1]], ids=str)
def test_a_few_of_a_sorted_row_are_selected(sort, part):
    module = check(lambda x: sort(x)[part], whole_numbers(3, 400))
    assert all(x.dimensions[-1] < 10 for x in module.entry.walk() if x.opcode == "argsort")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: jnp.trace(x @ x.T),
        lambda x, _: jnp.trace(x @ x.T, -3),
        lambda x, i: jnp.where(jnp.arange(200) == i[:, None], x @ x.T, 0).sum(1),
    ],
)
def test_the_sum_of_a_masked_row_reads_one_element(function):
    module = check(function, whole_numbers(200, 9), np.arange(-50, 350, 2, np.int32))
    assert all(
        y.element_count < 200 * 200
        for x in module.entry.walk()
        for y in x.result_shapes
        if x.opcode == "dot_general"
    )
