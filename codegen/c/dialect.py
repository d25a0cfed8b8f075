"""How C99 spells types, constants, memory accesses and library functions.

Another language of the family, such as OpenCL C, is a subclass. Beyond the standard, the code relies on what
every current compiler defines: IEEE 754 arithmetic, conversions to signed types that wrap, and right shifts
that keep the sign. Atomics use the builtins of GCC and Clang.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from codegen.ir.nodes import Data
from codegen.ir.types import POINTER, U8, Type
from codegen.targets.target import Target

_PRELUDE = """\
#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>

#if FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2 || defined(__FAST_MATH__)
#error "each floating-point operation must round to its own type"
#endif
#if UINTPTR_MAX < UINT{pointer_bits}_MAX
#error "this code was generated for {pointer_bits}-bit pointers"
#endif

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
/* Kernels declare the library functions that they call, with integers of either signedness. */
#pragma GCC diagnostic ignored "-Wbuiltin-declaration-mismatch"
#else
#pragma STDC FP_CONTRACT OFF
#endif

void *memcpy(void *, const void *, size_t);"""

_MATH_FUNCTIONS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "truncate": "trunc",
    "round_even": "rint",
    "fma": "fma",
    "copy_sign": "copysign",
}

_ITEMS_PER_LINE = 12


class Dialect:
    """The spellings of C99."""

    predeclared = frozenset({"memcpy"})
    """External functions that the prelude declares."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def prelude(self) -> str:
        return _PRELUDE.format(pointer_bits=self.target.pointer_bits)

    def type_name(self, type: Type) -> str:
        if type.lanes != 1:
            raise TypeError(f"C has no vector type {type}; build the module for a target without vectors")
        if type.is_integer:
            return f"{'u' if type.kind == 'unsigned' else ''}int{type.bits}_t"
        if type.is_float:
            return "float" if type.bits == 32 else "double"
        if type.kind == "bool":
            return self.type_name(U8)
        return "void *" if type.kind == "pointer" else "void"

    def byte_size(self, type: Type) -> int:
        """The size of a scalar. For a pointer, that is enough room on any machine."""
        return type.element_bytes or 8

    def number(self, value: float, type: Type) -> str:
        """A constant that needs no parentheses around it."""
        name = self.type_name(type)
        if type.is_float and math.isfinite(value):
            mantissa, exponent = value.hex().split("p")
            return f"({mantissa.rstrip('0')}p{exponent}{'f' if type.bits == 32 else ''})"
        if type.is_float:
            sign = "-" if math.copysign(1, value) < 0 else ""
            return f"({sign}({name}){'NAN' if math.isnan(value) else 'INFINITY'})"
        if type.kind == "pointer":
            return f"((void *)(uintptr_t){value}u)"
        if type.kind == "signed" and value == -(1 << 63):
            return f"(({name}){value + 1} - 1)"
        return f"(({name}){value}{'u' if type.kind == 'unsigned' else ''})"

    def math_function(self, op: str, type: Type) -> str:
        return _MATH_FUNCTIONS[op] + ("f" if type.bits == 32 else "")

    # Memory is only read and written as bytes, so no access breaks the aliasing rules.

    def offset(self, pointer: str, count: str, type: Type) -> str:
        """The address `count` scalars further on, computed in integers because it may leave its array."""
        size = "sizeof(void *)" if type is POINTER else self.byte_size(type)
        return f"(void *)((uintptr_t){pointer} + (uintptr_t){count} * {size})"

    def load(self, variable: str, pointer: str, type: Type) -> str:
        return self.copy(f"&{variable}", pointer, f"sizeof {variable}")

    def store(self, pointer: str, value: str, type: Type) -> str:
        name = self.type_name(type)
        return self.copy(pointer, f"&({name}){{{value}}}", f"sizeof({name})")

    def copy(self, destination: str, source: str, byte_count: str) -> str:
        return f"memcpy({destination}, {source}, {byte_count});"

    def bitcast(self, value: str, source: Type, result: Type) -> str:
        members = f"{self.type_name(source)} from; {self.type_name(result)} to;"
        return f"((union {{ {members} }}){{{value}}}).to"

    def local(self, name: str, type: Type, count: int) -> str:
        return f"uint64_t {name}[{max(1, math.ceil(count * self.byte_size(type) / 8))}];"

    def data(self, data: Data) -> str:
        """The definition of constant data, as whole items, which suit either byte order."""
        view = memoryview(data.content)
        items = list(map(hex, np.frombuffer(view, f"u{view.itemsize}").tolist()))
        starts = range(0, len(items), _ITEMS_PER_LINE)
        rows = ",\n    ".join(",".join(items[start : start + _ITEMS_PER_LINE]) for start in starts)
        return f"static const uint{8 * view.itemsize}_t {data.name}[] = {{\n    {rows}\n}};"

    def atomic(self, op: str, type: Type, pointer: str, operands: Sequence[str]) -> str:
        """An atomic access. `op` is load, store, compare_exchange or one of `Builder.atomic_update`'s."""
        name = self.type_name(type)
        arguments = ", ".join([f"({name} *){pointer}", *operands])
        if op == "compare_exchange":
            return f"__sync_bool_compare_and_swap({arguments})"
        builtin = f"{op}_n" if op in ("load", "store", "exchange") else f"fetch_{op}"
        return f"__atomic_{builtin}({arguments}, __ATOMIC_SEQ_CST)"
