import jax
import numpy as np
import pytest
from jax.lax import linalg


@pytest.mark.parametrize(("count", "size"), [(0, 2), (3, 3), (5, 9), (16, 16), (17, 20)])
def test_swaps_become_their_permutation(count, size):
    swaps = np.random.default_rng(count).integers(0, size, (2, 4, count), np.int32)
    expected = np.tile(np.arange(size), (2, 4, 1))
    for matrix in np.ndindex(2, 4):
        for top, pivot in enumerate(swaps[matrix]):
            expected[matrix][[top, pivot]] = expected[matrix][[pivot, top]]
    permute = jax.jit(lambda swaps: linalg.lu_pivots_to_permutation(swaps, size))
    ours = jax.device_put(swaps, jax.devices("xb_cpu")[0])
    np.testing.assert_array_equal(permute(ours), expected)
    assert ("stablehlo.while" in permute.lower(ours).as_text()) == (count > 16)
