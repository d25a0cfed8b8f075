"""`fma` rounds once: in the evaluator, as an instruction, and where it is emulated."""

import math
from fractions import Fraction

import jax
import ml_dtypes
import numpy as np
import pytest

import xla_backend as xb
from tests.support.lanewise import HOST, PLAIN, assert_same_bits, run_map
from transfer.element_type import BF16, F8E4M3, F8E5M2, F16, F32, F64
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator import evaluate
from xla_backend.lowering.elementwise import lower_elementwise

TYPES = [F8E4M3, F8E5M2, BF16, F16, F32, F64]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def hard_operands(element_type, count, seed=0):
    """Ties, cancellations, overflows and subnormal results, and then all triples of special values."""
    random, dtype = np.random.default_rng(seed), element_type.dtype
    info = ml_dtypes.finfo(dtype)

    def numbers(exponents):
        digits = random.choice([2, info.nmant // 2 + 1, info.nmant], count)
        mantissas = np.ldexp(np.round(np.ldexp(random.uniform(-2, 2, count), digits)), -digits)
        return np.ldexp(mantissas, exponents).astype(dtype)

    scales = [0, 0, info.minexp, info.minexp - 9, info.minexp - info.nmant, info.maxexp, 2 * info.minexp]
    scale = random.choice(scales, count)
    share = scale // 2 + random.integers(info.minexp, info.maxexp, count) // 2
    a, b = numbers(share), numbers(scale - share)
    c = numbers(scale + random.choice([0, -1, -info.nmant, -3 * info.nmant, info.nmant, 130, -130], count))
    c = np.where(random.random(count) < 0.2, -a * b, c)
    special = np.array([0, 1, 1.5, info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan], dtype)
    triples = np.meshgrid(*[np.concatenate([special, -special])] * 3)
    return [np.concatenate([x, grid.ravel()]) for x, grid in zip((a, b, c), triples, strict=True)]


def rounded_once(a, b, c, info):
    if not (math.isfinite(a) and math.isfinite(b) and a and b):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = abs(round(exact / unit) * unit)
    return (math.inf if rounded > Fraction(float(info.max)) else float(rounded)) * (-1 if exact < 0 else 1)


def evaluated(operands):
    computation = ops.trace(lambda *x: ops.elementwise("fma", *x), map(Shape.of, operands))
    return evaluate(computation, operands)[0]


def compiled(element_type, operands, **options):
    op = ops.elementwise("fma", *[ops.parameter(Shape(element_type))] * 3)
    return run_map(lambda *values: lower_elementwise(op, values), *operands, **options)


@pytest.mark.parametrize("element_type", TYPES, ids=str)
def test_the_evaluator_agrees_with_rational_arithmetic(element_type):
    operands, info = hard_operands(element_type, 3000), ml_dtypes.finfo(element_type.dtype)
    expected = [rounded_once(*map(float, triple), info) for triple in zip(*operands, strict=True)]
    assert_same_bits(evaluated(operands), np.array(expected).astype(element_type.dtype), *operands)


@pytest.mark.parametrize("element_type", TYPES, ids=str)
def test_kernels_agree_with_the_evaluator(element_type):
    operands = hard_operands(element_type, 20_000)
    expected = evaluated(operands)
    for target, lanes in ((HOST, 8), (PLAIN, 1), (PLAIN, 3)):
        assert_same_bits(compiled(element_type, operands, target=target, lanes=lanes), expected, *operands)


if hasattr(jax.lax, "fma"):

    @pytest.mark.parametrize("name", ["fma", "fmuladd"])
    def test_jax_gets_one_rounding(name):
        x = np.full(37, 1 + 2.0**-20, np.float32)
        operands = [x, x, -x * x]
        result = xb.compile(lambda *x: getattr(jax.lax, name)(*x), *operands)(*operands)
        np.testing.assert_array_equal(result, np.full_like(x, 2.0**-40))
