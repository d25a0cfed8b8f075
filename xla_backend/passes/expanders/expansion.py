"""The pass that finds what a module needs expanded. Algorithms are imported only when one is needed."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass

from xla_backend.hlo.ir import Instruction, Module
from xla_backend.passes.base import HloPass, RewritePass

Keep = Callable[[Instruction], bool]

_LINEAR_ALGEBRA = "linear_algebra_calls.expand"
_OPCODE_RULES = {
    "cholesky": _LINEAR_ALGEBRA,
    "fft": "fft.expand",
    "reduce_window": "prefix_scan.expand",
    "rng_bit_generator": "random_bits.expand",
    "select_and_scatter": "select_and_scatter.expand",
    "triangular_solve": _LINEAR_ALGEBRA,
}
_TARGET_RULES = {
    "ApproxTopK": "approximate_top_k.expand",
    "Eigh": _LINEAR_ALGEBRA,
    "ProductOfElementaryHouseholderReflectors": _LINEAR_ALGEBRA,
    "Qr": _LINEAR_ALGEBRA,
}
_LAPACK_TARGET = re.compile(r"lapack_[sdcz](potrf|trsm|getrf|geqrf|orgqr|ungqr|syevd|heevd|gesdd|gesvd)_ffi")

_LARGEST_INLINE_MATRIX = {"potrf": 8, "trsm": 8, "getrf": 4, "geqrf": 4, "orgqr": 4}
"""Up to these sizes a real routine's unrolled expansion beats the call."""


def lapack_routine(instruction: Instruction) -> str | None:
    """The routine's name without its type letter, if this is a LAPACK call that has an expansion.

    Only calls on column-major matrices have one, and JAX emits no others.
    """
    if instruction.opcode != "custom_call":
        return None
    match = _LAPACK_TARGET.fullmatch(instruction.attributes.call_target_name)
    if not match or not instruction.operands:
        return None
    rank = instruction.operands[0].rank
    column_major = (rank - 2, rank - 1, *reversed(range(rank - 2)))
    return match[1] if instruction.attributes.get("operand_layouts", [()])[0] == column_major else None


def prefers_lapack(instruction: Instruction) -> bool:
    """The `keep` of a backend that can call LAPACK: all such calls but those on tiny real matrices."""
    routine = lapack_routine(instruction)
    if routine is None:
        return False
    matrix = instruction.operands[0]
    largest = max(matrix.dimensions[-2:], default=0)
    return matrix.element_type.is_complex or largest > _LARGEST_INLINE_MATRIX.get(routine, 0)


def _rule_name(instruction: Instruction) -> str | None:
    if instruction.opcode != "custom_call":
        return _OPCODE_RULES.get(instruction.opcode)
    if lapack_routine(instruction):
        return _LINEAR_ALGEBRA
    return _TARGET_RULES.get(instruction.attributes.call_target_name)


def is_linear_algebra(instruction: Instruction) -> bool:
    """Whether `linear_algebra_calls.expand` takes it."""
    return _rule_name(instruction) == _LINEAR_ALGEBRA


@dataclass(frozen=True)
class OpExpander(RewritePass):
    """Replaces each op outside the core by its algorithm, which may still use complex types."""

    keep: Keep
    has_dft: bool = False

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        name = _rule_name(instruction)
        if name is None or self.keep(instruction):
            return None
        name = "fft.expand_with_kernels" if self.has_dft and instruction.opcode == "fft" else name
        module, function = name.split(".")
        return getattr(importlib.import_module(f"{__package__}.{module}"), function)(instruction)


@dataclass(frozen=True)
class Expansion(HloPass):
    """Expands ops and then complex types, after one scan that tells which of the two is needed."""

    keep: Keep
    has_dft: bool = False

    def run(self, module: Module) -> Module:
        has_ops = has_complex = False
        for instruction in (x for body in module.entry.distinct_computations() for x in body.instructions):
            if instruction.shape.element_type.is_complex or instruction.opcode in ("real", "imag"):
                has_complex = True
            if instruction.opcode in _OPCODE_RULES or instruction.opcode == "custom_call":
                has_ops = has_ops or _rule_name(instruction) is not None
        if has_ops:
            module = OpExpander(self.keep, self.has_dft).run(module)
        if has_complex:
            from xla_backend.passes.expanders.complex_decomposer import ComplexDecomposer

            module = ComplexDecomposer(self.keep).run(module)
        return module


def expansion_passes(keep: Keep = lambda _: False, has_dft: bool = False) -> list[HloPass]:
    """The passes that leave only core ops, apart from instructions for which `keep` is true.

    They run after calls are inlined. They remove cholesky, triangular_solve, fft, rng_bit_generator,
    select_and_scatter, real, imag, complex and the custom calls that have a portable algorithm, and turn
    prefix scans into `cumulative`. A complex array remains only as an entry parameter or result or at a
    custom call, where `reinterpret` joins it to its parts. With `has_dft`, transforms use the op `dft`.
    """
    return [Expansion(keep, has_dft)]
