"""The walkthrough shows what the compiler really makes of its module."""

import re

import pytest

import xla_backend as xb
from codegen.ir.printer import print_kernels
from codegen.llvm.emitter import emit_llvm
from codegen.llvm.machine_code import emit_assembly
from tests.support.hosts import HOSTS
from tests.support.repository import ROOT
from xla_backend.backends.native.pipeline import cpu_passes
from xla_backend.backends.native.program import emit_program
from xla_backend.hlo.printer import print_module
from xla_backend.importer import import_module

BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "walkthrough.md").read_text(), re.DOTALL))


@pytest.fixture(scope="module")
def stages():
    target = HOSTS["avx512"]
    module = import_module(BLOCKS["mlir"])
    optimized = xb.Compiler.run_pipeline(cpu_passes(target), module, xb.Options())
    kernels = emit_program(optimized, target).kernels
    return {
        "hlo": print_module(module),
        "optimized": print_module(optimized),
        "kernel": print_kernels(kernels),
        "llvm": emit_llvm(kernels),
        "asm": emit_assembly(emit_llvm(kernels), target, False),
    }


@pytest.mark.parametrize("stage", ["hlo", "optimized", "kernel", "llvm", "asm"])
def test_the_excerpt_is_in_the_output(stage, stages):
    assert BLOCKS[stage] in re.sub(r", source=.*", "", stages[stage])
