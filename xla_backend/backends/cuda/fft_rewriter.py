"""Hands large Fourier transforms to cuFFT."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stream_executor.cuda.fft import Transform
from xla_backend.backends.cuda.library_calls import call_library
from xla_backend.hlo.arrays import Array, apply, concatenate, iota, where
from xla_backend.hlo.ir import Instruction
from xla_backend.passes.base import RewritePass

_FEWEST_ELEMENTS = 1 << 12
"""Smaller transforms gain more from sharing a kernel with their neighbours."""
_SHORTEST = 4


def _mirrored(x: Array, axis: int) -> Array:
    """Each frequency in the place of its negative."""
    before = (slice(None),) * axis
    return concatenate([x[(*before, slice(1))], x[(*before, slice(1, None))].flip(axis)], axis)


def _hermitian(spectrum: Array, lengths: tuple[int, ...]) -> Array:
    """StableHLO ignores what no real signal could have made, where cuFFT's result is undefined."""
    frequency = iota(spectrum.shape, -1)
    is_own_mirror = (frequency == 0) | (frequency * 2 == lengths[-1])
    real, imag, mirror = spectrum.real, spectrum.imag, spectrum
    if len(lengths) == 1:
        return apply("complex", real, where(is_own_mirror, 0, imag))
    for axis in range(spectrum.rank - len(lengths), spectrum.rank - 1):
        mirror = _mirrored(mirror, axis)
    return apply(
        "complex",
        where(is_own_mirror, real * 0.5 + mirror.real * 0.5, real),
        where(is_own_mirror, imag * 0.5 - mirror.imag * 0.5, imag),
    )


@dataclass(frozen=True)
class FftRewriter(RewritePass):
    """It precedes expansion."""

    opcodes = ("fft",)

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        if instruction.opcode != "fft":
            return None
        kind, lengths = instruction.attributes.fft_type, tuple(instruction.attributes.fft_length)
        batch, length = math.prod(instruction.dimensions[: -len(lengths)]), math.prod(lengths)
        if batch * length < _FEWEST_ELEMENTS or not _SHORTEST <= min(lengths) <= max(lengths) < 1 << 30:
            return None
        is_double = instruction.element_type.real_type.bits == 64
        transform = Transform(kind=kind, lengths=lengths, batch=batch, is_double=is_double)
        operand, shapes, aliases = instruction.operands[0], [instruction.shape], []
        if kind == "IRFFT":
            # The second result is the operand's memory, which the library destroys.
            operand = _hermitian(Array(operand), lengths).instruction
            shapes, aliases = [instruction.shape, operand.shape], [(1, 0)]
        flops = round(5 * batch * length * math.log2(length))
        result = Array(call_library("__cufft$transform", transform, [operand], shapes, flops, aliases)[0])
        if kind == "IFFT":
            result = apply("complex", result.real / length, result.imag / length)
        return (result / length if kind == "IRFFT" else result).instruction
