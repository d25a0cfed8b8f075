"""The kernel IR and its builder."""

# ruff: noqa: F401

from codegen.ir.builder import Builder
from codegen.ir.nodes import Data, Function, KernelModule, Operand, Value, Variable
from codegen.ir.types import BOOL, F32, F64, I8, I16, I32, I64, POINTER, U8, U16, U32, U64, VOID, Type
