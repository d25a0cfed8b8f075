import mpmath
import numpy as np
import pytest

from codegen.math import power, simple_powers
from tests.support.lanewise import run_map


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent", simple_powers.formulas(power.sqrt))
def test_a_simple_power_is_nearly_exact_and_the_same_for_a_constant(exponent, dtype):
    limits = np.finfo(dtype)
    random = np.random.default_rng(0)
    edges = [0, 1, 4, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal]
    wide = 2.0 ** random.uniform(limits.minexp, limits.maxexp - 1, 200)
    x = np.concatenate([edges, np.negative(edges), wide, -wide[:9], random.uniform(0.5, 4, 300)]).astype(
        dtype
    )

    def with_constant(x):
        return power.power(x, x.builder.constant(exponent, x.type))

    got = run_map(with_constant, x)
    np.testing.assert_array_equal(got, run_map(power.power, x, np.full_like(x, exponent)))
    with np.errstate(all="ignore"):
        rounded = np.power(x, np.full_like(x, exponent))
    is_plain = np.isfinite(rounded) & (abs(rounded) >= limits.tiny)
    is_special = np.isinf(rounded) | (rounded == 0)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(rounded))
    assert got[is_special].tobytes() == rounded[is_special].tobytes()
    with mpmath.workprec(120):
        for base, result in zip(x[is_plain], got[is_plain], strict=True):
            error = abs(mpmath.mpf(float(result)) - mpmath.power(float(base), exponent))
            assert error <= (0.51 if 0.5 < base < 4 else 0.9) * float(np.spacing(abs(result)))
