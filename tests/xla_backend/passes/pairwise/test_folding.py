"""Attention and its kin become few passes in linear memory, however they are spelt, where that pays."""

import dataclasses
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import xla_backend as xb
from tests.support import attention_variants
from tests.support.aot.host import call_object
from tests.support.costs import folding_all_pairs
from tests.support.cpu import HOST, check, execute, optimize
from tests.support.cuda import absent_gpu
from tests.support.programs import module_of, run
from xla_backend.backends.native.program import emit_program
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.pairwise import PairwiseFusion

bf16 = jnp.bfloat16
EAGER = folding_all_pairs(HOST)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def operands(length, heads=2, size=8, dtype=np.float32):
    return [normal(1, length, heads, size, dtype=dtype, seed=seed) for seed in range(3)]


def folds_of(module):
    return [x for x in module.entry.walk() if x.opcode == "pairwise_fold"]


def folded(function, *arguments, target=HOST):
    return PairwiseFusion(target.costs.passes).run(CallInliner().run(module_of(function, *arguments)))


def gradient(function):
    return jax.grad(lambda *arrays: (function(*arrays).astype(np.float32) ** 2).sum(), (0, 1, 2))


def causal(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def weighing(weigh):
    def attend(q, k, v):
        scores = jnp.einsum("bthd,bshd->bhts", q, k)
        return jnp.einsum("bhts,bshd->bthd", weigh(scores, jnp.tri(q.shape[1], dtype=bool)), v)

    return attend


def with_logsumexp(scores, mask):
    scores += jnp.where(mask, 0, -1e9)
    return jnp.exp(scores - jax.nn.logsumexp(scores, -1, keepdims=True))


def grouped(q, k, v):
    return causal(jnp.concatenate([q, q * 2, q * 3], 2), k, v)


def over_pixels(q, k, v):
    """The scores have two axes for each side, and one for a softmax."""
    q, k, v = (x.reshape(8, -1, 16) for x in (q, k, v))
    scores = jnp.einsum("hwc,HWc->hwHW", q, k)
    weights = jax.nn.softmax(scores.reshape(*q.shape[:2], -1)).reshape(scores.shape)
    return jnp.einsum("hwHW,HWc->hwc", weights, v)


SPELLINGS = {
    "library": causal,
    "grouped heads": grouped,
    "where": weighing(lambda scores, mask: jax.nn.softmax(jnp.where(mask, 5 * jnp.tanh(scores), -jnp.inf))),
    "logsumexp": weighing(with_logsumexp),
    "log_softmax": weighing(lambda scores, _: jnp.exp(jax.nn.log_softmax(scores))),
    "sigmoid": weighing(lambda scores, mask: jax.nn.sigmoid(scores) * mask),
    "pixels": over_pixels,
    "vmap": lambda *arrays: jax.vmap(causal, 2, 2)(*(x[:, :, :, None] for x in arrays)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_value_is_one_pass_and_the_gradient_one_more(name):
    arguments = operands(320)
    for function, count in (SPELLINGS[name], 1), (gradient(SPELLINGS[name]), 2):
        module = folded(function, *arguments)
        assert len(folds_of(module)) == count
        assert max(x.shape.element_count for x in module.entry.walk()) < 320 * 320
        for actual, expected in zip(
            run(module, *arguments), run(module_of(function, *arguments), *arguments), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


def test_the_request_for_cudnn_is_fused_too():
    def attend(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")

    arguments = jax.device_put(operands(320, dtype=bf16), jax.devices("xb_cpu")[0])
    with jax.default_device(jax.devices("xb_cpu")[0]):
        assert jax.jit(gradient(attend)).lower(*arguments).compile().as_text().count(" pairwise_fold(") == 2


def test_a_gaussian_kernel_needs_no_product_to_start_from():
    def apply(x, y, weights):
        return jnp.exp(-((x[:, None] - y) ** 2).sum(-1)) @ weights

    assert folds_of(check(apply, normal(300, 3), normal(500, 3), normal(500, 5), atol=2e-5))


def test_a_sum_of_subnormals_keeps_them():
    module = check(lambda x, y: jnp.exp(x @ y.T / 9 - 95).sum(1), normal(300, 3), normal(500, 3), rtol=1e-3)
    assert folds_of(module)


def test_doubles_stay_doubles():
    with jax.enable_x64():
        attend = gradient(SPELLINGS["where"])
        assert folds_of(check(attend, *operands(70, dtype=np.float64), target=EAGER, atol=1e-12))


@pytest.mark.parametrize("seed", range(7))
def test_variants_are_no_further_from_f64_than_when_stored(seed):
    variant = attention_variants.variant(seed)
    if variant.needs_flax and not importlib.util.find_spec("flax"):
        pytest.skip("flax")
    runs = attention_variants.run_fused, attention_variants.run_unfused
    attention_variants.check(variant, *(run_with(variant) for run_with in runs))


@pytest.mark.parametrize("attend", [causal, jax.nn.dot_product_attention, jax.checkpoint(causal)])
def test_four_times_the_length_takes_at_most_five_times_the_workspace(attend):
    def workspace(length):
        shapes = [jax.ShapeDtypeStruct((1, length, 16, 64), bf16)] * 3
        return emit_program(optimize(module_of(gradient(attend), *shapes)), HOST).workspace_bytes(2)

    shorter = workspace(16384)
    assert workspace(65536) <= 5 * shorter
    assert shorter < 4 * 16384**2  # The scores of one of the heads.


def test_a_gpu_plans_a_long_gradient_in_little_memory():
    device = absent_gpu()
    module = module_of(gradient(causal), *[jax.ShapeDtypeStruct((1, 65536, 16, 64), bf16)] * 3)
    optimized = device.compiler.run_hlo_passes(module, device.executor, xb.Options(verify=True))
    assert len(folds_of(optimized)) == 3
    assert sum(x.shape.byte_size for x in optimized.entry.instructions if x.shape.is_tuple) < 3 << 30
    assert device.compile(module, xb.Options()).code.program.kernels


def test_the_bits_do_not_depend_on_the_threads():
    arguments = operands(700, heads=8, dtype=bf16)
    targets = [dataclasses.replace(HOST, thread_count=count) for count in (1, 5)]
    first, second = (
        execute(optimize(module_of(gradient(causal), *arguments), x), arguments, x) for x in targets
    )
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one, other)


def test_a_gradient_through_the_maximum_finds_it_again():
    def by_hand(scores, _):
        weights = jnp.exp(scores / 3 - (scores / 3).max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    assert folds_of(check(gradient(weighing(by_hand)), *operands(100, size=37), target=EAGER, atol=1e-4))


@pytest.mark.parametrize(
    "function, arguments",
    [
        (gradient(jax.nn.dot_product_attention), operands(64, heads=16, size=64)),
        (lambda x, u, w: jax.nn.gelu(x @ u) @ w, [normal(512, 128), normal(128, 512), normal(512, 128)]),
        (lambda q, k: jax.nn.softmax(q @ k.T), [normal(500, 8), normal(600, 8)]),
        (lambda q, k: (q @ k.T).argmax(1), [normal(500, 8), normal(600, 8)]),
        (
            lambda x, w: (x * x.mean(1, keepdims=True) * (w[:, 0] * x[:, :1])) @ w,
            [normal(500, 300), normal(300, 4)],
        ),
        (
            lambda y, down, up: jax.nn.softmax(jax.nn.standardize(y + down @ up)) @ up.T,
            [normal(2048, 2048), normal(2048, 8), normal(8, 2048)],
        ),
    ],
    ids=["short", "perceptron", "weights returned", "argmax", "from a stored array", "low-rank update"],
)
def test_pairs_are_stored_where_that_is_faster_or_they_are_needed_whole(function, arguments):
    assert not folds_of(folded(function, *arguments))


def test_a_product_that_consumes_one_plane_starts_no_other():
    assert len(folds_of(check(gradient(causal), *operands(40, size=39), target=EAGER, atol=1e-4))) == 2


def test_a_line_that_no_select_takes_stays_zero():
    def attend(q, k, v, mask):
        return jax.nn.softmax(q @ k.T, where=mask) @ v

    mask = np.tri(90, 150, -30, bool)
    arguments = normal(90, 8), normal(150, 8), normal(150, 4), mask
    module = check(attend, *arguments, target=EAGER, atol=1e-5)
    assert folds_of(module)
    assert not execute(module, arguments, EAGER)[0][:30].any()


def test_each_device_folds_its_own_heads():
    mesh = Mesh(np.array(jax.devices("xb_cpu")[:1]), "heads")
    spec = PartitionSpec(None, None, "heads")
    arguments = operands(320)
    sharded = jax.shard_map(causal, mesh=mesh, in_specs=spec, out_specs=spec)
    placed = jax.device_put(arguments, jax.NamedSharding(mesh, spec))
    compiled = jax.jit(gradient(sharded)).lower(*placed).compile()
    assert compiled.as_text().count(" pairwise_fold(") == 2
    np.testing.assert_allclose(compiled(*placed), jax.jit(gradient(causal))(*arguments), atol=1e-4)


def test_ahead_of_time(tmp_path):
    arguments = operands(1000)
    built = xb.compile_ahead_of_time(causal, *arguments)
    assert built.workspace_bytes < 1000 * 1000
    (result,) = call_object(built, tmp_path, arguments, arguments[:1])
    np.testing.assert_allclose(result, jax.jit(causal)(*arguments), atol=1e-5)


def test_saved_and_loaded(tmp_path):
    arguments = operands(320)
    xb.compile(causal, *arguments).save(tmp_path / "causal.xbx")
    np.testing.assert_allclose(
        xb.load(tmp_path / "causal.xbx")(*arguments), jax.jit(causal)(*arguments), atol=1e-5
    )


# One query against a cache


def generate(xs, keys, values, position):
    def step(state, x):
        keys, values, position = state
        keys, values = (
            keys.at[position].set(x[:2]),
            lax.dynamic_update_slice(values, x[None, 2:], (position, 0, 0)),
        )
        is_filled = jnp.arange(len(keys)) <= position
        output = jax.nn.dot_product_attention(x[None], keys, values, mask=is_filled[None, None])
        return (keys, values, position + 1 - 9 * (position == 203)), output

    return lax.scan(step, (keys, values, position), xs)[1]


@pytest.mark.parametrize("poisoned", ["nothing", "hidden key", "hidden value", "written value"])
def test_a_loop_knows_whether_its_cache_is_finite(poisoned):
    xs, keys, values = normal(7, 4, 16), normal(4096, 2, 16), normal(4096, 2, 16, seed=1)
    keys[3000, 0, 0] = np.nan if poisoned == "hidden key" else 0
    values[3000, 1, 2] = np.inf if poisoned == "hidden value" else 0
    xs[3, 3, 5] = np.nan if poisoned == "written value" else 0  # Then the position goes back, and hides it.
    (fold,) = folds_of(check(generate, xs, keys, values, np.int32(200), atol=1e-5))
    form = fold.attributes.pairwise
    assert form.covers_matrices and form.parts > 1


def test_outside_a_loop_a_hidden_value_still_spreads():
    def attend(q, keys, values, filled):
        return jax.nn.softmax(jnp.where(jnp.arange(len(keys)) < filled, keys @ q, -1e30)) @ values

    values = normal(5000, 21, dtype=bf16)
    values[4999, 20] = np.nan
    module = check(attend, normal(8), normal(5000, 8), values, np.int32(70), atol=1e-5)
    assert not folds_of(module)[0].attributes.pairwise.covers_matrices
