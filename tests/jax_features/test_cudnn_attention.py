"""`implementation="cudnn"` gives on our platforms what `"xla"` gives in f32, and changes no other."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import xla_bridge
from jax._src.cudnn import fused_attention_stablehlo as private

import xla_backend as xb
from tests.support.process import run_python

BATCH, QUERIES, KEYS, HEADS, FEATURES = 2, 10, 14, 4, 8

attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def reference(query, key, value, *rest, **options):
    wide = [x.astype(jnp.float32) for x in (query, key, value)]
    return jax.nn.dot_product_attention(*wide, *rest, implementation="xla", **options)


def normal(*shape, dtype=jnp.bfloat16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def operands(*leading, key_heads=2, dtype=jnp.bfloat16):
    keys = (*leading, BATCH, KEYS, key_heads, FEATURES)
    query = normal(*leading, BATCH, QUERIES, HEADS, FEATURES, dtype=dtype)
    return query, normal(*keys, dtype=dtype), normal(*keys, dtype=dtype, seed=1)


def with_gradients(function):
    def run(*arguments):
        output, pull_back = jax.vjp(function, *arguments)
        return output, pull_back(jnp.asarray(normal(*output.shape, seed=2), output.dtype))

    return run


def on(platform, function, *arguments):
    with jax.default_device(jax.devices(platform)[0]):
        return jax.device_get(jax.jit(function)(*arguments))


def assert_close(actual, expected):
    """Within four of bf16's roundings of an array's largest element."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got, np.float32), np.asarray(wanted, np.float32)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=np.abs(wanted).max() / 64, equal_nan=False)


def assert_as_xla(build, *arguments, platform="xb_cpu"):
    """Compare the value and gradients of a function that is built around either implementation."""
    actual = on(platform, with_gradients(build(attend)), *arguments)
    assert_close(actual, on("cpu", with_gradients(build(reference)), *arguments))


MASK = (normal(BATCH, 1, QUERIES, KEYS) > 0) | np.eye(QUERIES, KEYS, dtype=bool)
LENGTHS = {"query_seq_lengths": np.int32([7, 10]), "key_value_seq_lengths": np.int32([14, 5])}
CASES = {
    "bias and mask": ({"mask": MASK}, (*operands(), normal(1, HEADS, QUERIES, KEYS))),
    "lengths": (
        {"is_causal": True, **LENGTHS},
        (*operands(), normal(BATCH, 1, QUERIES, KEYS, dtype=np.float32)),
    ),
    "causal window": ({"is_causal": True, "local_window_size": (3, 2)}, operands(key_heads=HEADS)),
    "left window": ({"scale": 0.5, "local_window_size": (2, 0)}, operands(key_heads=1, dtype=np.float16)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    options, arguments = CASES[name]
    assert_as_xla(lambda attention: functools.partial(attention, **options), *arguments)


def test_a_query_that_is_padding_or_sees_no_key_gets_zeros():
    lengths = {"query_seq_lengths": np.int32([7, 10]), "key_value_seq_lengths": np.int32([14, 0])}
    options = {"return_residual": True, **lengths}
    output, residual = on("xb_cpu", functools.partial(attend, **options), *operands())
    expected = on("cpu", functools.partial(reference, **options), *operands())
    assert_close((output[0, :7], residual[0, :7]), [x[0, :7] for x in expected])
    assert not output[0, 7:].any() and not output[1].any()
    assert (residual[0, 7:] == -np.inf).all() and (residual[1] == -np.inf).all()
    _, gradients = on("xb_cpu", with_gradients(functools.partial(attend, **lengths)), *operands())
    assert all(x[0].any() and not x[1].any() for x in gradients)


def test_a_row_that_a_mask_hides_has_the_gradient_of_its_mean():
    mask = MASK & (np.arange(QUERIES) != 3)[:, None]
    query, key, value = operands()
    assert_as_xla(lambda attention: lambda value: attention(query, key, value, mask=mask), value)


def test_vmap_with_shared_operands_and_a_gradient_for_each_example():
    def gradients(attention):
        function = with_gradients(functools.partial(attention, mask=MASK))
        return jax.vmap(function, in_axes=(1, None, None, None))

    arguments = (operands(3)[0].swapaxes(0, 1), *operands()[1:], normal(1, 1, QUERIES, KEYS))
    assert_close(on("xb_cpu", gradients(attend), *arguments), on("cpu", gradients(reference), *arguments))


def test_scan_and_checkpoint():
    def layers(attention):
        @jax.checkpoint
        def layer(query, memory):
            return attention(query, *memory, is_causal=True).astype(query.dtype), None

        return lambda query, *memories: jax.lax.scan(layer, query, memories)[0]

    assert_as_xla(layers, operands()[0], *operands(2)[1:])


def test_shardings_in_a_process_whose_default_is_ours():
    code = """
from tests.jax_features.test_cudnn_attention import *
arguments = (*operands(), normal(1, HEADS, QUERIES, KEYS))
expected = on("cpu", with_gradients(functools.partial(reference, is_causal=True)), *arguments)
function = functools.partial(attend, is_causal=True)
specs = (*[jax.P("batch", None, "heads")] * 3, jax.P(None, "heads"))
with jax.set_mesh(jax.make_mesh((2, 2), ("batch", "heads"))):
    arguments = jax.device_put(arguments, specs)
    for sharded in (function, jax.shard_map(function, out_specs=specs[0])):
        def run(d_output, *arguments):
            output, pull_back = jax.vjp(sharded, *arguments)
            return output, pull_back(d_output)
        d_output = jax.device_put(normal(*arguments[0].shape, seed=2), specs[0])
        assert_close(jax.jit(run)(d_output, *arguments), expected)
"""
    process = run_python("-c", code, JAX_PLATFORMS="xb_cpu", XLA_BACKEND_CPU_DEVICES="4")
    assert process.returncode == 0, process.stderr


def test_our_own_compile_whatever_the_default_device():
    compiled = xb.compile(lambda *arguments: attend(*arguments), *operands(), platform="cpu")
    assert_close(compiled(*operands()), on("cpu", reference, *operands()))


def test_an_eager_call_of_the_private_function_with_heads_first(device):
    swapped = [x.swapaxes(1, 2) for x in operands()]
    output = private.dot_product_attention(*swapped, scale=0.25, qkv_layout="BNTH")
    expected = on("cpu", functools.partial(reference, scale=0.25), *operands())
    assert_close(output.swapaxes(1, 2), expected)


def test_options_that_we_lack_are_named(device):
    query = operands()[0]
    lengths, table = np.int32([3, 4]), np.zeros((BATCH, 1, 1, 1), np.int32)
    segments, offsets = np.ones((BATCH, 2), np.int32), np.int32([[0, 1, 2]] * BATCH)
    call = functools.partial(private.dot_product_attention, query, query, query)
    calls = {
        "dropout_rate": lambda: call(dropout_rate=0.1),
        "ALIBI": lambda: call(mask_type=private.MaskType.ALIBI),
        "fp8": lambda: call(use_fp8=True, fp8_params=dict.fromkeys(private.fp8_params_keys, 1.0)),
        "packed": lambda: call(q_seqlen=segments, kv_seqlen=segments, q_offsets=offsets, kv_offsets=offsets),
        "paged": lambda: private.paged_attention(query, query, query, lengths, lengths, table, table),
    }
    for name, refused in calls.items():
        with pytest.raises(xb.UnsupportedError, match=name):
            refused()


def test_jax_s_cpu_still_has_no_cudnn(monkeypatch):
    monkeypatch.setattr(private, "cuda_versions", None)
    ours, theirs = jax.devices("xb_cpu")[0], jax.devices("cpu")[0]
    with pytest.raises(RuntimeError, match="cuDNN is not detected"):
        jax.eval_shape(attend, *operands())
    with jax.default_device(ours), pytest.raises(RuntimeError, match="cuDNN is not detected"):
        attend(*jax.device_put(operands(), theirs))


@pytest.mark.parametrize("has_started", [False, True])
def test_jax_s_cuda_still_gets_its_own_call(monkeypatch, has_started):
    """Stand-ins play the CUDA plugin and its backend, so this only lowers for `cuda`."""
    ours, theirs = jax.devices("xb_cpu")[0], jax.devices("cpu")[0]
    monkeypatch.setattr(private, "cuda_versions", types.SimpleNamespace(cudnn_get_version=lambda: 91500))
    if has_started:
        monkeypatch.setitem(xla_bridge._backends, "cuda", theirs.client)
    with jax.default_device(ours if has_started else theirs):
        traced = jax.jit(with_gradients(attend)).trace(*operands())
    assert "__cudnn$fmhaSoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()
    if has_started:
        assert_as_xla(lambda attention: attention, *operands(), platform="xb_interpreter")
