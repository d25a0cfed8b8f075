import jax.numpy as jnp
import numpy as np
import pytest

from codegen.targets.costs import CPU_COSTS
from codegen.tensor.analysis import Body
from tests.support.cpu import check, kernels_of, whole_numbers
from xla_backend.lowering.fusion import FusionLowering


def _frames(hop, count, size):
    return lambda x: x[hop * jnp.arange(count)[:, None] + jnp.arange(size)]


@pytest.mark.parametrize(
    ("function", "is_affine"),
    [
        (_frames(7, 20, 33), True),
        (lambda x: x[199 - 2 * jnp.arange(90)], True),
        (lambda x: x[-1 - jnp.arange(90)], True),
        (lambda x: x.reshape(20, 10)[jnp.arange(10), jnp.arange(10)], True),
        (_frames(10, 20, 33), False),
        (lambda x: x[(7 * jnp.arange(20, dtype=np.int8)).astype(np.int32)], False),
        (lambda x: x[jnp.arange(90) - 3], False),
        (lambda x: x[jnp.arange(12) * jnp.arange(12)], False),
    ],
    ids=["frames", "backwards", "negative", "diagonal", "clamped", "overflowing", "wrapped", "squares"],
)
def test_a_gather_by_iotas_computes_no_index_where_that_is_safe(function, is_affine):
    optimized = check(function, whole_numbers(200) + np.arange(200, dtype=np.float32))
    problem = FusionLowering(kernels_of(optimized.entry)[-1], CPU_COSTS.passes).problem
    assert all(not offset.sources() for _, offset in Body(problem.stores).reads({})) == is_affine
