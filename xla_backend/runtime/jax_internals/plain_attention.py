"""Attention as cuDNN defines it, and its gradient, in plain JAX.

Products take narrow operands and sum in f32. An array with both a query's and a key's axis is an elementwise
function of products, indices and vectors, and none is saved for the gradient.

The axes are the batch B, the queries T, the keys S, the keys' heads K, the G heads of queries that share
each of those, and the features H.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class Masking(NamedTuple):
    """Which keys a query sees by its position. The diagonal starts at the first query and the first key."""

    is_causal: bool
    window: int | None
    """How many keys it sees, the last of which has its own position."""


class _Operands(NamedTuple):
    query: Array
    """BTKGH."""
    key: Array
    """BSKH."""
    value: Array
    """BSKH."""
    bias: Array | None
    """BKGTS, where B, K and G may be 1."""
    lengths: tuple[Array, Array] | None
    """Of the queries and of the keys, each B."""
    scale: Array


def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    lengths: tuple[Array, Array] | None,
    scale: Array,
    masking: Masking,
) -> tuple[Array, Array]:
    """The output as BTNH, where N is K times G, and the scores' logsumexp as BNT, which has no gradient.

    A query that is padding or sees no key gets zeros, and a logsumexp of minus infinity.
    """
    batch, queries, heads, features = query.shape
    groups = (key.shape[2], heads // key.shape[2])
    if bias is not None:
        if bias.shape[0] not in (1, batch) or bias.shape[1] not in (1, heads):
            raise ValueError(f"a bias or mask of {bias.shape} fits no batch of {batch} with {heads} heads")
        if not jnp.issubdtype(bias.dtype, jnp.floating):
            bias = bias.astype(jnp.float32)
        bias = bias.reshape(len(bias), *(groups if bias.shape[1] == heads else (1, 1)), *bias.shape[2:])
    query = query.reshape(batch, queries, *groups, features)
    output, residual = _grouped_attention(masking, _Operands(query, key, value, bias, lengths, scale))
    residual = lax.stop_gradient(residual).reshape(batch, heads, queries)
    return output.reshape(batch, queries, heads, value.shape[3]), residual


def _scores(masking: Masking, operands: _Operands) -> Array:
    """BKGTS, with minus infinity where the query does not see the key."""
    scores = _product("BTKGH,BSKH->BKGTS", operands.query, operands.key) * operands.scale
    if operands.bias is not None:
        scores += operands.bias.astype(jnp.float32)
    row, column = (lax.broadcasted_iota(jnp.int32, (1, 1, 1, *scores.shape[3:]), axis) for axis in (3, 4))
    conditions = []
    if masking.is_causal or masking.window is not None:
        conditions.append(column <= row)
    if masking.window is not None:
        conditions.append(column > row - min(masking.window, jnp.iinfo(jnp.int32).max))
    if operands.lengths is not None:
        rows, columns = (length[:, None, None, None, None] for length in operands.lengths)
        conditions += [row < rows, column < columns]
    if not conditions:
        return scores
    return jnp.where(functools.reduce(jnp.logical_and, conditions), scores, -jnp.inf)


def _forward(masking: Masking, operands: _Operands) -> tuple[tuple[Array, Array], Any]:
    """The results, and what the gradient needs.

    That has each row's peak and total apart. Their logsumexp would lose the total beside a huge bias,
    such as JAX makes of a mask.
    """
    scores = _scores(masking, operands)
    peak = scores.max(axis=-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    mixed = _product("BKGTS,BSKH->BKGTH", weights.astype(operands.value.dtype), operands.value)
    is_empty = peak == -jnp.inf
    output = jnp.where(is_empty, 0, mixed / total).astype(operands.query.dtype).transpose(0, 3, 1, 2, 4)
    peak, total = jnp.where(is_empty, 0, peak), jnp.where(is_empty, 0, total)
    residual = (peak + jnp.log(total))[..., 0]
    return (output, residual), (operands, output, peak, jnp.where(is_empty, 0, 1 / total))


def _backward(masking: Masking, saved: Any, gradients: tuple[Array, Array]) -> tuple[_Operands]:
    operands, output, peak, inverse_total = saved
    query, key, value, bias, _, scale = operands
    d_output, _ = gradients
    probabilities = jnp.exp(_scores(masking, operands) - peak) * inverse_total
    d_probabilities = _product("BTKGH,BSKH->BKGTS", d_output, value)
    mean = (d_output.astype(jnp.float32) * output.astype(jnp.float32)).sum(axis=-1, keepdims=True)
    d_scores = probabilities * (d_probabilities - mean.transpose(0, 2, 3, 1, 4))
    narrow = d_scores.astype(query.dtype)
    d_query = (_product("BKGTS,BSKH->BTKGH", narrow, key) * scale).astype(query.dtype)
    d_key = (_product("BKGTS,BTKGH->BSKH", narrow, query) * scale).astype(key.dtype)
    d_value = _product("BKGTS,BTKGH->BSKH", probabilities.astype(value.dtype), d_output).astype(value.dtype)
    d_bias = None
    if bias is not None:
        shared = [axis for axis in range(3) if bias.shape[axis] == 1]
        d_bias = d_scores.sum(axis=shared, keepdims=True).astype(bias.dtype)
    return (_Operands(d_query, d_key, d_value, d_bias, None, jnp.zeros_like(scale)),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _grouped_attention(masking: Masking, operands: _Operands) -> tuple[Array, Array]:
    return _forward(masking, operands)[0]


_grouped_attention.defvjp(_forward, _backward)
