"""The matrix units of x86-64, AArch64 and WebAssembly. Adding one takes a record and a row of `OFFERS`."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from codegen.targets.arm32_units import HELIUM_8, HELIUM_16, SMLAD_8, SMLAD_16
from codegen.targets.units import MatrixUnit, TileRegisters


def _call(
    intrinsic: str, lanes: int, element: str, sums: str = "i32", operands: str = "lhs rhs", adds: bool = True
) -> str:
    """The text of an intrinsic on two registers of `element`s. Unless it `adds`, it takes no sums."""
    words, total = f"<{lanes} x i32>", f"<{lanes} x {sums}>"
    factors = f"<{lanes * (4 if element == 'i8' else 2)} x {element}>"
    first, second = operands.split()
    lines = [f"%a = bitcast {words} %{first} to {factors}", f"%b = bitcast {words} %{second} to {factors}"]
    if adds:
        lines.append(f"%result = call {total} @llvm.{intrinsic}({total} %sums, {factors} %a, {factors} %b)")
    else:
        lines.append(f"%terms = call {total} @llvm.{intrinsic}({factors} %a, {factors} %b)")
        lines.append(f"%result = add {total} %sums, %terms")
    return "\n".join(lines)


def _pairs(name: str, intrinsic: str, lanes: int, cycles: float, adds: bool = False) -> MatrixUnit:
    """A unit that multiplies the signed halves of words."""
    return MatrixUnit(
        name=name,
        sums="i32",
        instructions=((("s16", "s16"), _call(intrinsic, lanes, "i16", adds=adds)),),
        rows=1,
        columns=lanes,
        terms=2,
        group=2,
        cycles=cycles,
        is_lanewise=True,
    )


def _vnni(name: str, lanes: int) -> MatrixUnit:
    """Its first operand is unsigned and its second signed."""
    intrinsic = f"x86.avx512.vpdpbusd.{32 * lanes}"
    return MatrixUnit(
        name=name,
        sums="i32",
        instructions=(
            (("u8", "s8"), _call(intrinsic, lanes, "i8")),
            (("s8", "u8"), _call(intrinsic, lanes, "i8", operands="rhs lhs")),
        ),
        rows=1,
        columns=lanes,
        terms=4,
        group=4,
        cycles=0.5,
        is_lanewise=True,
    )


AVX512_BF16 = MatrixUnit(
    name="avx512-bf16",
    sums="f32",
    instructions=((("bf16", "bf16"), _call("x86.avx512bf16.dpbf16ps.512", 16, "bfloat", "float")),),
    rows=1,
    columns=16,
    terms=2,
    group=2,
    cycles=0.5,
    is_lanewise=True,
    keeps_subnormals=False,
)

_AMX_TILES = TileRegisters(
    registers=8,
    # Palette 1, and then for each of 16 possible tiles the bytes in a row, and the rows.
    configuration=bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8]),
    set_up="call void @llvm.x86.ldtilecfg(ptr %address)",
    release="call void @llvm.x86.tilerelease()",
    clear="call void @llvm.x86.tilezero(i8 %tile)",
    load="call void @llvm.x86.tileloadd64(i8 %tile, ptr %address, i64 %pitch)",
    stream="call void @llvm.x86.tileloaddt164(i8 %tile, ptr %address, i64 %pitch)",
    store="call void @llvm.x86.tilestored64(i8 %tile, ptr %address, i64 %pitch)",
    permission="amx",
)


def _on_tiles(instruction: str) -> str:
    return f"call void @llvm.x86.{instruction}(i8 %sums, i8 %lhs, i8 %rhs)"


AMX_BF16 = MatrixUnit(
    name="amx-bf16",
    sums="f32",
    instructions=((("bf16", "bf16"), _on_tiles("tdpbf16ps")),),
    rows=16,
    columns=16,
    terms=32,
    group=2,
    cycles=24,  # It issues every 16, but waits for its loads.
    keeps_subnormals=False,
    tiles=_AMX_TILES,
)
AMX_INT8 = MatrixUnit(
    name="amx-int8",
    sums="i32",
    instructions=(
        (("s8", "s8"), _on_tiles("tdpbssd")),
        (("s8", "u8"), _on_tiles("tdpbsud")),
        (("u8", "s8"), _on_tiles("tdpbusd")),
        (("u8", "u8"), _on_tiles("tdpbuud")),
    ),
    rows=16,
    columns=16,
    terms=64,
    group=4,
    cycles=24,
    tiles=_AMX_TILES,
)

SDOT = MatrixUnit(
    name="sdot",
    sums="i32",
    instructions=(
        (("s8", "s8"), _call("aarch64.neon.sdot.v4i32.v16i8", 4, "i8")),
        (("u8", "u8"), _call("aarch64.neon.udot.v4i32.v16i8", 4, "i8")),
    ),
    rows=1,
    columns=4,
    terms=4,
    group=4,
    cycles=0.5,
    is_lanewise=True,
)
SMMLA = MatrixUnit(
    name="smmla",
    sums="i32",
    instructions=(
        (("s8", "s8"), _call("aarch64.neon.smmla.v4i32.v16i8", 4, "i8")),
        (("u8", "u8"), _call("aarch64.neon.ummla.v4i32.v16i8", 4, "i8")),
        (("u8", "s8"), _call("aarch64.neon.usmmla.v4i32.v16i8", 4, "i8")),
    ),
    rows=2,
    columns=2,
    terms=8,
    group=8,
    cycles=0.5,
)
BFMMLA = MatrixUnit(
    name="bfmmla",
    sums="f32",
    instructions=((("bf16", "bf16"), _call("aarch64.neon.bfmmla", 4, "bfloat", "float")),),
    rows=2,
    columns=2,
    terms=4,
    group=4,
    cycles=1,
    keeps_subnormals=False,
)


class Offer(NamedTuple):
    """Which processors have a unit, and gain from it."""

    unit: MatrixUnit
    architectures: tuple[str, ...]
    """How their triples begin."""
    vector_bytes: int
    """The width of the vectors that their kernels use."""
    features: str = ""
    """LLVM's names for what they need."""


_X86, _ARM = ("x86_64",), ("aarch64", "arm64")
OFFERS = (
    Offer(AMX_BF16, _X86, 64, "amx-tile amx-bf16"),
    Offer(AMX_INT8, _X86, 64, "amx-tile amx-int8"),
    # Only AMD's cores have SSE4a. On Intel's, `vdpbf16ps` does no more in a cycle than two multiply-adds.
    Offer(AVX512_BF16, _X86, 64, "avx512bf16 sse4a"),
    Offer(_vnni("avx512-vnni", 16), _X86, 64, "avx512vnni"),
    Offer(_pairs("avx512-vnni-16", "x86.avx512.vpdpwssd.512", 16, 0.5, adds=True), _X86, 64, "avx512vnni"),
    Offer(_pairs("avx512-pmaddwd", "x86.avx512.pmaddw.d.512", 16, 1), _X86, 64),
    Offer(_vnni("avx-vnni", 8), _X86, 32, "avxvnni"),
    Offer(_pairs("avx-vnni-16", "x86.avx512.vpdpwssd.256", 8, 0.5, adds=True), _X86, 32, "avxvnni"),
    Offer(_pairs("avx2-pmaddwd", "x86.avx2.pmadd.wd", 8, 0.7), _X86, 32),
    Offer(_pairs("sse2-pmaddwd", "x86.sse2.pmadd.wd", 4, 0.7), _X86, 16),
    Offer(SMMLA, _ARM, 16, "i8mm"),
    Offer(BFMMLA, _ARM, 16, "bf16"),
    Offer(SDOT, _ARM, 16, "dotprod"),
    Offer(_pairs("wasm-dot", "wasm.dot", 4, 0.7), ("wasm",), 16),
    *(Offer(unit, ("thumb",), 16, "mve") for unit in (HELIUM_8, HELIUM_16)),
    *(Offer(unit, ("armv",), width, "dsp v6") for unit in (SMLAD_8, SMLAD_16) for width in (0, 16)),
    *(Offer(unit, ("thumb",), width, "dsp v6t2") for unit in (SMLAD_8, SMLAD_16) for width in (0, 16)),
)


def offers_for(architecture: str, vector_bytes: int) -> list[Offer]:
    """The units that a processor of this kind may have."""
    return [x for x in OFFERS if architecture.startswith(x.architectures) and x.vector_bytes == vector_bytes]


def units_with(architecture: str, vector_bytes: int, features: Collection[str]) -> tuple[MatrixUnit, ...]:
    """The units of a processor whose features are all known."""
    offers = offers_for(architecture, vector_bytes)
    return tuple(offer.unit for offer in offers if set(offer.features.split()) <= set(features))
