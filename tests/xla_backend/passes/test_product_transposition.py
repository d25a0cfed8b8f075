"""A weight's gradient is made in the order in which it is wanted."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.cpu import whole_numbers
from tests.support.programs import module_of, run
from xla_backend.passes.product_transposition import ProductTransposition

X, Y = whole_numbers(3, 4, 5, 2), whole_numbers(3, 4, 6)


def summed(x, y):
    return lax.dot_general(x, y, (((0, 1), (0, 1)), ((), ())))


def batched(x, y):
    return lax.dot_general(x, y, (((1,), (1,)), ((0,), (0,))))


@pytest.mark.parametrize(
    ("transposes", "function"),
    [
        (0, lambda x, y: summed(x, y).transpose(2, 0, 1)),
        (0, lambda x, y: summed(x, y).astype(jnp.bfloat16).transpose(2, 0, 1)),
        (0, lambda x, y: batched(x, y).transpose(0, 3, 1, 2)),
        (1, lambda x, y: summed(x, y).transpose(2, 1, 0)),
        (1, lambda x, y: batched(x, y).transpose(3, 0, 1, 2)),
        (1, lambda x, y: (z := summed(x, y), z.transpose(2, 0, 1))),
        (1, lambda x, y: (y[0] @ y[1].reshape(6, 4)).T),
    ],
)
def test_operands_are_exchanged(transposes, function):
    module = module_of(function, X, Y)
    exchanged = ProductTransposition().run(module)
    assert sum(x.opcode == "transpose" for x in exchanged.entry.walk()) == transposes
    for actual, expected in zip(run(exchanged, X, Y), run(module, X, Y), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
