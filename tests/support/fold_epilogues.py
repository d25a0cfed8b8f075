"""Programs whose fold has one result, and goes on to compute from it. Their sums are exact."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.support.opencl_devices import whole_numbers


def mixed(q, k, v, residual):
    """The residual is a temporary, which the result may overwrite."""
    residual, q = lax.optimization_barrier((residual * 3, q))
    scores = jnp.einsum("qhd,khd->hqk", q, k)
    weights = jnp.clip(jnp.where(jnp.arange(len(k)) < len(k) - 9, scores, -1e30), 0, 3)
    totals = jnp.einsum("hqk,khd->hqd", weights, v, preferred_element_type=np.float32)
    return residual + totals.swapaxes(0, 1) / 2


def operands(queries, keys, size, dtype):
    lengths = enumerate((queries, keys, keys))
    factors = (whole_numbers(length, 2, size, dtype=dtype, limit=1, seed=seed) for seed, length in lengths)
    return *factors, whole_numbers(queries, 2, size)


def assert_epilogue(module):
    """The fold's kernel adds the residual, in its memory."""
    fusions = (x for x in module.entry.walk() if x.opcode == "fusion")
    (fusion,) = (x for x in fusions if any(y.opcode == "pairwise_fold" for y in x.computations[0].walk()))
    assert fusion.computations[0].results[0].opcode == "add" and fusion.attributes.overwritable
