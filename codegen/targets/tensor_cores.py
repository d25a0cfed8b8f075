"""NVIDIA's tensor cores as matrix units. The layouts are those that the PTX manual gives for `mma.sync`."""

from __future__ import annotations

import itertools

from codegen.targets.units import Format, FragmentLayout, FragmentLayouts, MatrixUnit

_LINES = (1, 0), (2, 0), (4, 0)
"""The upper three bits of an item's number choose among eight rows, or eight columns."""
_CONSTRAINTS = {"float": "f", "i32": "r"}


def _layouts(group: int) -> FragmentLayouts:
    """For operands that have so many terms in a word."""
    items = (0, group), (0, 2 * group), *_LINES
    word = tuple((0, 1 << bit) for bit in range(group.bit_length() - 1))
    return FragmentLayouts(
        lhs=FragmentLayout(items, (*word, (8, 0), (0, 4 * group))),
        rhs=FragmentLayout(items, (*word, (0, 4 * group))),
        sums=FragmentLayout(((0, 2), (0, 4), *_LINES), ((0, 1), (8, 0))),
    )


def elements_of(name: str, type: str, count: int) -> tuple[list[str], list[str]]:
    """LLVM instructions that take a vector apart, since assembly takes scalars, and those as arguments."""
    lines = [f"%{name}{n} = extractelement <{count} x {type}> %{name}, i32 {n}" for n in range(count)]
    return lines, [f"{type} %{name}{n}" for n in range(count)]


def vector_from(assembly: str, type: str, count: int) -> list[str]:
    """LLVM instructions that call assembly, and make `%result` of the scalars that it gives."""
    results = f"{{{', '.join([type] * count)}}}"
    lines = [f"%made = call {results} {assembly}"]
    vectors = ["poison", *(f"%upto{n}" for n in range(count - 1)), "%result"]
    for n, (before, after) in enumerate(itertools.pairwise(vectors)):
        lines.append(f"%made{n} = extractvalue {results} %made, {n}")
        lines.append(f"{after} = insertelement <{count} x {type}> {before}, {type} %made{n}, i32 {n}")
    return lines


def _mma(shape: str, types: str, total: str) -> str:
    """The LLVM instructions around one `mma.sync`."""
    lines, arguments = [], []
    for operand in ("lhs", "i32", 4), ("rhs", "i32", 2), ("sums", total, 4):
        own_lines, own_arguments = elements_of(*operand)
        lines += own_lines
        arguments += own_arguments
    registers = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    constraints = [f"={_CONSTRAINTS[total]}"] * 4 + ["r"] * 6 + [_CONSTRAINTS[total]] * 4
    assembly = f'"mma.sync.aligned.{shape}.row.col.{types} {registers};", "{",".join(constraints)}"'
    return "\n  ".join([*lines, *vector_from(f"asm {assembly}({', '.join(arguments)}) convergent", total, 4)])


_HALVES: tuple[Format, ...] = ("bf16", "f16")
_BYTES: tuple[Format, ...] = ("s8", "u8")

HALF_TENSOR_CORE = MatrixUnit(
    name="mma.m16n8k16",
    sums="f32",
    instructions=tuple(((x, x), _mma("m16n8k16", f"f32.{x}.{x}.f32", "float")) for x in _HALVES),
    rows=16,
    columns=8,
    terms=16,
    group=2,
    cycles=8,
    keeps_subnormals=False,  # The manual leaves that open.
    fragments=_layouts(2),
)
TENSOR_CORES = (
    HALF_TENSOR_CORE,
    MatrixUnit(
        name="mma.m16n8k32",
        sums="i32",
        instructions=tuple(
            ((x, y), _mma("m16n8k32", f"s32.{x}.{y}.s32", "i32")) for x in _BYTES for y in _BYTES
        ),
        rows=16,
        columns=8,
        terms=32,
        group=4,
        cycles=8,
        fragments=_layouts(4),
    ),
)
"""Those of every GPU from sm_80 on."""
_TF32_ITEMS = (0, 2), (0, 4), *_LINES
TF32_TENSOR_CORE = MatrixUnit(
    name="mma.m16n8k8",
    sums="f32",
    instructions=((("tf32", "tf32"), _mma("m16n8k8", "f32.tf32.tf32.f32", "float")),),
    rows=16,
    columns=8,
    terms=8,
    group=1,
    cycles=8,
    keeps_subnormals=False,
    fragments=_layouts(1)._replace(
        lhs=FragmentLayout(_TF32_ITEMS, ((8, 0), (0, 1))), rhs=FragmentLayout(_TF32_ITEMS, ((0, 1),))
    ),
)
"""They have this too. Its terms are numbered unlike the manual's, so that they lie where the sums do."""
