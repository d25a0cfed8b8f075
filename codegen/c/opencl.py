"""Prints grid kernels as OpenCL C 1.2."""

from __future__ import annotations

import math

from codegen.c.emitter import Emitter
from codegen.ir.grid import WIDEST_ACCESS, address_space
from codegen.ir.nodes import Data, Function, KernelModule, Value
from codegen.ir.types import U8, Type

_PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif"""

_SHUFFLE = """\
static uint kernel_shuffle(uint x, int lane) {
#ifdef cl_nv_pragma_unroll
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(x) : "r"(lane));
    return x;
#else
    return sub_group_shuffle(x, (uint)lane);
#endif
}"""
"""Reads another item's value. NVIDIA's driver has no subgroup extension, but takes inline PTX."""

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_QUALIFIERS = {"global": "__global", "shared": "__local", "private": "__private", "constant": "__constant"}
_ALIGNED = f"__attribute__((aligned({WIDEST_ACCESS})))"


class _OpenClEmitter(Emitter):
    """Adds the ops of grids. Pointers are to bytes, and each access casts one to a type that aliases all."""

    def type_name(self, type: Type) -> str:
        if type.lanes > 1:
            return f"{self.type_name(type.scalar)}{type.lanes}"
        if type.is_integer:
            return f"{'u' if type.kind == 'unsigned' else ''}{_INTEGERS[type.bits]}"
        return "__global uchar *" if type.kind == "pointer" else super().type_name(type)

    def number(self, value: float, type: Type) -> str:
        number = super().number(value, type.scalar)
        return number if type.lanes == 1 else f"(({self.type_name(type)})({number}))"

    def math_function(self, op: str, type: Type) -> str:
        return super().math_function(op, type).removesuffix("f")

    def local(self, name: str, type: Type, count: int) -> str:
        return f"uint {name}[{math.ceil(count * self.byte_size(type) / 4)}] {_ALIGNED};"

    def data(self, data: Data) -> str:
        items = ",".join(map(str, bytes(data.content)))
        return f"__constant uchar {data.name}[] {_ALIGNED} = {{{items}}};"

    def signature(self, function: Function) -> str:
        if not function.group_size:
            return super().signature(function)
        size = f"__attribute__((reqd_work_group_size({function.group_size}, 1, 1)))"
        return f"__kernel {size} {super().signature(function)}"

    def function(self, function: Function) -> str:
        self._shared_bytes = function.shared_bytes
        return super().function(function)

    def _bytes_type(self, pointer: Value) -> str:
        return f"{_QUALIFIERS[address_space(pointer)]} uchar *"

    def name(self, value: Value) -> str:
        if value.op == "address":
            return self.symbol(value.attribute)
        return super().name(value)

    def _define(self, value: Value) -> str:
        declaration = super()._define(value)
        return self._bytes_type(value) + self.name(value) if value.type.kind == "pointer" else declaration

    def _element(self, pointer: Value, type: Type) -> str:
        name = self.type_name(type)
        self.helpers[f"any_{name}"] = f"typedef {name} __attribute__((may_alias)) any_{name};"
        return f"*({_QUALIFIERS[address_space(pointer)]} any_{name} *){self.name(pointer)}"

    def print_bitcast(self, value: Value) -> str:
        return f"as_{self.type_name(value.type)}({self.name(value.operands[0])})"

    def print_offset(self, value: Value) -> str:
        pointer, count = self.operands(value)
        size = self.byte_size(value.attribute)
        return f"({self._bytes_type(value)}){pointer} + (ptrdiff_t){count} * {size}"

    def emit_load(self, value: Value) -> None:
        self._line(f"{self._define(value)} = {self._element(value.operands[0], value.type)};")

    def emit_store(self, value: Value) -> None:
        pointer, stored = value.operands
        self._line(f"{self._element(pointer, stored.type)} = {self.name(stored)};")

    def print_population_count(self, value: Value) -> str:
        return f"popcount({self.name(value.operands[0])})"

    def print_count_leading_zeros(self, value: Value) -> str:
        return f"clz({self.name(value.operands[0])})"

    # Vectors

    def print_splat(self, value: Value) -> str:
        return self.cast(self.name(value.operands[0]), value.type)

    def print_extract(self, value: Value) -> str:
        vector, lane = value.operands
        return f"{self.name(vector)}.s{lane.attribute:x}"

    def emit_insert(self, value: Value) -> None:
        vector, lane, scalar = value.operands
        copy = f"{self._define(value)} = {self.name(vector)};"
        self._line(f"{copy} {self.name(value)}.s{lane.attribute:x} = {self.name(scalar)};")

    # The grid

    def print_item_id(self, value: Value) -> str:
        return "(int)get_local_id(0)"

    def print_group_id(self, value: Value) -> str:
        return "(int)get_group_id(0)"

    def emit_shared_memory(self, value: Value) -> None:
        self._line(f"__local {self.local('shared', U8, self._shared_bytes)}")
        self._line(f"{self._define(value)} = ({self._bytes_type(value)})shared;")

    def emit_barrier(self, value: Value) -> None:
        self._line("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")

    def print_subgroup_shuffle(self, value: Value) -> str:
        self.helpers["kernel_shuffle"] = _SHUFFLE
        return f"kernel_shuffle({', '.join(self.operands(value))})"


def emit_opencl(module: KernelModule) -> str:
    """One program with the module's kernels."""
    return _OpenClEmitter().module(module, _PRELUDE)
