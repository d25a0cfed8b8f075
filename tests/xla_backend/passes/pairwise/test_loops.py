"""Arrays over pairs are remade, not passed, across loops, branches and barriers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cpu import HOST, execute, optimize
from tests.support.programs import module_of, run
from xla_backend.backends.native.program import emit_program
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.pairwise.loops import PairwiseRemaking
from xla_backend.passes.pairwise.rewriter import PairwiseFolding

COSTS = HOST.costs.passes
LENGTH, HEADS, DEPTH = 264, 2, 4


def inputs(length=LENGTH, layers=3, dtype=np.float32):
    random = np.random.default_rng(0)
    weights = random.standard_normal((layers, 3, HEADS * DEPTH, HEADS * DEPTH)) * 0.3
    x = random.standard_normal((1, length, HEADS * DEPTH))
    return weights.astype(dtype), x.astype(dtype), np.sort(random.integers(0, 3, length)).astype(np.int32)


def library(q, k, v, mask, number):
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)


def written_out(q, k, v, mask, number, change=lambda weights, number: weights):
    scores = jnp.einsum("bthd,bshd->bhts", q, k) + jnp.where(mask, 0, -1e9).astype(q.dtype)
    return jnp.einsum("bhts,bshd->bthd", change(jax.nn.softmax(scores), number), v)


def dropped(weights, number):
    return weights * jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), number), 0.9, weights.shape)


def growing_window(q, k, v, mask, number):
    places = jnp.arange(len(mask))
    return written_out(q, k, v, abs(places[:, None] - places) < 9 * (number + 1), number)


def scanned(layer, x, weights, **options):
    numbered = weights, jnp.arange(len(weights))
    return lax.scan(lambda x, own: (layer(x, *own), None), x, numbered, **options)[0]


def counted(layer, x, weights):
    return lax.fori_loop(0, len(weights), lambda number, x: layer(x, weights[number], number), x)


def nested(layer, x, weights):
    return lax.scan(lambda x, _: (scanned(layer, x, weights), None), x, length=2)[0]


def alternating(layer, x, weights):
    return scanned(lambda *own: lax.cond(own[2] % 2 == 0, layer, lambda x, *_: 2 * x, *own), x, weights)


def checkpointed(layer, x, weights, **options):
    return scanned(jax.checkpoint(layer, **options), x, weights)


def gradient(attend, repeat):
    def loss(weights, x, segments):
        mask = segments[:, None] == segments

        def layer(x, own, number):
            q, k, v = ((x @ matrix).reshape(1, -1, HEADS, DEPTH) for matrix in own)
            return x + attend(q, k, v, mask, number).reshape(x.shape)

        return (repeat(layer, x, weights).astype(np.float32) ** 2).mean()

    return jax.grad(loss, (0, 1))


GRADIENTS = {
    "scan": gradient(library, scanned),
    "reverse": gradient(written_out, functools.partial(scanned, reverse=True)),
    "unroll with a rest": gradient(library, functools.partial(scanned, unroll=2)),
    "fori_loop": gradient(growing_window, counted),
    "nested": gradient(written_out, nested),
    "branch": gradient(written_out, alternating),
    "checkpoint": gradient(library, checkpointed),
    "saved products": gradient(
        written_out, functools.partial(checkpointed, policy=jax.checkpoint_policies.dots_saveable)
    ),
    "dropout": gradient(functools.partial(written_out, change=dropped), scanned),
}


def remade(function, *arguments):
    """The module before and after the pass, which changes no bit of what the evaluator gives."""
    before = CallInliner().run(module_of(function, *arguments))
    after = PairwiseRemaking(PairwiseFolding(COSTS)).run(before)
    if after is not before:
        for actual, expected in zip(run(after, *arguments), run(before, *arguments), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
    return before, after


def squares(module):
    """The arrays over pairs that folding leaves."""
    values = PairwiseFolding(COSTS).run(module).entry.walk()
    return [x for x in values if not x.shape.is_tuple and x.dimensions.count(LENGTH) > 1]


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_keeps_its_bits_and_no_array_over_pairs(name):
    before, after = remade(GRADIENTS[name], *inputs(layers=5 if "unroll" in name else 2))
    assert squares(before)
    assert not squares(after)


def test_the_workspace_of_a_gradient_grows_with_the_length():
    modules = (optimize(module_of(GRADIENTS["scan"], *inputs(length))) for length in (1024, 4096))
    short, long = (emit_program(x, HOST).workspace_bytes(2) for x in modules)
    assert long <= 5 * short
    assert long < 4096 * 4096  # Not even a mask would fit.


def test_a_compiled_gradient_agrees_with_the_evaluator():
    module = module_of(GRADIENTS["scan"], *inputs())
    for actual, expected in zip(execute(optimize(module), inputs()), run(module, *inputs()), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_huge_narrow_scores_are_rounded_alike_in_both_loops():
    """With one-hot weights, the gradient of the values counts the queries that chose each key."""

    def function(q, k, v):
        def attend(_, own):
            return None, jax.nn.softmax(own[0] @ own[1].T * 1.1) @ own[2]

        return jax.grad(lambda v: lax.scan(attend, None, (q, k, v))[1].astype(np.float32).sum())(v)

    arguments = list(
        (np.random.default_rng(0).standard_normal((3, 2, LENGTH, DEPTH)) * 300).astype(jnp.bfloat16)
    )
    assert not squares(remade(function, *arguments)[1])
    (counts,) = execute(optimize(module_of(function, *arguments)), arguments)
    np.testing.assert_allclose(counts.astype(np.float32).sum(1), LENGTH, rtol=2**-7)


def test_the_stacks_of_the_factors_are_not_made_twice():
    def stacked_bytes(module):
        loop = next(x for x in module.entry.instructions if x.opcode == "while")
        return sum(x.byte_size for x in loop.result_shapes if x.dimensions.count(LENGTH) == 1)

    before, after = map(stacked_bytes, remade(GRADIENTS["scan"], *inputs()))
    weights, x, _ = inputs()
    assert after - before <= len(weights) * x.nbytes // DEPTH  # At most the sums are new.


def stack_and_mix(q, v, trips=3, slot=lambda number: number, peeks=False, shows=False):
    """One loop stacks weights over a stack of ones, and another mixes with each of its slots."""

    def write(carry):
        number, stack, total = carry
        weights = jnp.exp(q[number] @ q[number].T)
        total += stack[2, 0, 0] if peeks else 0
        return number + 1, lax.dynamic_update_index_in_dim(stack, weights, slot(number), 0), total

    _, stack, total = lax.while_loop(lambda x: x[0] < trips, write, (0, jnp.ones((3, LENGTH, LENGTH)), 0.0))
    return lax.map(lambda weights: weights @ v, stack), total, stack if shows else 0


def factors():
    q = np.random.default_rng(0).standard_normal((3, LENGTH, DEPTH), np.float32)
    return q, q[0]


def test_slots_may_be_written_in_any_order():
    function = functools.partial(stack_and_mix, slot=lambda number: lax.rem(2 * number + 1, 3))
    assert not squares(remade(function, *factors())[1])


@pytest.mark.parametrize(
    "options",
    [
        {"trips": 2},
        {"slot": lambda number: lax.div(number, 2)},
        {"slot": lambda number: number + 1},
        {"peeks": True},
        {"shows": True},
    ],
    ids=["too few trips", "a slot twice", "a clamped slot", "read by its loop", "a result"],
)
def test_a_stack_stays_if_it_is_not_filled_or_is_needed_whole(options):
    before, after = remade(functools.partial(stack_and_mix, **options), *factors())
    assert after is before


@pytest.mark.parametrize("name", ["trips", "slot"])
def test_a_stack_stays_if_data_decide_its_slots(name):
    def function(q, v, limit):
        options = {"trips": limit, "slot": lambda number: jnp.minimum(number, limit)}
        return stack_and_mix(q, v, **{name: options[name]})

    before, after = remade(function, *factors(), np.int32(1))
    assert after is before


def test_a_product_is_not_repeated_on_every_trip():
    def function(q, v):
        kernel = jnp.exp(v @ v.T)
        return lax.map(lambda x: kernel @ x, q)

    before, after = remade(function, *factors())
    assert after is before


def test_only_what_is_folded_enters_a_loop():
    def function(q, v):
        places = jnp.arange(LENGTH)
        table = jnp.sin(places[:, None] * jnp.linspace(0, 1, 32))
        mask = places[:, None] >= places
        return lax.map(lambda x: (jnp.where(mask, jnp.exp(x @ x.T), 0) @ v, table * x[0, 0]), q)

    _, after = remade(function, *factors())
    assert not squares(after)
    assert "sine" in {x.opcode for x in after.entry.instructions}
