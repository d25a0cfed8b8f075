import numpy as np
import pytest

from codegen.ir import F32, Builder, KernelModule
from codegen.llvm.emitter import emit_llvm
from codegen.llvm.machine_code import ObjectJob
from codegen.targets.target import Target
from tests.support.elf import undefined_symbols
from tests.support.hosts import HOSTS
from tests.support.math_module import add_math_library


def undefined_in(module):
    job = ObjectJob(emit_llvm(module), module.target)
    job.run()
    return undefined_symbols(job.result())


@pytest.mark.parametrize("target", HOSTS.values(), ids=HOSTS)
@pytest.mark.parametrize("lanes", [1, 4])
def test_math_needs_no_library(target, lanes):
    module = KernelModule(target)
    add_math_library(module, lanes)
    assert undefined_in(module) == set()


def test_a_library_call_would_be_seen():
    builder = Builder(KernelModule(HOSTS["x86-64"]), "f", [F32], F32, exported=True)
    builder.return_(builder.unary("floor", builder.parameters[0]))
    assert undefined_in(builder.module) == {"floorf"}


def test_single_precision_uses_no_doubles():
    module = KernelModule(Target(triple="thumbv7em-unknown-none-eabihf", pointer_bits=32))
    add_math_library(module, lanes=1, dtypes=[np.float32])
    assert "double" not in emit_llvm(module)
