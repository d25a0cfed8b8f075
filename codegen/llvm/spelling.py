"""How LLVM IR spells types, constants and the regular ops."""

from __future__ import annotations

import functools
import struct

from codegen.ir.types import Type

_SCALARS = {("float", 32): "float", ("float", 64): "double", ("pointer", 0): "ptr", ("void", 0): "void"}

INSTRUCTIONS = {
    "float": {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"},
    "signed": {"divide": "sdiv", "remainder": "srem", "shift_right": "ashr"},
    "unsigned": {"divide": "udiv", "remainder": "urem", "shift_right": "lshr"},
    "bool": {"minimum": "and", "maximum": "or"},
}
"""Binary instructions by kind of type and op."""
for _kind in ("signed", "unsigned", "bool"):
    INSTRUCTIONS[_kind] |= {"add": "add", "subtract": "sub", "multiply": "mul", "shift_left": "shl"}
    INSTRUCTIONS[_kind] |= {"and": "and", "or": "or", "xor": "xor"}

INTRINSICS = {
    "float": {
        "abs": "fabs",
        "sqrt": "sqrt",
        "floor": "floor",
        "ceil": "ceil",
        "truncate": "trunc",
        "round_even": "roundeven",
        "fma": "fma",
        "copy_sign": "copysign",
        "minimum": "minimum",
        "maximum": "maximum",
    },
    "signed": {"minimum": "smin", "maximum": "smax", "abs": "abs"},
    "unsigned": {"minimum": "umin", "maximum": "umax"},
}
"""Intrinsics whose operands all have the result's type."""
for _kind in ("signed", "unsigned"):
    INTRINSICS[_kind] |= {"population_count": "ctpop", "count_leading_zeros": "ctlz"}

EXPONENT_INSTRUCTIONS = {
    "scale": ({32: "scalef.ps", 64: "scalef.pd"}, ()),
    "exponent": ({32: "getexp.ps", 64: "getexp.pd"}, ()),
    "mantissa": ({32: "getmant.ps", 64: "getmant.pd"}, ("i32 15",)),
    "integer": ({32: "cvtps2dq", 64: "cvtpd2qq"}, ()),
}
"""AVX-512's names by the width of a lane, and immediate operands.

15 asks for the interval [3/4, 3/2), and for NaN below zero.
"""

PERMUTES = {"v8i32": "avx2.permd", "v16i32": "avx512.permvar.si.512", "v8i64": "avx512.permvar.di.512"}

ATOMIC_UPDATES = {"add": "add", "and": "and", "or": "or", "exchange": "xchg"}

PAUSES = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.hint(i32 1)"}

_BYTES = [
    chr(byte) if chr(byte).isascii() and chr(byte).isalnum() else f"\\{byte:02X}" for byte in range(256)
]


@functools.cache
def type_name(type: Type) -> str:
    scalar = _SCALARS.get((type.kind, type.bits), f"i{type.bits}")
    return scalar if type.lanes == 1 else f"<{type.lanes} x {scalar}>"


@functools.cache
def type_suffix(type: Type) -> str:
    """The type as overloaded intrinsics name it."""
    scalar = f"{'f' if type.is_float else 'i'}{type.bits}"
    return scalar if type.lanes == 1 else f"v{type.lanes}{scalar}"


def number(value: float, type: Type) -> str:
    if type.is_float:
        return "0x" + struct.pack(">d", value).hex()
    if type.kind == "pointer":
        return f"inttoptr (i64 {value} to ptr)" if value else "null"
    return str(value)


def comparison(relation: str, type: Type) -> str:
    if type.is_float:
        return "fcmp une" if relation == "ne" else f"fcmp o{relation}"
    if relation in ("eq", "ne"):
        return f"icmp {relation}"
    return f"icmp {'s' if type.kind == 'signed' else 'u'}{relation}"


def conversion(source: Type, result: Type) -> str | None:
    """The cast instruction, or None between integers that differ only in signedness."""
    if "pointer" in (source.kind, result.kind):
        return "ptrtoint" if source.kind == "pointer" else "inttoptr"
    if source.is_float and result.is_float:
        return "fpext" if result.bits > source.bits else "fptrunc"
    if source.is_float:
        return "fptosi" if result.kind == "signed" else "fptoui"
    if result.is_float:
        return "sitofp" if source.kind == "signed" else "uitofp"
    if result.bits > source.bits:
        return "sext" if source.kind == "signed" else "zext"
    return "trunc" if result.bits < source.bits else None


def resize(name: str, source: Type, result: Type) -> str:
    """The instruction that drops a vector's last lanes, or adds some of no meaning."""
    lanes = ", ".join(f"i32 {lane if lane < source.lanes else 'poison'}" for lane in range(result.lanes))
    vector = type_name(source)
    return f"shufflevector {vector} {name}, {vector} poison, <{result.lanes} x i32> <{lanes}>"


def byte_array(content: bytes) -> str:
    """The bytes as a constant, with its type."""
    return f'[{len(content)} x i8] c"{"".join([_BYTES[byte] for byte in content])}"'
