"""x86-64's control register for floats, which holds a thread's rounding mode and its way with subnormals."""

from __future__ import annotations

from typing import TYPE_CHECKING

from codegen.ir.nodes import Value
from codegen.ir.types import U32, VOID

if TYPE_CHECKING:
    from codegen.ir.builder import Builder

DEFAULT = 0x1F80
"""Round to nearest, keep subnormals, trap nothing."""
FLUSHING = 0x8040
"""The two bits that make subnormal results and subnormal operands count as zero."""


def read(builder: Builder) -> Value:
    place = builder.local(U32, 1)
    builder.spelled("call void @llvm.x86.sse.stmxcsr(ptr %place)", VOID, place=place)
    return builder.load(U32, place)


def write(mode: Value) -> None:
    builder = mode.builder
    place = builder.local(U32, 1)
    builder.store(mode, place)
    builder.spelled("call void @llvm.x86.sse.ldmxcsr(ptr %place)", VOID, place=place)
