"""Hopper's `wgmma`, by which four warps multiply their registers by a tile in shared memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from codegen.targets.tensor_cores import HALF_TENSOR_CORE, elements_of, vector_from
from codegen.targets.units import AsyncUnit, Format

_ATOM_UNITS = 64
"""Eight rows of 128 bytes, in the units of 16 bytes in which a descriptor counts."""
_UPPER_DESCRIPTOR = 1 << 30 | _ATOM_UNITS
"""The swizzle of 128 bytes, and the distance from one atom to the next."""
_SHARED_ADDRESS = """%shared = addrspacecast ptr %tiles to ptr addrspace(3)
  %start = ptrtoint ptr addrspace(3) %shared to i32"""


def _assembly(text: str, constraints: Sequence[str] = (), arguments: Sequence[str] = ()) -> str:
    listed = ",".join([*constraints, "~{memory}"])
    return f'asm sideeffect "{text}", "{listed}"({", ".join(arguments)}) convergent'


def _statement(text: str) -> str:
    return f"call void {_assembly(text)}"


def _on_sums(text: str, count: int, adds: bool, words: Sequence[str] = ()) -> list[str]:
    """Assembly that writes `count` sums. If it `adds`, it finds `%sums` in the same registers."""
    lines, sums = elements_of("sums", "float", count) if adds else ([], [])
    constraints = ["=f"] * count + ["r"] * len(words) + [str(n) for n in range(len(sums))]
    call = _assembly(text, constraints, [*words, *sums])
    return [*lines, *vector_from(call, "float", count)]


@functools.cache
def _multiply(format: Format, columns: int, is_transposed: bool, adds: bool) -> str:
    count = columns // 2
    sums, lhs = (", ".join(f"${n}" for n in x) for x in (range(count), range(count, count + 4)))
    text = (
        f"{{ .reg .b64 tile; mov.b64 tile, {{${count + 4}, {_UPPER_DESCRIPTOR}}}; "
        f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{format}.{format} "
        f"{{{sums}}}, {{{lhs}}}, tile, {adds:d}, 1, 1, {is_transposed:d}; }}"
    )
    lines, words = elements_of("lhs", "i32", 4)
    place = [_SHARED_ADDRESS, "%first = lshr i32 %start, 4", "%lower = add i32 %first, %place"]
    return "\n  ".join([*place, *lines, *_on_sums(text, count, adds, [*words, "i32 %lower"])])


@functools.cache
def _settle(count: int) -> str:
    return "\n  ".join(_on_sums("", count, adds=True))


_COPY = f"""{_SHARED_ADDRESS}
  %target = add i32 %start, %offset
  %global = addrspacecast ptr %source to ptr addrspace(1)
  call void """ + _assembly(
    "{ .reg .pred blank; setp.eq.u32 blank, $2, 0; cp.async.cg.shared.global [$0], [$1], 16, blank; }",
    ["r", "l", "r"],
    ["i32 %target", "ptr addrspace(1) %global", "i32 %is_read"],
)

WARPGROUPS = AsyncUnit(
    unit=HALF_TENSOR_CORE._replace(name="wgmma.m64k16", cycles=4),
    subgroups=4,
    shared_bytes=227 << 10,
    multiply=_multiply,
    begin=_statement("wgmma.fence.sync.aligned;"),
    commit=_statement("wgmma.commit_group.sync.aligned;"),
    waits=tuple(_statement(f"wgmma.wait_group.sync.aligned {pending};") for pending in (0, 1)),
    settle=_settle,
    copy=_COPY,
    finish_copies=_statement("cp.async.wait_all; fence.proxy.async.shared::cta;"),
)
"""Only sm_90 has it, under the target sm_90a, which also allows so much static shared memory."""
