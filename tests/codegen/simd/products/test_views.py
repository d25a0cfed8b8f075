"""Products whose operands and results are split, transposed and masked at random."""

import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cpu import TARGETS, check, whole_numbers

EPILOGUES = [
    lambda x: x + 1,
    lambda x: jnp.where(jnp.arange(x.shape[-1]) < 3, 1, x),
    lambda x: jnp.where(whole_numbers(*x.shape[:-1], 1) > 2, x, 0),
    lambda x: jnp.where(whole_numbers(*x.shape) > 3, x + 1, 0),
]


class View:
    """An array of some dimensions, stored with its axes split and in another order."""

    def __init__(self, dice, dimensions):
        self.dimensions = dimensions
        self.parts = []
        for size in dimensions:
            factor = dice.choice([x for x in range(1, size) if size % x == 0])
            self.parts += [factor, size // factor] if dice.random() < 0.5 else [size]
        self.order = list(range(len(self.parts)))
        for _ in range(dice.randrange(3)):
            first = dice.choice(self.order)
            second = min(first + dice.choice([1, 2]), len(self.order) - 1)
            self.order[first], self.order[second] = self.order[second], self.order[first]
        self.stored = [self.parts[axis] for axis in self.order]

    def read(self, stored):
        return stored.transpose(np.argsort(self.order)).reshape(self.dimensions)

    def write(self, array):
        return array.reshape(self.parts).transpose(self.order)


@pytest.mark.parametrize("seed", range(40))
def test_a_product_of_views(seed):
    dice = random.Random(seed)

    def sizes(count):
        return [dice.choice([2, 4, 6, 8, 12] if count > 1 else [2, 6, 16, 33, 40]) for _ in range(count)]

    batch, rows, columns = [2] * dice.randrange(2), sizes(dice.randrange(3)), sizes(dice.randint(1, 2))
    terms = dice.choice([sizes(1), sizes(2), [128], [160], [12, 16]])
    sides = rows + terms, terms + columns, rows + columns
    left, right, result = (View(dice, batch + dimensions) for dimensions in sides)
    dtype, sums = dice.choice([(np.float32, np.float32), (jnp.bfloat16, np.float32), (np.int8, np.int32)])
    epilogue = dice.choice(EPILOGUES)

    def function(x, w):
        contracting = range(len(batch + rows), len(left.dimensions)), range(len(batch), len(batch + terms))
        numbers = contracting, (range(len(batch)),) * 2
        product = lax.dot_general(abs(left.read(x)), right.read(w), numbers, preferred_element_type=sums)
        return result.write(epilogue(product))

    arguments = whole_numbers(*left.stored, dtype=dtype), whole_numbers(*right.stored, dtype=dtype, seed=1)
    check(function, *arguments, target=TARGETS[dice.choice(["host", "small caches"])])
