"""The pass that finds what a module needs expanded. Algorithms are imported only when one is needed."""

from __future__ import annotations

import importlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from codegen.targets.costs.passes import PassCosts
from xla_backend.hlo.ir import Instruction, Module
from xla_backend.passes.base import RewritePass

# The module of this package whose `expand` takes each opcode, or each custom call's target.
_LINEAR_ALGEBRA = "linear_algebra_calls"
_OPCODE_RULES = {
    "cholesky": _LINEAR_ALGEBRA,
    "fft": "fft",
    "reduce_window": "prefix_scan",
    "rng_bit_generator": "random_bits",
    "select_and_scatter": "select_and_scatter",
    "triangular_solve": _LINEAR_ALGEBRA,
}
_TARGET_RULES = {
    "ApproxTopK": "approximate_top_k",
    "Eigh": _LINEAR_ALGEBRA,
    "ProductOfElementaryHouseholderReflectors": _LINEAR_ALGEBRA,
    "Qr": _LINEAR_ALGEBRA,
}
_LAPACK_TARGET = re.compile(r"lapack_[sdcz](potrf|trsm|getrf|geqrf|orgqr|ungqr|syevd|heevd|gesdd|gesvd)_ffi")


def lapack_routine(instruction: Instruction) -> str | None:
    """The routine's name without its type letter, if this is a LAPACK call that has an expansion.

    Only calls on column-major matrices have one, and JAX emits no others.
    """
    match = _LAPACK_TARGET.fullmatch(instruction.name) if instruction.opcode == "custom_call" else None
    if not match or not instruction.operands:
        return None
    rank = instruction.operands[0].rank
    column_major = (rank - 2, rank - 1, *reversed(range(rank - 2)))
    return match[1] if instruction.attributes.operand_layouts[:1] == (column_major,) else None


def prefers_lapack(instruction: Instruction, costs: PassCosts) -> bool:
    """The `keep` of a backend that can call LAPACK: all such calls but those on tiny real matrices."""
    routine = lapack_routine(instruction)
    if routine is None:
        return False
    limits = dict.fromkeys(("potrf", "trsm"), costs.largest_inline_substitution)
    limits |= dict.fromkeys(("getrf", "geqrf", "orgqr"), costs.largest_inline_factorisation)
    matrix = instruction.operands[0]
    limit = limits.get(routine, 0)
    if limit and math.prod(matrix.dimensions[:-2]) >= costs.fewest_batched_matrices:
        limit = max(limit, costs.largest_batched_matrix)
    return matrix.element_type.is_complex or max(matrix.dimensions[-2:], default=0) > limit


def _rule_name(instruction: Instruction) -> str | None:
    if instruction.opcode != "custom_call":
        return _OPCODE_RULES.get(instruction.opcode)
    return _LINEAR_ALGEBRA if lapack_routine(instruction) else _TARGET_RULES.get(instruction.name)


def is_linear_algebra(instruction: Instruction) -> bool:
    """Whether `linear_algebra_calls.expand` takes it."""
    return _rule_name(instruction) == _LINEAR_ALGEBRA


@dataclass(frozen=True)
class OpExpander(RewritePass):
    """Replaces each op outside the core by its algorithm, which may still use complex types."""

    costs: PassCosts
    keep: Callable[[Instruction], bool] = lambda _: False
    """Whether an instruction stays as it is."""
    has_dft: bool = False
    """Whether transforms may use the op `dft`."""

    def rewrite(self, instruction: Instruction) -> Instruction | None:
        name = _rule_name(instruction)
        if name is None or self.keep(instruction):
            return None
        expand = importlib.import_module(f"{__package__}.{name}").expand
        if name == "fft":
            return expand(instruction, self.costs, self.has_dft)
        is_tuned = name in (_LINEAR_ALGEBRA, "select_and_scatter")
        return expand(instruction, self.costs) if is_tuned else expand(instruction)


class Expansion(OpExpander):
    """Leaves only core ops on real types, once calls are inlined. One scan tells what is needed.

    It removes cholesky, triangular_solve, fft, rng_bit_generator, select_and_scatter, real, imag, complex and
    the custom calls that have a portable algorithm, and turns prefix scans into `cumulative`. A complex array
    remains only in the entry's signature or at a custom call, where `reinterpret` joins it to its parts.
    """

    def run(self, module: Module) -> Module:
        has_ops = has_complex = False
        for instruction in (x for body in module.entry.distinct_computations() for x in body.instructions):
            if instruction.shape.element_type.is_complex or instruction.opcode in ("real", "imag"):
                has_complex = True
            if instruction.opcode in _OPCODE_RULES or instruction.opcode == "custom_call":
                has_ops = has_ops or _rule_name(instruction) is not None
        if has_ops:
            module = super().run(module)
        if has_complex:
            from xla_backend.passes.expanders.complex_decomposer import decompose_complex

            module = decompose_complex(module, self.keep)
        return module
