"""When a grid streams a few queries against a cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from codegen.targets.costs import GPU_COSTS, Costs
from tests.support.c_compiler import needs_gcc
from tests.support.cuda import optimized
from tests.support.fiber_device import device_with_tensor_cores
from tests.support.fold_cases import bf16
from tests.support.opencl_devices import kernel_kinds
from tests.support.streamed_cases import attend_to_cache, check_growing_cache


def unmasked(q, keys, values, _):
    return jax.nn.dot_product_attention(q, keys, values)


def with_added_mask(q, keys, values, filled):
    bias = jnp.where(jnp.arange(keys.shape[1]) < filled, 0, -1e9)
    return jax.nn.dot_product_attention(q, keys, values, bias=bias[None, None, None])


def by_hand(q, keys, values, filled):
    """`where` gets its number as f32, and converts it."""
    scores = jnp.einsum("qhgd,khd->hgqk", q.reshape(1, 8, 4, -1), keys.squeeze(0))
    weights = jax.nn.softmax(jnp.where(jnp.arange(keys.shape[1]) < filled, scores, -1e30))
    return jnp.einsum("hgqk,khd->qhgd", weights, values.squeeze(0))


@pytest.mark.parametrize(
    ("function", "length", "head", "ceilings"),
    [
        (attend_to_cache, 2048, 64, []),
        (attend_to_cache, 262144, 16, []),
        (attend_to_cache, 65536, 64, [True]),
        (by_hand, 65536, 64, [True]),
        (unmasked, 65536, 64, [False]),
        (with_added_mask, 65536, 64, [False]),
    ],
)
def test_a_gpu_streams_only_large_caches_of_wide_heads(function, length, head, ceilings):
    q, cache = (jax.ShapeDtypeStruct(shape, bf16) for shape in [(1, 1, 32, head), (1, length, 8, head)])
    module = optimized(function, q, cache, cache, np.int32(0))
    forms = [x.attributes.pairwise for x in module.entry.walk() if x.opcode == "pairwise_fold"]
    assert [x.has_ceilings for x in forms] == ceilings


@pytest.mark.parametrize(("dtype", "count"), [(bf16, 1), (np.float32, 0)])
def test_only_tensor_cores_stream_a_large_group_of_heads(dtype, count):
    q, cache = (jax.ShapeDtypeStruct(shape, dtype) for shape in [(1, 1, 64, 128), (1, 131072, 4, 128)])
    module = optimized(attend_to_cache, q, cache, cache, np.int32(0))
    assert sum(x.opcode == "pairwise_fold" for x in module.entry.walk()) == count


@needs_gcc
def test_a_loop_over_a_growing_cache(monkeypatch):
    passes = GPU_COSTS.passes._replace(fewest_grid_streamed_pairs=1, fewest_streamed_bytes=0)
    monkeypatch.setattr("xla_backend.backends.grid.compiler.GPU_COSTS", Costs(passes=passes))
    assert "pairwisefold" in kernel_kinds(check_growing_cache(device_with_tensor_cores(), 512, 64))
