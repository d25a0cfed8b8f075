"""Fourier transforms as a few matrix products with twiddle factors between them.

A length is split into radices of about 8 or 16. Each stage applies one radix's DFT to all the data
as a single real product, on the real and imaginary parts stacked, and leaves its output digit ahead of
the earlier ones, so that no digit reversal is needed. Copies between stages move whole rows.

For a backend that has the op `dft`, that does the stages, with radices as long as fit in its cache.
"""

from __future__ import annotations

import math

import numpy as np

from codegen.targets.costs.passes import PassCosts
from codegen.tensor.integers import ceil_divide, power_above
from transfer.element_type import ElementType
from xla_backend.hlo import ops
from xla_backend.hlo.arrays import Array, apply, concatenate, constant, iota, where
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.expanders.complex_math import multiply

Signal = list[Array]
"""The real part and, unless it is zero or unwanted, the imaginary part, each as [outer, length, inner]."""


def expand(instruction: Instruction, costs: PassCosts, has_dft: bool) -> Instruction:
    """The `fft` as products or `dft`s, one dimension after another."""
    operand = Array(instruction.operands[0])
    if 0 in operand.shape or 0 in instruction.dimensions:
        return ops.full(instruction.shape, 0)
    kind, lengths = instruction.attributes.fft_type, instruction.attributes.fft_length
    inverse = kind in ("IFFT", "IRFFT")
    parts = [operand.real, operand.imag] if operand.type.is_complex else [operand]
    shape = list(operand.shape)
    steps = list(enumerate(lengths, operand.rank - len(lengths)))
    # The real dimension is the last: a forward transform starts with it and an inverse ends with it.
    for axis, length in steps if inverse else reversed(steps):
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        parts = [part.reshape(outer, shape[axis], inner) for part in parts]
        to_real = kind == "IRFFT" and axis == operand.rank - 1
        if to_real:
            parts = _weighted_half_spectrum(parts, length)
        shape[axis] = instruction.dimensions[axis]
        parts = _transform(parts, length, 1 if inverse else -1, shape[axis], costs, has_dft, to_real)
    if inverse:
        parts = [part / math.prod(lengths) for part in parts]
    result = apply("complex", *parts) if len(parts) == 2 else parts[0]
    return result.reshape(*shape).instruction


def _weighted_half_spectrum(parts: Signal, length: int) -> Signal:
    """Terms whose transform has the real signal as its real part: each stands for its mirror image too."""
    real, imag = parts
    frequency = iota(real.shape, 1)
    is_own_mirror = frequency == 0
    if length % 2 == 0:
        is_own_mirror |= frequency == length // 2
    return [where(is_own_mirror, real, real * 2), where(is_own_mirror, 0, imag * 2)]


def _prime_factors(number: int) -> list[int]:
    factors = []
    candidate = 2
    while candidate * candidate <= number:
        if number % candidate:
            candidate += 1
        else:
            factors.append(candidate)
            number //= candidate
    return [*factors, number]


def _radices(length: int, longest: int | None, costs: PassCosts) -> list[int]:
    """The cheapest balanced factorisation, the largest radix last, since it is the shortest row.

    With `longest`, the one with the fewest radices that are no longer.
    """
    primes = _prime_factors(length)

    def balanced(count: int) -> list[int]:
        radices = [1] * count
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
        return sorted(radices)

    choices = map(balanced, range(1, len(primes) + 1))
    if longest:
        return next(radices for radices in choices if radices[-1] <= longest)
    return min(choices, key=lambda radices: sum(radices) + costs.fft_stage * len(radices))


def _roots(exponents: np.ndarray, order: int) -> np.ndarray:
    """Powers of exp(2 pi i / order), reduced in integers to within an eighth of a turn of an axis."""
    quarters, remainder = np.divmod(4 * (exponents % order) + order // 2, order)
    angle = (remainder - order // 2) * (np.pi / 2 / order)
    return np.exp(1j * angle) * np.array([1, 1j, -1, -1j])[quarters % 4]


def _times_constant(parts: Signal, factors: np.ndarray) -> Signal:
    real, imag = (constant(part, parts[0].type) for part in (factors.real, factors.imag))
    if len(parts) == 1:
        return [parts[0] * real, parts[0] * imag]
    return list(multiply((parts[0], parts[1]), (real, imag)))


def _transform(
    parts: Signal, length: int, sign: int, count: int, costs: PassCosts, has_dft: bool, to_real: bool = False
) -> Signal:
    """The first `count` terms of the DFT of a signal that is extended with zeros to `length`."""
    largest_prime = _prime_factors(length)[-1]
    if largest_prime > costs.largest_fft_prime:
        return _bluestein(parts, length, sign, count, costs, has_dft)[: 1 if to_real else 2]
    outer, given, inner = parts[0].shape
    has_dft &= length >= costs.shortest_dft and largest_prime <= min(costs.largest_dft_prime, length - 1)
    longest = costs.longest_dft_radix
    if outer * inner < costs.fewest_dft_transforms:
        longest = min(longest, length - 1)
    radices = _radices(length, longest if has_dft else None, costs)
    done, remaining = 1, length
    for stage, radix in enumerate(radices):
        rest = remaining // radix
        is_last = stage == len(radices) - 1
        # Digits that only index the zero extension, or unwanted terms, are left out of the matrix.
        inputs = ceil_divide(given, rest) if stage == 0 and not has_dft else radix
        outputs = ceil_divide(count, done) if is_last else radix
        if stage == 0:
            parts = [part.pad_to(inputs * rest, inner) for part in parts]
        parts = [part.reshape(outer, done, inputs, rest * inner) for part in parts]
        part_count = 1 if is_last and to_real else 2
        if has_dft:
            real, imag = (*(part.instruction for part in parts), ops.full(parts[0].instruction.shape, 0))[:2]
            parts = list(map(Array, ops.unpack(ops.dft(real, imag, outputs, sign > 0))))[:part_count]
        else:
            matrix = _roots(sign * np.outer(np.arange(outputs), np.arange(inputs)), radix)
            parts = _stage(parts, matrix, part_count)
        if not is_last:
            parts = _twiddled(parts, radices[stage + 1 :], sign, inner, costs)
        done, remaining = done * outputs, rest
    return [part.reshape(outer, done, inner)[:, :count] for part in parts]


def _real_form(matrix: np.ndarray, part_counts: tuple[int, int], element_type: ElementType) -> Instruction:
    """The real matrix that acts on stacked parts as the complex one does, for so many parts out and in."""
    blocks = np.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])
    rows, columns = (count * size for count, size in zip(part_counts, matrix.shape, strict=True))
    return ops.constant(blocks[:rows, :columns], element_type)


def _stage(parts: list[Array], matrix: np.ndarray, part_count: int) -> list[Array]:
    """From [outer, done, input digit, row] to [outer, output digit, done, row]."""
    outer, done, inputs, row = parts[0].shape
    weights = _real_form(matrix, (part_count, len(parts)), parts[0].type)
    if row == 1:
        data, axis = concatenate([part.reshape(outer * done, inputs) for part in parts], 1), 1
    else:
        rows = [part.transpose(2, 0, 1, 3).reshape(inputs, outer * done * row) for part in parts]
        data, axis = concatenate(rows, 0), 0
    if done * row == 1:
        product = Array(ops.dot_general(data.instruction, weights, ([1], [1]), precision="HIGHEST"))
        product = product.reshape(outer, part_count, len(matrix), 1, 1)
        return [product[:, part] for part in range(part_count)]
    product = Array(ops.dot_general(weights, data.instruction, ([1], [axis]), precision="HIGHEST"))
    product = product.reshape(part_count, len(matrix), outer, done, row)
    return [product[part].transpose(1, 0, 2, 3) for part in range(part_count)]


def _twiddled(
    parts: list[Array], later_radices: list[int], sign: int, inner: int, costs: PassCosts
) -> list[Array]:
    """Multiply by the root of unity whose exponent is the new digit times the place among those left."""
    outer, radix, done, _ = parts[0].shape
    rest = math.prod(later_radices)
    # A long table is the product of a coarse and a fine one.
    coarse = 1
    if radix * rest > costs.largest_twiddle_table:
        coarse = math.prod(later_radices[: len(later_radices) // 2])
    fine = rest // coarse
    parts = [part.reshape(outer, radix, done, coarse, fine, inner) for part in parts]
    digit = sign * np.arange(radix).reshape(radix, 1, 1, 1, 1)
    parts = _times_constant(parts, _roots(digit * np.arange(fine).reshape(fine, 1), radix * rest))
    if coarse > 1:
        exponents = digit * np.arange(coarse).reshape(coarse, 1, 1)
        parts = _times_constant(parts, _roots(exponents, radix * coarse))
    return parts


def _bluestein(parts: Signal, length: int, sign: int, count: int, costs: PassCosts, has_dft: bool) -> Signal:
    """The DFT as a convolution with a chirp, which transforms of a convenient length compute."""
    given = parts[0].shape[1]
    needed = given + count - 1
    size = min(odd * power_above(ceil_divide(needed, odd)) for odd in (1, 3, 5))
    chirp = _roots(sign * np.arange(length, dtype=np.int64) ** 2, 2 * length)
    kernel = np.zeros(size, complex)
    lags = np.arange(1 - given, count)
    kernel[lags] = chirp[abs(lags)].conj()
    spectrum = _transform(_times_constant(parts, chirp[:given, None]), size, -1, size, costs, has_dft)
    spectrum = _times_constant(spectrum, np.fft.fft(kernel)[:, None] / size)
    return _times_constant(_transform(spectrum, size, 1, count, costs, has_dft), chirp[:count, None])
