"""Powers whose exponents are small multiples of one half, as in distances and forces, without a logarithm.

Each formula carries its rounding errors along, and so is within about half an ulp, as the general one is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from codegen.ir import BOOL, Value
from codegen.math.primitives import by_width, exact_product, multiply_add, product_residual, to_bits

Formula = Callable[[Value], tuple[Value, Value]]
"""Gives the power, and where that is right."""


def _everywhere(power: Value) -> tuple[Value, Value]:
    return power, power.builder.constant(True, BOOL)


def _is_moderate(x: Value, exponent: float) -> Value:
    """Whether x is positive, and its power so far from the limits that the errors are normal numbers too."""
    limit = 2.0 ** math.floor(by_width(x, 76, 900) / max(abs(exponent), 1))
    return (x > 1 / limit) & (x < limit)


def _raised(base: Value, error: Value | None, count: int) -> Value:
    """`(base * (1 + error)) ** count`, for a count up to three and a tiny error."""
    if count == 1:
        assert error is not None
        return multiply_add(base, error, base)
    high, low = exact_product(base, base)
    if count == 3:
        high, rest = exact_product(high, base)
        low = multiply_add(low, base, rest)
    return high + (low if error is None else multiply_add(high * count, error, low))


def _three_halves(x: Value, root: Value) -> tuple[Value, Value]:
    # The root falls short by its residual over twice itself, and x over the root is the root again.
    high, low = exact_product(x, root)
    return high + multiply_add(product_residual(root, root, x), root * -0.5, low), _is_moderate(
        x, 1.5
    ) | x.eq(0)


def _inverse_root(count: int, x: Value, root: Value) -> tuple[Value, Value]:
    inverse = 1 / root
    excess = product_residual(root, root, x) * (inverse * inverse * 0.5)
    error = excess - product_residual(inverse, root, 1)
    return _raised(inverse, error, count), _is_moderate(x, count / 2)


def _inverse_square(x: Value) -> tuple[Value, Value]:
    inverse = 1 / x
    return _raised(inverse, -product_residual(inverse, x, 1), 2), _is_moderate(abs(x), 2)


def formulas(sqrt: Callable[[Value], Value]) -> dict[float, Formula]:
    """By exponent."""

    def of_root(formula: Callable[[Value, Value], tuple[Value, Value]]) -> Formula:
        return lambda x: formula(x, sqrt(x))

    return {
        -2: _inverse_square,
        -1.5: of_root(functools.partial(_inverse_root, 3)),
        -1: lambda x: _everywhere(1 / x),
        -0.5: of_root(functools.partial(_inverse_root, 1)),
        0.5: lambda x: (abs(sqrt(x)), x >= 0),
        1.5: of_root(_three_halves),
        2: lambda x: _everywhere(x * x),
        3: lambda x: (_raised(x, None, 3), _is_moderate(abs(x), 3) | to_bits(x).eq(0)),
    }
