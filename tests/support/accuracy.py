"""References and arguments for measuring the math functions in ulps."""

import math

import mpmath
import numpy as np

from codegen.math import exponential, logarithm, power, trigonometric


def _erf(x):
    if x.dtype == np.float64:
        import scipy.special

        return scipy.special.erf(x)
    # The series of positive terms, erf(x) = 2/sqrt(pi) exp(-x^2) sum(x (2x^2)^n / (2n+1)!!).
    x = np.clip(x, -6.5, 6.5)
    total = np.ones_like(x)
    for n in range(150, 0, -1):
        total = 1 + total * (2 * x * x) / (2 * n + 1)
    return x * total * np.exp(-x * x) / np.sqrt(np.arctan(x.dtype.type(1)))


FUNCTIONS = {
    "exp": (exponential.exp, np.exp),
    "expm1": (exponential.expm1, np.expm1),
    "log": (logarithm.log, np.log),
    "log1p": (logarithm.log1p, np.log1p),
    "logistic": (exponential.logistic, lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))),
    "tanh": (exponential.tanh, np.tanh),
    "erf": (exponential.erf, _erf),
    "sin": (trigonometric.sin, np.sin),
    "cos": (trigonometric.cos, np.cos),
    "tan": (trigonometric.tan, np.tan),
    "atan2": (trigonometric.atan2, np.arctan2),
    "pow": (power.power, np.power),
    "cbrt": (power.cbrt, np.cbrt),
    "rsqrt": (power.rsqrt, lambda x: 1 / np.sqrt(x)),
}
"""Ours, and a reference that is evaluated in a wider type."""

BINARY = ("atan2", "pow")


def reference(name, *arrays):
    wider = np.float64 if arrays[0].dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        return FUNCTIONS[name][1](*(array.astype(wider) for array in arrays))


def ulp_errors(actual, exact):
    """Distances in units of the spacing at the exact value. A wrong NaN or sign is infinitely far."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        overflow = np.ldexp(exact.dtype.type(1), info.maxexp)
        ours, theirs = (np.clip(x, -overflow, overflow) for x in (actual.astype(exact.dtype), exact))
        exponent = np.frexp(np.clip(np.abs(theirs), info.tiny, info.max))[1]
        errors = np.ldexp(np.abs(ours - theirs), info.nmant + 1 - exponent).astype(np.float64)
    errors[np.isnan(errors) | (np.signbit(actual) != np.signbit(exact))] = np.inf
    errors[np.isinf(exact) & ~np.isinf(actual)] = np.inf
    errors[np.isnan(actual) & np.isnan(exact)] = 0
    return errors


def special_values(dtype):
    info = np.finfo(dtype)
    limits = [info.smallest_subnormal, info.tiny, info.eps, 1 - info.epsneg, 1 + info.eps, info.max]
    integers = [2.0**info.nmant - 0.5, 2.0**info.nmant + 1, 2.0 ** (info.nmant + 1)]
    values = np.array([0, 0.5 - info.epsneg / 2, 0.5, 1, 1.5, 2, 2.5, 3, *limits, *integers, np.inf], dtype)
    return np.concatenate([values, -values, np.array([np.nan], dtype)])


def any_floats(random, dtype, count):
    """Uniform over the bit patterns, with quiet NaNs only."""
    values = np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)
    return np.where(np.isnan(values), dtype(np.nan), values)


def _spread(random, dtype, count):
    """Equal shares of all floats, of moderate magnitudes, of the ranges of exp, and of those near 1."""
    share = count // 6
    signs = random.choice([-1, 1], share)
    parts = [
        any_floats(random, dtype, share),
        signs * 2 ** random.uniform(-30, 45, share),
        random.uniform(-1.1, 1.1, share) * -math.log(np.finfo(dtype).smallest_subnormal),
        random.uniform(-40, 40, share),
        random.uniform(-2, 2, share),
        signs + random.normal(size=share) * 2 ** random.uniform(-30, 0, share),
    ]
    return np.concatenate([part.astype(dtype) for part in parts])


def _near_quadrants(random, dtype, count):
    """Floats next to multiples of pi/2, and the one of each type that is nearest of all."""
    with mpmath.workprec(200):
        angles = [float(int(n) * mpmath.pi / 2) for n in 2 ** random.uniform(0, 42, count)]
    hardest = 16367173 * 2.0**72 if dtype is np.float32 else 6381956970095103 * 2.0**797
    return np.array([*angles, hardest], dtype)


def arguments(name, dtype, count, seed=0):
    """About `count` seeded arguments for each operand, after the special values in all combinations."""
    random = np.random.default_rng(seed)
    specials, x = special_values(dtype), _spread(random, dtype, count)
    if name in ("sin", "cos", "tan"):
        x = np.concatenate([x, _near_quadrants(random, dtype, count // 100)])
    if name not in BINARY:
        return [np.concatenate([specials, x])]
    y = random.permutation(x)
    with np.errstate(all="ignore"):
        if name == "pow":
            # Exponents that spread the results over the whole range, some of them integers.
            related = random.uniform(-1.2, 1.05, len(x)) * np.finfo(dtype).maxexp / np.log2(np.abs(x))
            related = np.where(x < 0, np.round(related), related)
        else:
            related = x * random.uniform(-2, 2, len(x))
        y = np.where(random.random(len(x)) < 0.7, related.astype(dtype), y)
    pairs = np.meshgrid(specials, specials)
    return [np.concatenate([grid.ravel(), values]) for grid, values in zip(pairs, (x, y), strict=True)]
