"""Random graphs over pairs keep their exact values, however their axes are split, merged and moved."""

import itertools
import math
import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.costs import folding_all_pairs
from tests.support.cpu import HOST, execute, optimize, whole_numbers
from tests.support.programs import module_of, run
from xla_backend.passes.call_inliner import CallInliner
from xla_backend.passes.pairwise import PairwiseFusion

TARGET = folding_all_pairs(HOST, pair_block=16)


class _Program:
    """Builds a graph from a seed. Every array is a slice of one argument, and all sums are exact."""

    def __init__(self, seed, numbers):
        self.dice = random.Random(seed)
        self.numbers = numbers

    def array(self, shape):
        start = self.dice.randrange(1000)
        return self.numbers[start : start + math.prod(shape)].reshape(shape)

    def shuffled(self, items):
        return self.dice.sample(list(items), len(items))

    def product(self, batch, rows, columns):
        """One with the axes in that order, from operands that have theirs in any."""
        depth = self.dice.choice([[3], [2, 2], [1, 5]])
        sizes = dict(enumerate([*batch, *rows, *columns, *depth]))
        ends = np.cumsum([0, len(batch), len(rows), len(columns), len(depth)])
        b, r, c, d = (list(range(*pair)) for pair in itertools.pairwise(ends))
        left, right = self.shuffled([self.shuffled(b + r + d), self.shuffled(b + c + d)])
        operands = [self.array([sizes[axis] for axis in axes]) for axes in (left, right)]
        return jnp.einsum(operands[0], left, operands[1], right, b + r + c)

    def beside(self, x):
        """Something to combine with an array: an index, or another array along some of its axes."""
        if self.dice.random() < 0.3:
            return lax.broadcasted_iota(np.float32, x.shape, self.dice.randrange(x.ndim)) % 5
        return self.array([self.dice.choice([1, size]) for size in x.shape])

    def reshaped(self, x):
        axis, shape = self.dice.randrange(x.ndim), list(x.shape)
        if self.dice.random() < 0.5 and x.ndim > 2:
            shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
        else:
            factor = self.dice.choice([n for n in (1, 2, 3, 4) if shape[axis] % n == 0])
            shape[axis : axis + 1] = self.shuffled([factor, shape[axis] // factor])
        return x.reshape(shape)

    def step(self, x):
        steps = [
            self.reshaped,
            lambda x: x.transpose(self.shuffled(range(x.ndim))),
            lambda x: x + self.beside(x),
            lambda x: jnp.maximum(x, self.beside(x)),
            lambda x: jnp.where(self.beside(x) > self.beside(x), x, 0),
            lambda x: jnp.clip(x - x.max(self.long_axes(x), keepdims=True), -4, 4),
        ]
        return self.dice.choice(steps)(x)

    def long_axes(self, x):
        """One of the two longest axes, and perhaps some others."""
        first = self.dice.choice(np.argsort(x.shape)[-2:].tolist())
        return tuple(axis for axis in range(x.ndim) if axis == first or self.dice.random() < 0.15)

    def fold(self, x):
        folded = self.long_axes(x)
        if self.dice.random() < 0.5:
            join = self.dice.choice([lax.add, lax.max])
            return lax.reduce(x, np.float32(self.dice.choice([0, 7])), join, folded)
        short = [axis for axis in range(x.ndim) if axis not in folded and x.shape[axis] < 5]
        batch = [axis for axis in short if self.dice.random() < 0.6]
        sizes = dict(enumerate([*x.shape, *self.dice.choice([[], [1], [5], [2, 3]])]))
        axes = self.shuffled([*folded, *batch, *range(x.ndim, len(sizes))])
        pairs = self.shuffled([(x, range(x.ndim)), (self.array([sizes[axis] for axis in axes]), axes)])
        numbers = [[[list(own).index(axis) for axis in role] for _, own in pairs] for role in (folded, batch)]
        return lax.dot_general(pairs[0][0], pairs[1][0], numbers)

    def results(self):
        batch = self.dice.choice([[], [2], [3, 1], [2, 2]])
        rows, columns = (self.dice.choice([[36], [2, 18], [40, 1], [33]]) for _ in range(2))
        x = self.product(batch, rows, columns)
        if self.dice.random() < 0.3:
            x -= self.product(batch, rows, columns)
        results = []
        for _ in range(self.dice.randint(1, 6)):
            x = self.step(x)
            results += [self.fold(x)] if self.dice.random() < 0.2 else []
        return [*results, self.fold(x)]


def check_seed(seed, compiles):
    """Returns whether anything was folded."""
    numbers = whole_numbers(100_000)
    module = module_of(lambda x: _Program(seed, x).results(), numbers)
    expected = run(module, numbers)
    folded = PairwiseFusion(TARGET.costs.passes, is_for_grid=seed % 3 == 2).run(CallInliner().run(module))
    results = execute(optimize(module, TARGET), [numbers], TARGET) if compiles else run(folded, numbers)
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True, err_msg=f"seed {seed}")
    return any(x.opcode == "pairwise_fold" for x in folded.entry.walk())


@pytest.mark.parametrize("seeds, compiles", [(range(40), False), (range(40, 50), True)])
def test_random_graphs(seeds, compiles):
    assert sum(check_seed(seed, compiles) for seed in seeds) > len(seeds) // 3
