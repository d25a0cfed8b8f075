import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from codegen.llvm.ptx import ptx_spelling
from tests.support.programs import module_of
from xla_backend.backends.interpreter import InterpreterExecutable


class AssemblyCompiler(xb.LlvmCompiler):
    def __init__(self, **changes):
        self.target = dataclasses.replace(ptx_spelling(80), **changes)

    def capabilities(self, executor):
        return xb.Capabilities(subgroup_size=32, parallel_items=1024)

    def llvm_target(self, executor):
        return self.target

    def build(self, program, executor):
        self.printed = self.assembly(program.source, executor)
        return InterpreterExecutable(program.module)


def test_llvm_selects_gpu_instructions():
    def program(x, y):
        return (x @ x.T).sum(1), lax.fori_loop(0, 9, lambda _, z: jnp.sin(z[::-1]), y)

    module = module_of(program, np.ones((128, 64), np.float32), np.ones(2, np.float32))
    compiler = AssemblyCompiler()
    compiler.compile(module, None, xb.Options())
    assembly = compiler.printed
    assert [x for x in ["ld.global.v", "ld.shared", "shfl.sync", "bar.sync"] if x not in assembly] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"triple": "z80-acme-none"}, "z80-acme-none"),
        ({"triple": 'a"b'}, "is no LLVM triple"),
        ({"cpu": "sm80"}, "has no CPU 'sm80'; did you mean .*sm_80"),
        ({"group_id": "call i32 @llvm.nvvm.nothing()"}, "llvm.nvvm.nothing"),
        ({"group_id": "call i32 @llvm.amdgcn.workgroup.id.x()"}, "Cannot select: .*amdgcn.workgroup.id"),
        ({"group_id": "call i32 @undeclared()"}, "@undeclared"),
        ({"group_id": ""}, "needs group_id"),
        ({"barrier": ""}, "needs barrier, unless max_group_size is 1"),
        ({"subgroup_shuffle": ""}, "needs subgroup_shuffle, unless subgroup_size is 1"),
        ({"barrier": ["fence acquire"]}, "barrier has the type str"),
    ],
)
def test_a_wrong_target_is_an_error(changes, message):
    module = module_of(lax.neg, np.ones(9000, np.float32))
    with pytest.raises(xb.InvalidArgumentError, match=message):
        AssemblyCompiler(**changes).compile(module, None, xb.Options())


def test_llvm_goes_on_after_it_has_crashed():
    compiler = AssemblyCompiler(optimize=True)
    source = "define float @f(float %x) {\n%y = call float @llvm.sin.f32(float %x)\nret float %y\n}"
    with pytest.raises(xb.InvalidArgumentError, match="LLVM cannot compile for nvptx64"):
        compiler.assembly(source, None)
    assert "sqrt.rn.f32" in compiler.assembly(source.replace("sin", "sqrt"), None)
