"""The matrix units of 32-bit Arm. Each instruction makes one sum, in an ordinary register."""

from __future__ import annotations

import itertools

from codegen.targets.units import Format, Formats, MatrixUnit

_BYTES: tuple[Format, ...] = ("s8", "u8")


def _smlad_on_bytes(formats: Formats) -> str:
    """Widen the even and the odd bytes of each word to halves. A tile's sums share the widened words."""
    lines = []
    for side, format in zip(("lhs", "rhs"), formats, strict=True):
        widen = f"call i32 @llvm.arm.{format[0]}xtb16"
        lines += [
            f"%{side}_even = {widen}(i32 %{side})",
            f"%{side}_turned = call i32 @llvm.fshr.i32(i32 %{side}, i32 %{side}, i32 8)",
            f"%{side}_odd = {widen}(i32 %{side}_turned)",
        ]
    lines.append("%half = call i32 @llvm.arm.smlad(i32 %lhs_even, i32 %rhs_even, i32 %sums)")
    lines.append("%result = call i32 @llvm.arm.smlad(i32 %lhs_odd, i32 %rhs_odd, i32 %half)")
    return "\n".join(lines)


def _vmladava(format: Format) -> str:
    bits = int(format[1:])
    vector = f"<{128 // bits} x i{bits}>"
    flags = f"i32 {int(format[0] == 'u')}, i32 0, i32 0"  # Whether unsigned; no subtraction; no exchange.
    intrinsic = f"llvm.arm.mve.vmldava.v{128 // bits}i{bits}"
    lines = [
        f"%a = bitcast <4 x i32> %lhs to {vector}",
        f"%b = bitcast <4 x i32> %rhs to {vector}",
        f"%result = call i32 @{intrinsic}({flags}, i32 %sums, {vector} %a, {vector} %b)",
    ]
    return "\n".join(lines)


def _dot(name: str, terms: int, cycles: float, instructions: dict[Formats, str]) -> MatrixUnit:
    return MatrixUnit(
        name=name,
        sums="i32",
        instructions=tuple(instructions.items()),
        rows=1,
        columns=1,
        terms=terms,
        group=terms,
        cycles=cycles,
    )


SMLAD_8 = _dot(
    "smlad-8", 4, 3, {(x, y): _smlad_on_bytes((x, y)) for x, y in itertools.product(_BYTES, _BYTES)}
)
SMLAD_16 = _dot(
    "smlad-16", 2, 1, {("s16", "s16"): "%result = call i32 @llvm.arm.smlad(i32 %lhs, i32 %rhs, i32 %sums)"}
)
HELIUM_8 = _dot("helium-8", 16, 1, {(format, format): _vmladava(format) for format in _BYTES})
HELIUM_16 = _dot("helium-16", 8, 1, {("s16", "s16"): _vmladava("s16")})
"""Bytes of mixed signedness take it too, since its loads can widen them."""
