"""A product takes its rows and terms in the order of memory, even where that parts an axis's pieces."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.cpu import check, whole_numbers


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_rows_that_are_split_and_then_transposed(dtype):
    def function(x, w):
        return ((x * x) @ w + 1).reshape(4, 2, 12, 6).transpose(0, 2, 1, 3)

    check(function, whole_numbers(8, 12, 6, dtype=dtype), whole_numbers(6, 6, dtype=dtype))


def test_terms_that_are_split_and_then_transposed():
    def function(x, w):
        x, w = (y.transpose(0, 2, 1, 3).reshape(8, 12, 40) for y in (x, w))
        return jnp.einsum("abm,abn->mn", x, w * w)

    check(function, whole_numbers(4, 12, 2, 40), whole_numbers(4, 12, 2, 40, seed=1))
