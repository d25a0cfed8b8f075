"""Loads kernel modules into this process."""

from __future__ import annotations

from collections.abc import Mapping

from codegen.ir.nodes import KernelModule
from codegen.llvm.linker import LoadedCode
from codegen.llvm.parallel_compiler import ParallelCompiler

__all__ = ["LoadedCode", "load_module"]


def load_module(module: KernelModule, symbols: Mapping[str, int] | None = None) -> LoadedCode:
    """Compile a module for this machine and load it. Its data is linked by address, and never printed."""
    exports = [function.name for function in module.functions if function.exported]
    data = {data.name: data.content for data in module.data}
    with ParallelCompiler(module, keeps_bodies=True) as compiler:
        return LoadedCode(compiler.finish(), exports, data, symbols)
