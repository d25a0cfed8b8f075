"""The parts of a float, polynomials and exact products: what the math functions are built from."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from codegen.ir import Operand, Type, Value
from codegen.ir.folding import normalize

LN2 = Fraction(0xB17217F7D1CF79ABC9E3B39803F2F6AF, 1 << 128)
HALF_PI = Fraction(0x1921FB54442D18469898CC51701B839A252049C1114CF98E804177D4C76273644, 1 << 256)


@dataclass(frozen=True)
class FloatFields:
    """The fields of an IEEE 754 binary format."""

    mantissa_bits: int
    bias: int

    @property
    def one(self) -> int:
        """The bits of 1.0."""
        return self.bias << self.mantissa_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this to a small number rounds it to an integer, which the sum holds in its low bits."""
        return 1.5 * 2.0**self.mantissa_bits


_LAYOUTS = {32: FloatFields(23, 127), 64: FloatFields(52, 1023)}


def layout(x: Value) -> FloatFields:
    return _LAYOUTS[x.type.bits]


def by_width(x: Value, for_f32: float, for_f64: float) -> float:
    """The constant that suits the type of x."""
    return for_f32 if x.type.bits == 32 else for_f64


def has_instruction(op: Literal["fma", "rounding"], x: Value) -> bool:
    return x.builder.target.offers(op, x.type.bits)


def to_bits(x: Value) -> Value:
    return x.bitcast(x.type.with_kind("unsigned"))


def from_bits(bits: Value) -> Value:
    return bits.bitcast(bits.type.with_kind("float"))


def has_sign_bit(x: Value) -> Value:
    return x.bitcast(x.type.with_kind("signed")) < 0


def copy_sign(magnitude: Operand, sign: Value) -> Value:
    return sign.builder.binary("copy_sign", magnitude, sign)


def select(condition: Value, on_true: Operand, on_false: Operand) -> Value:
    return condition.builder.select(condition, on_true, on_false)


def at_most(x: Value, limit: float) -> Value:
    """The smaller of the two; NaN stays."""
    return x.builder.minimum(x, limit)


def clamp(x: Value, lowest: float, highest: float) -> Value:
    return at_most(x.builder.maximum(x, lowest), highest)


def same_lanes(*values: Value) -> list[Value]:
    """The values, with scalars widened to the lanes of the others."""
    lanes = max(x.type.lanes for x in values)
    return [x.builder.splat(x, lanes) for x in values]


# Arithmetic


def multiply_add(left: Value, right: Operand, addend: Operand) -> Value:
    return left.builder.multiply_add(left, right, addend)


def horner(x: Value, coefficients: Sequence[Operand]) -> Value:
    """The polynomial, lowest power first, in the fewest instructions."""
    result = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = multiply_add(result, x, coefficient)
    return result


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The polynomial by Horner's rule in x^2, for half the latency. Its terms must shrink quickly."""
    terms: list[Operand] = [
        multiply_add(x, coefficients[power + 1], coefficients[power])
        for power in range(0, len(coefficients) - 1, 2)
    ]
    if len(coefficients) % 2:
        terms.append(coefficients[-1])
    return horner(x * x, terms)


def split_constant(number: Fraction, *widths: int) -> list[float]:
    """Positive floats of at most so many significant bits each, whose sum approaches the number."""
    pieces = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        pieces.append(float(number // unit * unit))
        number %= unit
    return pieces


def high_and_low(number: Fraction, type: Type) -> tuple[float, float]:
    """The nearest float, and what it leaves."""
    high = normalize(number, type)
    return high, float(number - Fraction(high))


def split_mantissa(x: Value) -> tuple[Value, Value]:
    """Two floats that sum to x, each with half of its bits."""
    high = from_bits(to_bits(x) & -(1 << (layout(x).mantissa_bits + 2) // 2))
    return high, x - high


def product_residual(x: Value, y: Operand, near: Operand) -> Value:
    """`x * y - near` without rounding the product, for a `near` within a few ulps of it."""
    y, near = x.builder.coerce(y, x.type), x.builder.coerce(near, x.type)
    if has_instruction("fma", x):
        return multiply_add(x, y, -near)
    (x_high, x_low), (y_high, y_low) = split_mantissa(x), split_mantissa(y)
    return x_high * y_high - near + x_high * y_low + x_low * y_high + x_low * y_low


def exact_product(x: Value, y: Operand) -> tuple[Value, Value]:
    """The rounded product and its error."""
    product = x * y
    return product, product_residual(x, y, product)


def exact_sum(larger: Operand, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum and its error, if the operands are in order of magnitude or the sum is exact."""
    total = smaller + larger
    return total, smaller - (total - larger)


# Exponents


def _exponent_instruction(name: str, *operands: Value) -> Value:
    """`Builder.exponent_instruction` on any number of lanes, padded or halved to fill a register."""
    builder = operands[0].builder
    type = operands[0].type
    padded = max(128 // type.bits, 1 << (type.lanes - 1).bit_length())
    if padded != type.lanes:
        lanes = [lane % type.lanes for lane in range(padded)]
        result = _exponent_instruction(name, *(builder.shuffle(operand, lanes) for operand in operands))
        return builder.shuffle(result, range(type.lanes))
    if type.lanes * type.bits <= 512:
        return builder.exponent_instruction(name, *operands)
    low, high = (
        _exponent_instruction(name, *(builder.shuffle(operand, half) for operand in operands))
        for half in (range(padded // 2), range(padded // 2, padded))
    )
    return builder.shuffle(low, range(padded), high)


def nearest_multiple(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """n = round(x * factor), and an integer whose low bits hold n + offset."""
    rounder = layout(x).rounder + offset
    shifted = multiply_add(x, factor, rounder)
    return shifted - rounder, to_bits(shifted)


def power_of_two(biased_exponent: Value) -> Value:
    """The normal float whose exponent field is the low bits of the integer."""
    return from_bits(biased_exponent << layout(biased_exponent).mantissa_bits)


def _meets_slow_subnormals(x: Value) -> bool:
    """Whether scaling must avoid them. Even on AMD's cores, products that underflow slow `exp` twofold."""
    target = x.builder.target
    multiplies_on_x86 = target.architecture == "x86_64" and not target.has_exponent_instructions
    return (target.has_slow_subnormals or multiplies_on_x86) and not x.builder.is_flushing


def scale_offset(x: Value) -> int:
    """What `scale` wants added to its exponent. It is even, and so does not change how a tie rounds."""
    return layout(x).bias - 1 if _meets_slow_subnormals(x) else 2 * layout(x).bias


def scale(x: Value, n: Value, offset_bits: Value) -> Value:
    """x * 2^n for a positive x near 1, rounded once. The low bits of `offset_bits` hold n + `scale_offset`.

    n lies between 3 - 2 * bias and bias + 1. Where subnormals are slow, only integer instructions see them.
    """
    target = x.builder.target
    if _meets_slow_subnormals(x):
        return _scale_in_steps(x, n) if target.has_exponent_instructions else _scale_raised(x, n, offset_bits)
    if target.has_exponent_instructions:
        return _exponent_instruction("scale", x, n)
    half = offset_bits >> 1
    return x * power_of_two(half) * power_of_two(offset_bits - half)


def _scale_in_steps(x: Value, n: Value) -> Value:
    """Below twice the smallest normal number, a float's bits count the steps between subnormals."""
    fields = layout(x)
    is_tiny = n <= 1 - fields.bias
    scaled = _exponent_instruction(
        "scale", x, select(is_tiny, n + (fields.bias - 1 + fields.mantissa_bits), n)
    )
    return from_bits(select(is_tiny, to_bits(_exponent_instruction("integer", scaled)), to_bits(scaled)))


def _scale_raised(x: Value, n: Value, offset_bits: Value) -> Value:
    """Scales to half of the result, and doubles that. For a negative n, both are 2^bias times too large.

    A half that is then below 1 stands for a subnormal. Adding 1 in place of itself rounds it as one.
    """
    lift = select(n < 0, x.builder.constant(1, x.type), 0)
    half = x * from_bits(to_bits(power_of_two(offset_bits)) + to_bits(lift))
    return from_bits(to_bits(half + select(half > lift, half, lift)) - to_bits(lift))


def _split_normal(x: Value) -> tuple[Value, Value]:
    fields = layout(x)
    width = fields.mantissa_bits
    three_quarters = fields.one - (1 << width - 1)
    shifted = to_bits(x) + (fields.one - three_quarters)
    mantissa = from_bits((shifted & ((1 << width) - 1)) + three_quarters)
    # Few processors convert 64-bit integers to floats, so the exponent is placed in the mantissa of 2^width.
    placed = from_bits((shifted >> width) | ((fields.bias + width) << width))
    return mantissa, placed - (2.0**width + fields.bias)


def _split_any(x: Value) -> tuple[Value, Value]:
    width = layout(x).mantissa_bits
    is_subnormal = x < layout(x).smallest_normal
    mantissa, exponent = _split_normal(select(is_subnormal, x * 2.0**width, x))
    exponent = select(is_subnormal, exponent - width, exponent)
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return mantissa, select((x > 0) & (x < math.inf), exponent, special)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """Floats m in [3/4, 3/2) and e such that x = m * 2^e.

    For zeros e is -inf and for infinity it is inf. Below zero and for NaN, one of the two is NaN.
    """
    builder = x.builder
    if builder.target.has_exponent_instructions:
        mantissa = _exponent_instruction("mantissa", x)
        return mantissa, _exponent_instruction("exponent", x) - _exponent_instruction("exponent", mantissa)
    if x.type.lanes == 1:
        # Without a branch, a scalar's work can leave the loop over the vectors that it meets.
        return _split_any(x)
    parts = [builder.variable(part) for part in _split_normal(x)]
    with builder.if_(builder.any(~(x >= layout(x).smallest_normal) | x.eq(math.inf))):
        for variable, part in zip(parts, _split_any(x), strict=True):
            variable.set(part)
    return parts[0].value, parts[1].value


# Alternatives


def piecewise(x: Value, limit: float, below: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """One of two computations, by whether |x| is below the limit. Scalar code runs only that one."""
    builder = x.builder
    is_below = abs(x) < limit
    if x.type.lanes > 1:
        return select(is_below, below(), otherwise())
    result = builder.variable(x)
    with builder.if_(is_below):
        result.set(below())
    with builder.else_():
        result.set(otherwise())
    return result.value


def replace_where(usual: Sequence[Value], is_rare: Value, rare: Callable[[], Sequence[Value]]) -> list[Value]:
    """The usual values, but in some lanes those that `rare` builds. That runs only when it is needed."""
    builder = is_rare.builder
    results = [builder.variable(value) for value in usual]
    with builder.if_(builder.any(is_rare)):
        for result, value, replacement in zip(results, usual, rare(), strict=True):
            result.set(select(is_rare, replacement, value))
    return [result.value for result in results]


def _by_registers(body: Callable[..., Value], arguments: Sequence[Value], is_cold: bool) -> Value:
    """Call `body` out of line on one register at a time, so that all lengths of vector share its code."""
    builder, type = arguments[0].builder, arguments[0].type
    if type.lanes == 1 or not builder.target.vector_bytes:
        return builder.call_outlined(body, *arguments, is_cold=is_cold)
    width = builder.target.lanes(type.element_bytes)
    results = []
    for start in range(0, type.lanes, width):
        picks = [min(lane, type.lanes - 1) for lane in range(start, start + width)]
        results.append(
            builder.call_outlined(body, *(builder.shuffle(x, picks) for x in arguments), is_cold=is_cold)
        )
    while len(results) > 1:
        pairs = (results[first : first + 2] for first in range(0, len(results), 2))
        results = [builder.shuffle(pair[0], range(2 * pair[0].type.lanes), pair[-1]) for pair in pairs]
    return builder.shuffle(results[0], range(type.lanes))


def replace_rare(
    usual: Value, is_rare: Value, body: Callable[..., Value], *arguments: Value, is_cold: bool = True
) -> Value:
    """`select(is_rare, body(*arguments), usual)`, with `body` out of line and run only when needed.

    A body that some data takes throughout should not be cold, since cold code is not optimised.
    """
    return replace_where([usual], is_rare, lambda: [_by_registers(body, same_lanes(*arguments), is_cold)])[0]
