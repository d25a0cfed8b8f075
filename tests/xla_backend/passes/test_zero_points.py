"""Zero points leave integer products, whose factors then stay bytes, and no bit changes."""

import random

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.cpu import check
from tests.support.narrow_products import values

X = values(random.Random(0), (2, 19, 33), np.uint8)
W = values(random.Random(1), (33, 2, 21), np.int8)


def product(x, w):
    return jnp.einsum("bmk,kbn->bmn", x, w)


def wide(codes):
    return jnp.asarray(codes).astype(np.int32)


def factor_bits(module):
    (dot,) = (x for x in module.entry.walk() if x.opcode == "dot_general")
    return max(operand.element_type.bits for operand in dot.operands)


CASES = {
    "left": lambda x, w, z: product(wide(x) - 131, wide(w)),
    "right": lambda x, w, z: product(wide(x), z[0] + wide(w)),
    "both": lambda x, w, z: product(wide(x) - z[0], wide(w) - z[1]),
    "by row and by column": lambda x, w, z: product(wide(x) - z[:19, None], wide(w) + z[:21]),
    "constant weights": lambda x, w, z: product(wide(x[:, :3]) - z[0], wide(W) - 7),
}
POINTS = np.random.default_rng(0).integers(-(2**31), 2**31, 33, np.int32)


@pytest.mark.parametrize("name", CASES)
def test_factors_stay_narrow(name):
    assert factor_bits(check(CASES[name], X, W, POINTS)) <= 16


@pytest.mark.parametrize(
    "function",
    [lambda x, w, z: product(wide(x) - z, wide(w)), lambda x, w, z: product(z[0] - wide(x), wide(w))],
    ids=["an offset for each term", "negated bytes"],
)
def test_other_forms_are_left(function):
    assert factor_bits(check(function, X, W, POINTS)) == 32
