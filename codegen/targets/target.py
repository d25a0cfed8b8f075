"""What code generation needs to know about a processor."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Literal

from codegen.targets.costs import CPU_COSTS, Costs
from codegen.targets.units import MatrixUnit


@dataclass(frozen=True, kw_only=True)
class Target:
    """The processor that kernels are made for. The defaults are scalar, with no optional instruction."""

    triple: str
    """An LLVM triple with all four parts."""
    cpu: str = "generic"
    features: str = ""
    """LLVM's features, as `+a,-b`."""
    pointer_bits: int = 64
    index_bits: int | None = None
    """The width of loop counters and offsets, where that is less than a pointer's."""
    byte_order: Literal["little", "big", "any"] = "little"
    vector_bytes: int = 0
    """The width of a vector register; 0 for scalar code."""
    integer_vector_bytes: int = 0
    """The width of vectors that are safe only for integers, and have no full set of ops on 64-bit lanes."""
    vector_registers: int = 16
    has_fma: bool = False
    has_rounding: bool = False
    """Whether floor, ceil, truncate and round-to-even are instructions."""
    has_half_conversion: bool = False
    """Whether conversions between f16 and f32 are instructions."""
    has_bfloat_rounding: bool = False
    """Whether `round_to_bfloat`, from an f32 to the bits of the nearest bf16 as an f32, is an instruction."""
    has_exponent_instructions: bool = False
    """Whether floats split into exponent and mantissa, and scale by a power of two, in one instruction."""
    matrix_units: tuple[MatrixUnit, ...] = ()
    """Those beside the plain multiply-add, which every target has."""
    permuted_bits: tuple[int, ...] = ()
    """The element widths for which one instruction picks any lanes of a register, by numbers in another."""
    has_slow_gather: bool = False
    """Whether loading a vector's lanes one by one beats the gather instruction."""
    library_calls: frozenset[tuple[str, int]] = frozenset()
    """The float ops that would call a math library, each with a width in bits; see `offers`."""
    saves_memory: bool = False
    """Whether to read operands where they are, at any cost in time, rather than copy them to scratch."""
    saves_code: bool = False
    """Whether to emit each loop's body once, rather than unroll it or cut its range."""
    costs: Costs = CPU_COSTS
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    thread_count: int = 1
    """The threads to expect. It shapes tasks, never results, and the code runs on any number."""

    @functools.cached_property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def has_slow_subnormals(self) -> bool:
        """Whether a multiplication may take a hundred times as long if it meets a subnormal."""
        return self.architecture == "x86_64" and not self.cpu.startswith("znver")

    def offers(self, op: Literal["fma", "minimum", "rounding", "sqrt"], bits: int) -> bool:
        """Whether kernels may use the op on floats of this width. `minimum` stands for maximum too."""
        is_known = self.has_fma if op == "fma" else op != "rounding" or self.has_rounding
        return is_known and (op, bits) not in self.library_calls

    def for_integers(self) -> Target:
        """The target as a kernel sees it that has no floats."""
        return replace(self, vector_bytes=max(self.vector_bytes, self.integer_vector_bytes))

    def lanes(self, element_bytes: int) -> int:
        """How many elements of this size fill a vector register."""
        return max(1, self.vector_bytes // element_bytes)
