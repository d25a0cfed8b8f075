"""Hands large Fourier transforms to cuFFT."""

from __future__ import annotations

import math
from dataclasses import dataclass

from codegen.targets.costs.libraries import LibraryCosts
from stream_executor.cuda.fft import Transform
from xla_backend.backends.cuda.library_calls import call_library
from xla_backend.hlo.arrays import Array, apply, concatenate, iota, where
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass

_LONGEST = (1 << 30) - 1


def _mirrored(x: Array, axis: int) -> Array:
    """Each frequency in the place of its negative."""
    before = (slice(None),) * axis
    return concatenate([x[(*before, slice(1))], x[(*before, slice(1, None))].flip(axis)], axis)


def _hermitian(spectrum: Array, lengths: tuple[int, ...]) -> Array:
    """The spectrum without what no real signal could have made. StableHLO ignores that; cuFFT may not."""
    frequency = iota(spectrum.shape, -1)
    is_own_mirror = (frequency == 0) | (frequency * 2 == lengths[-1])
    real, imag = spectrum.real, spectrum.imag
    if len(lengths) == 1:
        return apply("complex", real, where(is_own_mirror, 0, imag))
    mirror = spectrum
    for axis in range(spectrum.rank - len(lengths), spectrum.rank - 1):
        mirror = _mirrored(mirror, axis)
    return apply(
        "complex",
        where(is_own_mirror, real * 0.5 + mirror.real * 0.5, real),
        where(is_own_mirror, imag * 0.5 - mirror.imag * 0.5, imag),
    )


@dataclass(frozen=True)
class FftRewriter(RewritePass):
    """Turns each large `fft` into a `Transform` and its scaling. It precedes expansion."""

    costs: LibraryCosts
    opcodes = ("fft",)

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        kind = instruction.attributes.fft_type
        lengths = tuple(instruction.attributes.fft_length)
        batch = math.prod(instruction.dimensions[: -len(lengths)])
        length = math.prod(lengths)
        lengths_suit = all(self.costs.shortest_fft <= x <= _LONGEST for x in lengths)
        if not lengths_suit or batch * length < self.costs.fewest_fft_elements:
            return None
        is_double = instruction.element_type.real_type.bits == 64
        transform = Transform(kind=kind, lengths=lengths, batch=batch, is_double=is_double)
        (operand,) = instruction.operands
        shapes = [instruction.shape]
        aliases = []
        if kind == "IRFFT":
            # The second result is the operand's memory, which the library destroys.
            operand = _hermitian(Array(operand), lengths).instruction
            shapes.append(operand.shape)
            aliases.append((1, 0))
        flops = round(5 * batch * length * math.log2(length))
        result = Array(call_library("__cufft$transform", transform, [operand], shapes, flops, aliases)[0])
        if kind == "IFFT":
            result = apply("complex", result.real / length, result.imag / length)
        return (result / length if kind == "IRFFT" else result).instruction
