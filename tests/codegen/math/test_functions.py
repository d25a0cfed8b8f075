import mpmath
import numpy as np
import pytest

from codegen.math import power, rounding
from tests.support.accuracy import FUNCTIONS, any_floats, arguments, reference, ulp_errors
from tests.support.lanewise import HOST, TARGETS, assert_same_bits, run_map

each_type = pytest.mark.parametrize("dtype", [np.float32, np.float64])
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EXACT = {
    "logistic": lambda x: 1 / (1 + mpmath.exp(-x)),
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "pow": mpmath.power,
}


def assert_within_two_ulps(name, operands, *targets):
    dtype, exact = operands[0].dtype, reference(name, *operands)
    # Where long double is just double, the reference may itself be an ulp off.
    bound = 3 if np.finfo(exact.dtype).nmant == np.finfo(dtype).nmant else 2
    for target in targets:
        errors = ulp_errors(run_map(FUNCTIONS[name][0], *operands, target=target), exact)
        assert errors.max() <= bound, [operand[errors.argmax()] for operand in operands]


@each_type
@pytest.mark.parametrize("name", FUNCTIONS)
def test_errors_are_within_two_ulps(name, dtype):
    assert_within_two_ulps(name, arguments(name, dtype, 30_000), *TARGETS.values())


@each_type
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_of_every_exponent(name, dtype):
    random = np.random.default_rng(1)
    exponents = np.concatenate(
        [random.uniform(11, np.finfo(dtype).maxexp, 20_000), random.uniform(16, 23, 20_000)]
    )
    angles = (random.choice([-1, 1], len(exponents)) * 2**exponents).astype(dtype)
    assert_within_two_ulps(name, [angles], *TARGETS.values())


def test_a_sine_and_a_cosine_of_one_angle_agree_with_each_alone():
    (x,) = arguments("sin", np.float32, 6000)
    functions = [FUNCTIONS[name][0] for name in ("sin", "cos")]
    together = run_map(lambda x: functions[0](x) - functions[1](x), x, lanes=HOST.lanes(4))
    assert_same_bits(together, np.subtract(*(run_map(function, x, lanes=1) for function in functions)), x)


@each_type
@each_target
def test_pow_where_its_logarithm_is_weakest(dtype, target):
    random = np.random.default_rng(0)
    x = (random.choice([0.5**0.5, 0.75, 2**0.5, 1.5], 100_000) * random.uniform(0.98, 1.01, 100_000)).astype(
        dtype
    )
    y = (random.uniform(0.9, 0.99, len(x)) * np.finfo(dtype).maxexp / np.log2(x)).astype(dtype)
    assert_within_two_ulps("pow", [x, y], target)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_doubles_agree_with_mpmath(name):
    operands = [np.abs(operand[-400:]) for operand in arguments(name, np.float64, 600)]
    actual = run_map(FUNCTIONS[name][0], *operands)
    function = EXACT.get(name) or getattr(mpmath, name)
    checked = np.flatnonzero(np.isfinite(actual) & (actual != 0) & np.isfinite(operands).all(axis=0))
    assert len(checked) > 100
    with mpmath.workprec(120):
        for i in checked:
            exact = function(*(mpmath.mpf(operand[i]) for operand in operands))
            assert abs(actual[i] - exact) <= 2 * np.spacing(abs(float(exact)))


@each_type
@pytest.mark.parametrize("name", [*FUNCTIONS, "fmod"])
def test_bits_depend_on_neither_lane_count_nor_neighbours(name, dtype):
    function = rounding.fmod if name == "fmod" else FUNCTIONS[name][0]
    operands = arguments("atan2" if name == "fmod" else name, dtype, 6000)
    order = np.random.default_rng(0).permutation(len(operands[0]))
    expected = run_map(function, *operands, lanes=1)[order]
    operands = [operand[order] for operand in operands]
    for lanes in (3, 2 * HOST.lanes(4)):
        assert_same_bits(run_map(function, *operands, lanes=lanes), expected, *operands)


@each_type
@each_target
def test_rounding(dtype, target):
    (x,) = arguments("round", dtype, 6000)
    x = np.concatenate([x, np.arange(-9, 9, 0.25, dtype)])
    away = np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))
    for function, expected in [
        (rounding.floor, np.floor(x)),
        (rounding.ceil, np.ceil(x)),
        (rounding.truncate, np.trunc(x)),
        (rounding.round_nearest_even, np.rint(x)),
        (rounding.round_half_away, away),
    ]:
        assert_same_bits(run_map(function, x, target=target), expected, x)


@each_type
@each_target
def test_fmod_is_exact(dtype, target):
    random = np.random.default_rng(0)
    divisors = any_floats(random, dtype, 30_000)
    multiples = divisors * np.floor(2 ** random.uniform(0, 56, len(divisors))).astype(dtype)
    x, y = arguments("atan2", dtype, 30_000)
    x = np.concatenate([x, multiples, np.nextafter(multiples, 0)])
    y = np.concatenate([y, divisors, divisors])
    assert_same_bits(run_map(rounding.fmod, x, y, target=target), np.fmod(x, y), x, y)


@each_type
@each_target
def test_representable_powers_and_roots_are_exact(dtype, target):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 3000) for y in range(54) if abs(x**y) <= limit]
    x, y, expected = np.array(cases, dtype).T.copy()
    assert_same_bits(run_map(power.power, x, y, target=target), expected, x, y)
    assert_same_bits(run_map(power.cbrt, expected[y == 3], target=target), x[y == 3])
