"""Products that multiply their operands in place flush subnormals, and the work fused into them does not."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.cpu import HOST, check, execute, optimize
from tests.support.programs import module_of

TARGET = HOST if HOST.has_slow_subnormals or HOST.architecture != "x86_64" else replace(HOST, cpu="x86-64")
TINY, HUGE = np.float32(2.0**-140), np.float32(2.0**100)
PRODUCTS = {
    "thin across columns": ("mk,kn->mn", (2, 512), (512, 1024)),
    "thin along terms": ("mk,nk->mn", (2, 128), (96, 128)),
    "reduction": ("nk,nk->n", (40, 64), (40, 64)),
    "short reduction": ("kn,kn->n", (4, 600), (4, 600)),
    "split reduction": ("k,k->", (1 << 18,), (1 << 18,)),
}


def operands(name, left, right):
    return np.full(PRODUCTS[name][1], left), np.full(PRODUCTS[name][2], right)


@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("prologue", [lambda x: x, lambda x: x + x], ids=["plain", "computed"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_only_the_highest_precision_keeps_them(name, prologue, precision):
    def function(a, b, c, d):
        return [
            jnp.einsum(PRODUCTS[name][0], x, prologue(y), precision=precision) for x, y in ((a, b), (c, d))
        ]

    arguments = *operands(name, TINY, HUGE), *operands(name, HUGE, TINY)
    for result in execute(optimize(module_of(function, *arguments), TARGET), arguments, TARGET):
        assert np.all((result != 0) == (precision == "highest" or not TARGET.has_slow_subnormals))


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_prologue_stays_exact(name):
    def function(x, y):
        return jnp.einsum(PRODUCTS[name][0], x * HUGE, y * HUGE)

    check(function, *operands(name, TINY, TINY), target=TARGET)


@pytest.mark.parametrize("name", PRODUCTS)
def test_an_epilogue_stays_exact(name):
    def function(x, y):
        return jnp.einsum(PRODUCTS[name][0], x, y) * TINY

    check(function, *operands(name, np.float32(2.0**-10), np.float32(1)), target=TARGET)
