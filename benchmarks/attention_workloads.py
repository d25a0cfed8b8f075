"""Attention as people write it, for `compare.py --workloads`. Most have a twin in PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WORKLOADS, TWINS = {}, {}
rng = np.random.default_rng(5)
bf16 = jnp.bfloat16
attention = jax.nn.dot_product_attention


def workload(group):
    return lambda build: WORKLOADS.setdefault(build.__name__, (group, build))


def twin(*names):
    """Its builder takes the module torch and a wrapper, which is torch.compile or does nothing."""
    return lambda build: TWINS.update(dict.fromkeys(names, build))


def normal(*shape, dtype=bf16):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def operands(batch, length, heads, size, dtype=bf16):
    return tuple(normal(batch, length, heads, size, dtype=dtype) for _ in range(3))


def gradient(function):
    return jax.grad(lambda *arrays: (function(*arrays).astype(np.float32) ** 2).sum(), (0, 1, 2))


def torch_attention(torch, q, k, v, **options):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, enable_gqa=True, **options).transpose(1, 2)


def torch_gradient(torch, function):
    def run(*arrays):
        leaves = [x.requires_grad_() for x in arrays[:3]]
        return torch.autograd.grad((function(*arrays).float() ** 2).sum(), leaves)

    return run


def causal(q, k, v):
    return attention(q, k, v, is_causal=True)


@workload("forward")
def causal_f32(big):
    return causal, operands(1, 16384 if big else 2048, 8, 64, np.float32)


@workload("forward")
def causal_wide_heads(big):
    return causal, operands(1, 16384 if big else 2048, 4, 128)


@twin("causal_f32", "causal_wide_heads")
def _(torch, wrap):
    return wrap(lambda *arrays: torch_attention(torch, *arrays, is_causal=True))


@workload("forward")
def image_patches(big):
    return attention, operands(256 if big else 8, 197, 12, 64, np.float32)


@workload("forward")
def cross_attention(big):
    batch = 32 if big else 2
    return attention, (normal(batch, 4096, 8, 40), *operands(batch, 77, 8, 40)[1:])


@twin("image_patches", "cross_attention")
def _(torch, wrap):
    return wrap(lambda *arrays: torch_attention(torch, *arrays))


@workload("forward")
def padded_batch(big):
    batch, length = (64, 2048) if big else (4, 512)
    lengths = rng.integers(length // 8, length, batch, np.int32)

    def attend(q, k, v, is_token):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8 + jnp.where(is_token, 0, -1e9)[:, None, None]
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

    return attend, (*operands(batch, length, 12, 64, np.float32), np.arange(length) < lengths[:, None])


@twin("padded_batch")
def _(torch, wrap):
    return wrap(lambda q, k, v, is_token: torch_attention(torch, q, k, v, attn_mask=is_token[:, None, None]))


@workload("gradient")
def causal_gradient_f32(big):
    return gradient(causal), operands(1, 8192 if big else 1024, 8, 64, np.float32)


@twin("causal_gradient_f32")
def _(torch, wrap):
    return torch_gradient(torch, wrap(lambda *arrays: torch_attention(torch, *arrays, is_causal=True)))


@workload("gradient")
def packed_gradient(big):
    length = 16384 if big else 2048
    segments = np.sort(rng.integers(0, 6, length, np.int32))

    def attend(q, k, v, segments):
        return attention(q, k, v, mask=(segments[:, None] == segments)[None, None], is_causal=True)

    return gradient(attend), (*operands(1, length, 4, 64), segments)


@twin("packed_gradient")
def _(torch, wrap):
    def attend(q, k, v, segments):
        return torch_attention(torch, q, k, v, attn_mask=(segments[:, None] == segments).tril())

    return torch_gradient(torch, wrap(attend))


@workload("gradient")
def short_gradient(big):
    return gradient(attention), operands(512 if big else 16, 128, 8, 64, np.float32)


@twin("short_gradient")
def _(torch, wrap):
    return torch_gradient(torch, wrap(lambda *arrays: torch_attention(torch, *arrays)))


def attend_to_cache(q, keys, values, filled):
    return attention(q, keys, values, mask=(jnp.arange(keys.shape[1]) < filled)[None, None, None])


def cache(big, key_heads):
    length = 131072 if big else 16384
    return *operands(1, length, key_heads, 128)[1:], np.int32(length // 4)


@workload("decode")
def one_query(big):
    return attend_to_cache, (normal(1, 1, 8, 128), *cache(big, 8))


@workload("decode")
def one_grouped_query(big):
    return attend_to_cache, (normal(1, 1, 16, 128), *cache(big, 4))


@twin("one_query", "one_grouped_query")
def _(torch, wrap):
    def attend(q, keys, values, filled):
        is_filled = torch.arange(keys.shape[1], device=q.device) < filled
        return torch_attention(torch, q, keys, values, attn_mask=is_filled[None])

    return wrap(attend)


@workload("decode")
def growing_cache(big):
    def generate(xs, keys, values, filled):
        def step(state, x):
            keys, values, position = state
            keys, values = keys.at[:, position].set(x[0, :, :4]), values.at[:, position].set(x[0, :, 4:8])
            return (keys, values, position + 1), attend_to_cache(x, keys, values, position + 1)

        return lax.scan(step, (keys, values, filled), xs)[1]

    return generate, (normal(32, 1, 1, 16, 128), *cache(big, 4))


@workload("other")
def sigmoid_attention(big):
    def attend(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8 - np.log(k.shape[1]).item()
        return jnp.einsum("bhqk,bkhd->bqhd", jnp.tril(jax.nn.sigmoid(scores)), v)

    return attend, operands(1, 16384 if big else 2048, 4, 64, np.float32)


@workload("other")
def gaussian_kernel(big):
    count = 65536 if big else 4096

    def apply(x, y, weights):
        return jnp.exp(-((x[:, None] - y) ** 2).sum(-1)) @ weights

    return apply, tuple(normal(count, width, dtype=np.float32) for width in (3, 3, 16))
