"""Prints scalar kernel IR as C."""

from codegen.c.emitter import emit_c
from codegen.targets.target import Target

C_TARGET = Target(triple="c-unknown-unknown-unknown", byte_order="any")
"""Any processor with 64-bit pointers. Its math calls only fabs, copysign and sqrt."""

__all__ = ["C_TARGET", "emit_c"]
