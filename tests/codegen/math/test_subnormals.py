"""The ways around slow subnormals give the bits of the plain instructions."""

import operator

import numpy as np
import pytest

from codegen.ir import F32, I64, POINTER, Builder, KernelModule
from codegen.math import exponential, power, primitives, subnormals
from tests.support.accuracy import any_floats
from tests.support.lanewise import HOST, TARGETS, assert_same_bits, run_map

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def _exponents(dtype):
    """Arguments of exp, most of them near where it becomes subnormal, zero or infinite."""
    random = np.random.default_rng(0)
    limits = np.finfo(dtype)
    edges = np.log([limits.smallest_subnormal, limits.smallest_normal, limits.max]).astype(dtype)
    neighbours = edges[:, None] + np.spacing(edges)[:, None] * np.arange(-200, 200)
    parts = [
        neighbours.ravel(),
        random.uniform(edges[0] - 3, edges[1] + 3, 20_000),
        random.uniform(3 * edges[0], 1.1 * edges[2], 10_000),
        any_floats(random, dtype, 10_000),
        [0, -0.0, np.inf, -np.inf, np.nan, -np.nan],
    ]
    return np.concatenate(parts).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("function", [exponential.exp, power.power])
def test_scaling_rounds_as_a_multiplication_does(function, target, dtype, monkeypatch):
    x = _exponents(dtype)
    operands = [x] if function is exponential.exp else [np.full_like(x, np.e), x]
    results = []
    for is_slow in (False, True):
        monkeypatch.setattr(primitives, "_meets_slow_subnormals", lambda _, is_slow=is_slow: is_slow)
        results.append(run_map(function, *operands, target=target))
    assert ((results[0] > 0) & (results[0] < np.finfo(dtype).smallest_normal)).sum() > 10_000
    assert_same_bits(*results, x)


@pytest.mark.parametrize("lanes", [1, 5, 2 * HOST.lanes(4)])
@pytest.mark.parametrize(("op", "plain"), [("multiply", operator.mul), ("divide", operator.truediv)])
def test_products_and_quotients_round_once(op, plain, lanes):
    random = np.random.default_rng(lanes)
    count = 20_000
    few_steps = random.integers(0, 200, count, np.uint32).view(np.float32)
    tiny = random.integers(0, 40 << 23, count, np.uint32).view(np.float32)
    x = np.concatenate([few_steps, -tiny, tiny, any_floats(random, np.float32, count)])
    gives_ties = random.choice(np.float32([0.25, 0.5, 1.5, 2, 6, 12, 0, -0.0, np.inf, np.nan]), count)
    modest = np.float32(2) ** random.uniform(-40, 40, count).astype(np.float32)
    y = np.concatenate([gives_ties, modest, any_floats(random, np.float32, 2 * count)])
    result = run_map(lambda *operands: subnormals.apply_to_tiny(op, operands, [0]), x, y, lanes=lanes)
    assert_same_bits(result, plain(x, y), x, y)


def test_roots_round_once():
    x = np.random.default_rng(0).integers(0, 40 << 23, 50_000, np.uint32).view(np.float32)
    assert_same_bits(run_map(lambda x: subnormals.apply_to_tiny("sqrt", [x], [0]), x), np.sqrt(x), x)


def test_only_tiny_numbers_other_than_zero_take_the_long_way():
    x = np.float32([0, -0.0, 1e-45, -1e-45, 1e-38, -1e-30, 1e-28, -1e-28, 1, -3e38, np.inf, np.nan])
    assert run_map(subnormals._is_tiny, x, result_dtype=bool).tolist() == [0, 0, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0]


def test_an_invariant_product_leaves_its_loop():
    builder = Builder(KernelModule(HOST), "f", [POINTER, I64])
    data, count = builder.parameters
    x = builder.load(F32, data)
    with builder.loop(0, count):
        assert subnormals.apply_to_tiny("multiply", [x, x], [0]).block is builder.root
