"""Spells an attention recipe in plain JAX."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.attention_recipes import GAUSSIANS, LIBRARIES

_LAID_OUT = ("q", "k", "v", "output", "cotangent")


def as_program_has(recipe, name, array):
    """An array, or its gradient, in the recipe's layout and with an axis of layers if it has them."""
    if name in _LAID_OUT and recipe.layout == "BTHD":
        array = array.swapaxes(1, 2)
    if name == "dropout_key":
        return array if recipe.layers > 1 else array[0]
    if recipe.layers > 1 and name not in _shared_names(recipe, {name: array}):
        array = array.reshape(recipe.layers, recipe.batch, *array.shape[1:])
    return np.array(array, order="C")


def _shared_names(recipe, arrays):
    """The arrays that all layers share."""
    broadcast = [name for name in ("bias", "mask") if name in arrays and len(arrays[name]) == 1]
    return ("scale", "slopes", *broadcast)


def program(recipe, names):
    """A function of the named arguments, to the output, any logsumexp and then the recipe's gradients."""

    def attention(*arguments):
        arrays = dict(zip(names, arguments, strict=True))
        cotangents = [arrays.pop(name) for name in ("cotangent", "logsumexp_cotangent") if name in arrays]

        def forward(*varied):
            return _wrapped(recipe, arrays | dict(zip(recipe.gradients, varied, strict=True)))

        if not recipe.gradients:
            return forward()
        results, backward = jax.vjp(forward, *(arrays[name] for name in recipe.gradients))
        return *results, *backward(tuple(cotangents))

    return attention


def _wrapped(recipe, arrays):
    layer = functools.partial(_layer, recipe)
    if recipe.layers == 1:
        return (jax.checkpoint(layer) if recipe.wrapper == "checkpoint" else layer)(arrays)
    stacked = {name: array for name, array in arrays.items() if name not in _shared_names(recipe, arrays)}
    if recipe.wrapper == "vmap":
        return jax.vmap(lambda own: layer(arrays | own))(stacked)
    return jax.lax.scan(lambda _, own: (None, layer(arrays | own)), None, stacked)[1]


def _layer(recipe, arrays):
    if recipe.spelling in LIBRARIES:
        layout, attend = "BTHD", _jax_nn if recipe.spelling == "jax.nn" else _flax
    else:
        keeps_layout = "einsum" in recipe.product and recipe.spelling not in GAUSSIANS
        layout, attend = recipe.layout if keeps_layout else "BHTD", _written_out
        attend = functools.partial(attend, layout=layout)

    def swap(array):
        return array if layout == recipe.layout else array.swapaxes(1, 2)

    output, logsumexp = attend(recipe, arrays, *(swap(arrays[name]) for name in "qkv"))
    return (swap(output), logsumexp.astype(output.dtype)) if recipe.returns_logsumexp else (swap(output),)


def _positions(recipe):
    return jnp.arange(recipe.queries)[:, None] + recipe.offset, jnp.arange(recipe.keys)[None, :]


def _mask(recipe, arrays, kinds):
    """The conjunction of these kinds of mask with four axes, or None."""
    rows, columns = _positions(recipe)
    parts = []
    if "causal" in kinds:
        triangle = jnp.tril(jnp.ones((recipe.queries, recipe.keys), bool), recipe.offset)
        parts.append(triangle if recipe.keys % 2 else rows >= columns)
    if "window" in kinds:
        parts += [rows - columns <= recipe.window[0], columns <= rows + recipe.window[1]]
    if "lengths" in kinds:
        parts.append(columns < arrays["key_lengths"][:, None, None, None])
    if "lengths" in kinds and "query_lengths" in arrays:
        parts.append(jnp.arange(recipe.queries)[:, None] < arrays["query_lengths"][:, None, None, None])
    if "segments" in kinds:
        parts.append(arrays["query_segments"][:, None, :, None] == arrays["key_segments"][:, None, None, :])
    if "array" in kinds:
        parts.append(arrays["mask"])
    return jnp.array(functools.reduce(jnp.logical_and, parts), ndmin=4) if parts else None


def _bias(recipe, arrays):
    """The sum of the bias array and ALiBi, or None."""
    parts = [arrays["bias"]] if recipe.bias else []
    if recipe.alibi:
        rows, columns = _positions(recipe)
        parts.append(-arrays["slopes"][None, :, None, None] * jnp.abs(rows - columns))
    return functools.reduce(jnp.add, parts).astype(recipe.score_type) if parts else None


def _jax_nn(recipe, arrays, q, k, v):
    built_in = {"lengths"} if recipe.offset else {"lengths", "causal", "window"}
    built_in &= set(recipe.masks)
    results = jax.nn.dot_product_attention(
        q,
        k,
        v,
        _bias(recipe, arrays),
        _mask(recipe, arrays, set(recipe.masks) - built_in),
        scale=arrays.get("scale", recipe.scale),
        is_causal="causal" in built_in,
        query_seq_lengths=arrays.get("query_lengths"),
        key_value_seq_lengths=arrays.get("key_lengths"),
        local_window_size=recipe.window if "window" in built_in else None,
        return_residual=recipe.returns_logsumexp,
    )
    return (results[0], results[1].swapaxes(1, 2)) if recipe.returns_logsumexp else (results, None)


def _flax(recipe, arrays, q, k, v):
    from flax import linen, nnx

    if recipe.spelling == "flax.linen":
        k, v = (_repeat_heads(recipe, array, 2) for array in (k, v))
    output = (linen if recipe.spelling == "flax.linen" else nnx).dot_product_attention(
        q,
        k,
        v,
        _bias(recipe, arrays),
        _mask(recipe, arrays, recipe.masks),
        broadcast_dropout=recipe.shares_dropout,
        dropout_rng=arrays.get("dropout_key"),
        dropout_rate=1 - recipe.keep_rate,
    )
    return output, None


def _repeat_heads(recipe, array, axis):
    group = recipe.heads // recipe.key_heads
    return jnp.repeat(array, group, axis) if group > 1 else array


def _products(recipe, layout):
    """The functions that multiply queries by keys, and weights by values. Scores are always BHTS."""
    wide = {"preferred_element_type": recipe.score_type}
    axis = layout.index("H")
    queries, keys = layout.lower(), layout.lower().replace("t", "s")
    groups = queries.replace("h", "hg")

    def repeat(array):
        return _repeat_heads(recipe, array, axis)

    def split(array, axis):
        return array.reshape(*array.shape[:axis], recipe.key_heads, -1, *array.shape[axis + 1 :])

    def join(array, axis):
        return jax.lax.collapse(array, axis, axis + 2)

    def merged_product(left, right, **options):
        product = jnp.matmul(join(left, 0), join(right, 0), **options)
        return product.reshape(*left.shape[:2], *product.shape[1:])

    return {
        "einsum": (
            lambda q, k: jnp.einsum(f"{queries},{keys}->bhts", q, repeat(k), **wide),
            lambda weights, v: jnp.einsum(f"bhts,{keys}->{queries}", weights, repeat(v)),
        ),
        "grouped einsum": (
            lambda q, k: join(jnp.einsum(f"{groups},{keys}->bhgts", split(q, axis), k, **wide), 1),
            lambda weights, v: join(jnp.einsum(f"bhgts,{keys}->{groups}", split(weights, 1), v), axis),
        ),
        "matmul": (
            lambda q, k: jnp.matmul(q, repeat(k).swapaxes(-1, -2), **wide),
            lambda weights, v: weights @ repeat(v),
        ),
        "merged heads": (
            lambda q, k: merged_product(q, repeat(k).swapaxes(-1, -2), **wide),
            lambda weights, v: merged_product(weights, repeat(v)),
        ),
    }[recipe.product]


def _scores(recipe, arrays, q, k, multiply):
    if recipe.spelling in GAUSSIANS:
        points, centres = q.astype(recipe.score_type), _repeat_heads(recipe, k, 1).astype(recipe.score_type)
    if recipe.spelling == "gaussian differences":
        scores = -jnp.sum((points[:, :, :, None] - centres[:, :, None]) ** 2, -1)
    elif recipe.spelling == "gaussian dot":
        scores = 2 * multiply(q, k) - jnp.sum(points**2, -1)[..., None] - jnp.sum(centres**2, -1)[:, :, None]
    else:
        scores = multiply(q * recipe.scale if recipe.scaling == "query" else q, k)
    if recipe.scaling != "query":
        scores *= jnp.asarray(arrays.get("scale", recipe.scale), scores.dtype)
    if recipe.cap:
        scores = recipe.cap * jnp.tanh(scores / recipe.cap)
    bias = _bias(recipe, arrays)
    return scores if bias is None else scores + bias


def _hide(recipe, scores, mask):
    if mask is None:
        return scores
    if recipe.masking == "add":
        return scores + jnp.where(mask, 0, jnp.asarray(recipe.fill, scores.dtype))
    return jnp.where(mask, scores, recipe.fill)


def _exponentials(scores, treat_peak=jax.lax.stop_gradient):
    return jnp.exp(scores - treat_peak(scores.max(-1, keepdims=True)))


def _normalised(weights):
    return weights / weights.sum(-1, keepdims=True)


_WEIGHTS = {
    "softmax": jax.nn.softmax,
    "logsumexp": lambda scores: jnp.exp(scores - jax.nn.logsumexp(scores, -1, keepdims=True)),
    "log_softmax": lambda scores: jnp.exp(jax.nn.log_softmax(scores)),
    "by hand": lambda scores: _normalised(_exponentials(scores, lambda peak: peak)),
    "stop_gradient": lambda scores: _normalised(_exponentials(scores)),
    "divide last": _exponentials,
    "sigmoid": lambda scores: jax.nn.sigmoid(scores - round(math.log(scores.shape[-1]))),
    "gaussian dot": jnp.exp,
    "gaussian differences": jnp.exp,
}


def _drop(recipe, arrays, weights):
    if not recipe.dropout:
        return weights
    shape = (1, 1, *weights.shape[2:]) if recipe.shares_dropout else weights.shape
    keep = jax.random.bernoulli(arrays["dropout_key"], recipe.keep_rate, shape)
    if recipe.dropout == "where":
        return jnp.where(keep, weights / recipe.keep_rate, 0)
    return weights * (keep.astype(weights.dtype) / recipe.keep_rate)


def _written_out(recipe, arrays, q, k, v, layout):
    multiply_keys, multiply_values = _products(recipe, layout)
    scores = _scores(recipe, arrays, q, k, multiply_keys)
    mask = _mask(recipe, arrays, recipe.masks)
    hidden = _hide(recipe, scores, mask)
    if recipe.spelling == "softmax where":
        weights = jax.nn.softmax(scores, where=mask)
    else:
        weights = _WEIGHTS[recipe.spelling](hidden)
    output = multiply_values(_drop(recipe, arrays, weights).astype(v.dtype), v)
    if recipe.spelling == "divide last":
        totals = weights.sum(-1, keepdims=True)
        output = (output / (totals if layout == "BHTD" else totals.swapaxes(1, 2))).astype(v.dtype)
    return output, jax.nn.logsumexp(hidden, -1) if recipe.returns_logsumexp else None
