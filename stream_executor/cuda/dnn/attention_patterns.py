"""Operands of any size whose attention, and its gradient, are known without computing them.

Each tensor is an outer product, as in `patterns`. All heads have the same scores, and keys are of two kinds.
So a query's sums follow from how many of each kind it sees, and a key's from running sums over the queries.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from stream_executor.cuda.dnn.patterns import Pattern, Vector
from stream_executor.dnn import Operation

_KEYS, _VALUES, _BIASES = np.array([[-1, 1], [0, 1], [0.125, 0.375]])
"""By the kind of key. With these, no sum cancels."""
_RUN = 100
"""The share of each kind changes after so many keys."""
_SCORE_SIZE, _GRADIENT_SIZE = 0.5, 32.0
"""Roughly those of the products over pairs. They suit a float16."""
_MOST_HALVINGS = 10
_ONE = np.ones(1)


def _range_sums(terms: Vector, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> Vector:
    """The sums of some ranges of rows."""
    running = np.cumsum(np.pad(terms, ((1, 0), (0, 0))), axis=0)
    return running[stops] - running[starts]


class _Drawer:
    """Draws the operands' vectors, and works out those of the results."""

    def __init__(self, operation: Operation) -> None:
        assert operation.attention
        self._attention = operation.attention
        self._tensors = operation.tensors
        self._random = np.random.default_rng(0)
        self._batch, self._heads, self._queries, _ = self._tensors["q"].dimensions
        _, self._key_heads, self._keys, _ = self._tensors["k"].dimensions
        self._members = self._heads // self._key_heads
        shares = np.repeat(self._random.uniform(0.25, 0.75, self._keys // _RUN + 1), _RUN)[: self._keys]
        self._kinds = (self._random.random(self._keys) < shares).astype(np.int64)
        self._starts, self._stops = self._seen_keys()

    def _seen_keys(self) -> list[NDArray[np.int64]]:
        """The range of each query."""
        mask, window = self._attention.mask, self._attention.window
        shift = {"none": self._keys, "causal": 0, "causal_bottom_right": self._keys - self._queries}[mask]
        stops = np.arange(self._queries) + shift + 1
        starts = stops - window if window else np.zeros_like(stops)
        return [np.clip(x, 0, self._keys) for x in (starts, stops)]

    def _draw(self, size: int, *choices: float) -> Vector:
        return self._random.choice(np.array(choices, np.float64), size)

    def _factors(self, name: str, scale: float, size: float) -> tuple[Vector, Vector]:
        """Two vectors along a tensor's last dimension, whose scaled product has about that size."""
        length = self._tensors[name].dimensions[-1]
        second = self._draw(length, -3, -2, -1, 1, 2, 3)
        first = self._draw(length, 1, 2, 3) * np.sign(second)
        halvings = math.frexp(scale * (first @ second) / size)[1]
        return np.ldexp(first, -np.clip(halvings, -_MOST_HALVINGS, _MOST_HALVINGS)), second

    def _bias(self, of_queries: Vector) -> tuple[list[Vector], Vector]:
        """Its vectors, and its value for each query and kind of key. It may leave one query blind."""
        *heads, queries, keys = self._tensors["bias"].dimensions
        rows = np.where(np.arange(queries) == queries // 2, -np.inf, of_queries) if queries > 1 else _ONE
        by_kind = _BIASES if keys > 1 else _ONE
        columns = by_kind[self._kinds] if keys > 1 else _ONE
        return [*map(np.ones, heads), rows, columns], np.outer(rows, by_kind)

    def _over_queries(self, terms: Vector) -> Vector:
        """For each key, the sum over the queries that see it of a term for each query and kind of key."""
        keys = np.arange(self._keys)
        ends = (np.searchsorted(x, keys, side="right") for x in (self._stops, self._starts))
        return _range_sums(terms, *ends)[keys, self._kinds]

    def _over_members(self, of_heads: Vector) -> Vector:
        return of_heads.reshape(-1, self._members).sum(1)

    def pattern(self) -> Pattern:
        scale = self._attention.scale
        k_batch, k_heads, v_batch, v_heads = (
            self._draw(x, -2, -1, 1, 2) for x in (self._batch, self._key_heads) * 2
        )
        q_depth, k_depth = self._factors("q", scale, _SCORE_SIZE)
        do_width, v_width = self._factors("v", 1, _GRADIENT_SIZE)
        q_rows, do_rows = (self._draw(self._queries, 1, 2, 3) for _ in range(2))
        do_batch, do_heads = (self._draw(x, 1, 2) for x in (self._batch, self._heads))
        q_heads, o_heads = (np.repeat(x, self._members) for x in (1 / k_heads, v_heads))
        bias, added = self._bias(q_rows) if "bias" in self._tensors else ([], np.zeros(1))

        # These have a row for each query, and a column for each kind of key.
        counts = _range_sums(np.eye(2)[self._kinds], self._starts, self._stops)
        scores = np.where(counts > 0, scale * (q_depth @ k_depth) * np.outer(q_rows, _KEYS) + added, -np.inf)
        peaks = scores.max(1)
        weights = np.exp(scores - np.nan_to_num(peaks, neginf=0)[:, None])
        masses = (counts * weights).sum(1)
        shares = weights / np.maximum(masses, 1)[:, None]
        o_rows = (counts * shares) @ _VALUES
        d_scores = scale * (do_width @ v_width) * shares * do_rows[:, None] * (_VALUES - o_rows[:, None])

        d_batch, d_heads = do_batch * v_batch, do_heads * o_heads
        dk_rows, dv_rows = map(self._over_queries, (d_scores * q_rows[:, None], shares * do_rows[:, None]))
        of_queries = {"statistics": peaks + np.log(np.maximum(masses, 1)), "peaks": peaks, "masses": masses}
        return {
            "q": [1 / k_batch, q_heads, q_rows, q_depth],
            "k": [k_batch, k_heads, _KEYS[self._kinds], k_depth],
            "v": [v_batch, v_heads, _VALUES[self._kinds], v_width],
            "bias": bias,
            "o": [v_batch, o_heads, o_rows, v_width],
            **{name: [np.ones(self._batch), np.ones(self._heads), x, _ONE] for name, x in of_queries.items()},
            "do": [do_batch, do_heads, do_rows, do_width],
            "dq": [d_batch * k_batch, d_heads / q_heads, (counts * d_scores) @ _KEYS, k_depth],
            "dk": [d_batch / k_batch, self._over_members(d_heads * q_heads), dk_rows, q_depth],
            "dv": [do_batch, self._over_members(do_heads), dv_rows, do_width],
        }


def draw_attention(operation: Operation) -> Pattern:
    """The vectors of each of its tensors. It has no lengths."""
    pattern = _Drawer(operation).pattern()
    return {name: pattern[name] for name in operation.tensors}
