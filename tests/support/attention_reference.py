"""An attention recipe's values and gradients in f64 NumPy, with the size of their rounding errors.

A result's own size does not tell how well it can be known: terms cancel in a gradient, and the exponential
magnifies the rounding of a large score. So beside each array goes its variance, on the model that the program
errs by one unit of rounding, independently, in each element of each array that it makes.
"""

import math

import jax
import ml_dtypes
import numpy as np

from tests.support.attention_recipes import F16, F32, GAUSSIANS, rounded, visibility


def reference(recipe, arrays):
    """Maps each result's name to its value and its variance. A gradient has the name of its argument."""
    with np.errstate(all="ignore"):
        attention = _Attention(recipe, arrays)
        results = attention.results() | (attention.gradients() if recipe.gradients else {})
        names = ("output", *["logsumexp"] * recipe.returns_logsumexp, *recipe.gradients)
        return {
            name: (results[name][0], results[name][1] + _rounding(results[name][0], recipe.dtype))
            for name in names
        }


def _rounding(values, dtype):
    """The square of a unit of rounding. Only the subnormals of f16 are sure to be kept, as it is widened."""
    limits = ml_dtypes.finfo(dtype)
    least = limits.smallest_subnormal if dtype == F16 else limits.tiny
    return (float(limits.eps) / 2 * values) ** 2 + float(least) ** 2


def _product(left, variance, right):
    """A product whose right side is exact, and its variance. Its f32 sum errs more if it is long."""
    variance = variance + _rounding(left, F32) * math.sqrt(left.shape[-1])
    return left @ right, variance @ right**2


def _row_sum(values):
    return values.sum(-1, keepdims=True)


def _sum_to(shape, values):
    return values.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _kept(recipe, keys):
    """Which weights the dropout keeps."""
    shape = (recipe.batch, *recipe.score_shape[1:])
    drawn = (1, 1, *shape[2:]) if recipe.shares_dropout else shape
    with jax.default_device(jax.devices("cpu")[0]):
        layers = [np.asarray(jax.random.bernoulli(key, recipe.keep_rate, drawn)) for key in keys]
    return np.concatenate([np.broadcast_to(layer, shape) for layer in layers])


class _Attention:
    """The forward pass, which keeps what the backward pass needs."""

    def __init__(self, recipe, arrays):
        self.recipe = recipe
        self.arrays = {name: array.astype(np.float64) for name, array in arrays.items()}
        self.q = self.arrays["q"]
        self.k, self.v = (np.repeat(self.arrays[name], recipe.heads // recipe.key_heads, 1) for name in "kv")
        self.visible = visibility(recipe, arrays)
        self.distances = np.abs(np.arange(recipe.queries)[:, None] + recipe.offset - np.arange(recipe.keys))
        self.kept = _kept(recipe, arrays["dropout_key"]) if recipe.dropout else True
        self.live_rows = 1.0
        if recipe.spelling == "jax.nn" and "query_lengths" in arrays:
            self.live_rows = np.arange(recipe.queries)[:, None] < arrays["query_lengths"][:, None, None, None]

        self.is_softmax = recipe.spelling not in ("sigmoid", *GAUSSIANS)
        weigh = self._softmax if self.is_softmax else self._elementwise
        self.weights, self.weight_variance = weigh(*self._hide(*self._scores()))
        self.dropped = self._drop(self.weights)
        self.dropped_variance = self._drop(self._drop(self.weight_variance))
        self.dropped_variance += _rounding(self.dropped, recipe.dtype)

    def _score_rounding(self, *arrays):
        return sum(_rounding(values, self.recipe.score_type) for values in arrays)

    def _drop(self, values):
        scaled = values / self.recipe.keep_rate
        return np.where(self.kept, scaled, 0) if self.recipe.dropout == "where" else scaled * self.kept

    def _scores(self):
        recipe, q, k = self.recipe, self.q, self.k
        query_variance = _rounding(q, recipe.dtype) if recipe.scaling == "query" else 0
        self.unscaled, variance = _product(q, query_variance, k.mT)
        # A large score is a sum that grows steadily, and rounds at every step.
        variance = variance + _rounding(self.unscaled, F32) * recipe.head_size / 8
        if recipe.spelling == "gaussian dot":
            squares = _row_sum(q**2) + _row_sum(k**2).mT
            self.unscaled = 2 * self.unscaled - squares
            variance = 4 * variance + self._score_rounding(squares)
        elif recipe.spelling == "gaussian differences":
            self.unscaled = -((q[:, :, :, None] - k[:, :, None]) ** 2).sum(-1)
            variance = 4 * self._score_rounding(self.unscaled)
        scores = recipe.scale * self.unscaled
        variance = recipe.scale**2 * variance + 2 * self._score_rounding(scores)

        self.cap_slope, self.cap_variance = 1.0, 0.0
        if recipe.cap:
            ratio = np.tanh(scores / recipe.cap)
            self.cap_slope = 1 - ratio**2
            ratio_variance = variance * (self.cap_slope / recipe.cap) ** 2 + 2 * self._score_rounding(ratio)
            self.cap_variance = 4 * ratio**2 * ratio_variance
            scores, variance = recipe.cap * ratio, recipe.cap**2 * ratio_variance
        if recipe.bias or recipe.alibi:
            slopes = self.arrays.get("slopes", np.zeros(1))
            bias = self.arrays.get("bias", 0) - slopes[:, None, None] * self.distances
            scores = scores + bias
            variance = variance + self._score_rounding(bias, scores)
        return scores, variance

    def _hide(self, scores, variance):
        """An added fill absorbs a score as in the program, which decides what a keyless row gets."""
        recipe = self.recipe
        fill = rounded(scores + recipe.fill, recipe.score_type) if recipe.masking == "add" else recipe.fill
        return np.where(self.visible, scores, fill), np.where(self.visible, variance, 0)

    def _elementwise(self, scores, variance):
        if self.recipe.spelling == "sigmoid":
            scores = scores - round(math.log(self.recipe.keys))
            variance = variance + np.where(self.visible, self._score_rounding(scores), 0)
            weights = 1 / (1 + np.exp(-scores))
            self.weight_slope = weights * (1 - weights)
        else:
            weights = self.weight_slope = np.exp(scores)
        return weights, self.weight_slope**2 * variance + 2 * self._score_rounding(weights)

    def _softmax(self, scores, variance):
        recipe = self.recipe
        peak = scores.max(-1, keepdims=True)
        shift = np.where(np.isfinite(peak), peak, 0)
        exponentials = np.exp(scores - shift)
        self.totals = _row_sum(exponentials)
        self.shares = weights = exponentials / self.totals
        logsumexp = shift + np.log(self.totals)
        sees_keys = self.visible.any(-1, keepdims=True)
        self.logsumexp = np.where(sees_keys, logsumexp, rounded(logsumexp, recipe.score_type))
        if recipe.spelling == "logsumexp":
            # The fill absorbs the logarithm, so a keyless row's weights are ones and not shares.
            weights = np.exp(scores - self.logsumexp)
        elif recipe.spelling == "softmax where":
            weights = np.where(self.visible, weights, 0)

        shares = np.nan_to_num(self.shares)
        variance = variance + np.where(shares > 0, self._score_rounding(np.log(shares)), 0)
        self.logsumexp_variance = _row_sum(shares**2 * variance) + self._score_rounding(1.0)
        # A score's error moves the total too, so that the weight of a lone key is exact.
        relative = np.maximum(variance * (1 - 2 * shares) + self.logsumexp_variance, 0)
        if recipe.spelling == "logsumexp":
            relative += np.where(sees_keys, self._score_rounding(logsumexp), 0)
        return weights, weights**2 * relative + 2 * self._score_rounding(weights)

    def results(self):
        output, variance = _product(self.dropped, self.dropped_variance, self.v)
        results = {"output": (output * self.live_rows, variance * self.live_rows)}
        if self.recipe.returns_logsumexp:
            results["logsumexp"] = (self.logsumexp[..., 0], self.logsumexp_variance[..., 0])
        return results

    def _mean_variance(self, mean):
        """A quotient's gradient divides by the square of the total. In f16 that may overflow."""
        if self.recipe.score_type != F16 or self.recipe.spelling in ("logsumexp", "log_softmax"):
            return self._score_rounding(mean)
        relative = self._score_rounding(self.totals**-2) * self.totals**4
        return mean**2 * np.where(self.totals > 255, 1, relative)

    def _score_gradient(self, cotangent):
        """The gradient of the scores, each element's variance, and the error common to each row."""
        recipe, weights = self.recipe, self.weights
        pulled, variance = _product(cotangent, 0, self.v.mT)
        pulled = self._drop(pulled)
        variance = self._drop(self._drop(variance)) + _rounding(pulled, recipe.dtype)
        if recipe.spelling == "divide last":
            variance += _rounding(cotangent, recipe.dtype) @ self.v.mT**2
        if self.is_softmax:
            if recipe.spelling == "softmax where":
                pulled = np.where(self.visible, pulled, 0)
            variance = self.weight_variance * pulled**2 + weights**2 * variance
            mean = _row_sum(weights * pulled)
            if recipe.returns_logsumexp and recipe.spelling != "jax.nn":
                mean = mean - self.arrays["logsumexp_cotangent"][..., None]
            gradient = weights * pulled - self.shares * mean
            common = self.shares * np.sqrt(_row_sum(variance) + self._mean_variance(mean))
            variance = variance + self.weight_variance * mean**2
            if recipe.spelling == "by hand":
                # The peak's gradient is a sum that cancels, and the largest score gets its error.
                is_peak = self.shares >= 0.9 * self.shares.max(-1, keepdims=True)
                variance = variance + is_peak * (_row_sum(variance) + _row_sum(common) ** 2)
        else:
            gradient, common = self.weight_slope * pulled, np.zeros_like(pulled)
            variance = self.weight_variance * pulled**2 + self.weight_slope**2 * variance
        parts = gradient, variance + _rounding(gradient, recipe.dtype), common
        return parts if recipe.masking == "add" else [np.where(self.visible, part, 0) for part in parts]

    def gradients(self):
        recipe = self.recipe
        cotangent = self.arrays["cotangent"] * self.live_rows
        gradient, variance, common = self._score_gradient(cotangent)

        def weighted_sum(factor, axes):
            rows = _row_sum(variance * factor**2) + _row_sum(common * factor) ** 2
            return (gradient * factor).sum(axes), rows.sum(axes)

        results = {"slopes": weighted_sum(-self.distances, (0, 2, 3))}
        if recipe.bias:
            shape = self.arrays["bias"].shape
            results["bias"] = _sum_to(shape, gradient), _sum_to(shape, variance + common**2)
        variance = variance * self.cap_slope**2 + gradient**2 * self.cap_variance
        gradient, common = gradient * self.cap_slope, common * self.cap_slope
        results["scale"] = weighted_sum(self.unscaled, None)

        gradient, variance = recipe.scale * gradient, recipe.scale**2 * (variance + common**2)
        variance += _rounding(gradient, recipe.dtype)
        results["q"] = self._point_gradient(gradient, variance, self.q, self.k)
        results["k"] = self._sum_groups(*self._point_gradient(gradient.mT, variance.mT, self.k, self.q))
        results["v"] = self._sum_groups(*_product(self.dropped.mT, self.dropped_variance.mT, cotangent))
        return results

    def _point_gradient(self, gradient, variance, own, other):
        """The gradient of the queries or keys, from that of their unscaled scores."""
        total, total_variance = _product(gradient, variance, other)
        if self.recipe.spelling not in GAUSSIANS:
            return total, total_variance
        pull = _row_sum(gradient) * own
        total_variance += _row_sum(variance) * own**2
        total_variance += _rounding(total, self.recipe.dtype) + _rounding(pull, self.recipe.dtype)
        return 2 * (total - pull), 4 * total_variance

    def _sum_groups(self, values, variance):
        shape = (len(values), self.recipe.key_heads, -1, *values.shape[2:])
        variance = variance + _rounding(values, self.recipe.dtype)
        return values.reshape(shape).sum(2), variance.reshape(shape).sum(2)
