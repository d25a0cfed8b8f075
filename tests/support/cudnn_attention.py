"""Programs whose attention goes to cuDNN, operands that its guard must catch, and what both should give."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from tests.support.programs import module_of, run
from xla_backend.runtime.jax_internals.plain_attention import Masking, attention

bf16 = jnp.bfloat16
dpa = jax.nn.dot_product_attention


@contextlib.contextmanager
def routing_all_attention():
    """No array over pairs is too small for a GPU to fold, nor for cuDNN to take."""
    from stream_executor.cuda.kernels import GRID

    passes = GRID.costs.passes._replace(fewest_pairs=2, shortest_folded_side=2, pair_storing=10**6)
    libraries = GRID.costs.libraries._replace(fewest_attention_terms=1, fewest_attention_queries=1)
    with mock.patch.dict(vars(GRID.costs), passes=passes, libraries=libraries):
        yield


def normal(*shapes, dtype=bf16):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def distances(scores):
    """How far each key is behind each query."""
    return jnp.arange(scores.shape[-2])[:, None] - jnp.arange(scores.shape[-1])


def by_hand(hide=lambda scores: scores, weigh=jax.nn.softmax, sums=np.float32):
    """Attention on (batch, heads, length, size), whose scores are of the type `sums`."""

    def attend(q, k, v):
        scores = hide(jnp.einsum("bhtd,bhsd->bhts", q, k, preferred_element_type=sums) / 4)
        return weigh(scores).astype(v.dtype) @ v

    return attend


def selected(is_seen, hidden=-np.inf):
    return lambda scores: jnp.where(is_seen(distances(scores)), scores, hidden)


CAUSAL = selected(lambda x: x >= 0)


def added(scores):
    return scores + jnp.where(distances(scores) >= 0, 0, -1e9)


def from_one_array(qkv):
    return dpa(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)


def as_cudnn(q, k, v):
    return attention(q, k, v, None, None, np.float32(0.25), Masking(is_causal=True, window=50))


def with_its_gradient(q, k, v):
    output, pull_back = jax.vjp(lambda *x: as_cudnn(*x)[0], q, k, v)
    return output, pull_back(q)


def normalised_last(q, k, v):
    scores = jnp.einsum("bhtd,bhsd->bhts", q, k, preferred_element_type=np.float32) * 0.25
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return (weights.astype(v.dtype) @ v) / weights.sum(-1, keepdims=True).astype(v.dtype)


def layers(q, k, v):
    return jax.lax.scan(lambda x, _: (dpa(x, k, v, is_causal=True), None), q, length=2)[0]


HEADS_FIRST = [(2, 2, 136, 16)] * 3
GROUPED = [(2, 136, 4, 16), *[(2, 136, 2, 16)] * 2]
LONGER = [(1, 2, 72, 16), (1, 2, 136, 16), (1, 2, 136, 24)]
ROUTED = {
    "grouped": (functools.partial(dpa, is_causal=True), normal(*GROUPED), "causal", None),
    "unmasked groups": (dpa, normal(*GROUPED, dtype=np.float16), "none", None),
    "window": (functools.partial(dpa, local_window_size=(40, 0)), normal(*GROUPED), "causal", 41),
    "one array": (from_one_array, normal((2, 136, 3, 2, 16)), "causal", None),
    "mapped": (jax.vmap(dpa), normal(*[(2, 2, 72, 2, 16)] * 3), "none", None),
    "narrow scores": (by_hand(CAUSAL, sums=bf16), normal(*HEADS_FIRST), "causal", None),
    "added": (by_hand(added), normal(*HEADS_FIRST), "causal", None),
    "stored mask": (
        by_hand(lambda x: jnp.where(np.tri(136, dtype=bool), x, -1e4)),
        normal(*HEADS_FIRST),
        "causal",
        None,
    ),
    "bottom right": (
        by_hand(selected(lambda x: abs(x + 54) <= 10)),
        normal(*LONGER),
        "causal_bottom_right",
        21,
    ),
    "normalised last": (normalised_last, normal(*LONGER), "none", None),
    "logsumexp": (as_cudnn, normal(*GROUPED), "causal", 50),
    "own gradient": (with_its_gradient, normal(*GROUPED), "causal", 50),
    "layers": (layers, normal(*GROUPED), "causal", None),
}
"""A function, its arguments, and the mask and the window that cuDNN gets."""

UNUSUAL = {
    "a NaN among the values": (2, np.nan),
    "an infinite value": (2, np.inf),
    "a NaN in a key": (1, np.nan),
    "an infinite key": (1, np.inf),
    "a huge key": (1, 1e12),
    "a NaN in a query": (0, np.nan),
    "a query whose scores are below the mask": (0, -1e12),
}
"""An argument, and what it has at its last position."""


def spoilt(name):
    """Arguments for `by_hand`. Only the last query sees the last key, and it scores a huge one very low."""
    number, value = UNUSUAL[name]
    arguments = normal(*[(1, 2, 264, 16)] * 3)
    arguments[0][..., -1, 0], arguments[1][..., 0] = -1, abs(arguments[1][..., 0]) + 1
    arguments[number][0, 1, -1, 0] = value
    return arguments


def assert_as_stored(actual, function, arguments):
    """Within a few roundings of the largest element, and not finite in just the same places."""
    with np.errstate(all="ignore"):
        expected = run(module_of(function, *arguments), *arguments)
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        got, wanted = got.astype(np.float32), wanted.astype(np.float32)
        assert_allclose(got, wanted, rtol=0, atol=np.abs(wanted[np.isfinite(wanted)]).max() / 64)
