"""Only compilers that know `ragged_dot` get it. The others get the masked product that JAX would make."""

import numpy as np
import pytest

import xla_backend as xb
from tests.support.opencl_devices import device_with, execute, whole_numbers
from tests.support.programs import run
from tests.support.tiled_example import tiled_backend
from transfer.shape import Shape
from xla_backend.backends.opencl import OpenClCompiler
from xla_backend.hlo import ops
from xla_backend.hlo.ir import Module
from xla_backend.runtime.registry import get_devices

ARGUMENTS = whole_numbers(9, 6), whole_numbers(4, 6, 5), np.int32([4, 1, 1, 7])
MODULE = Module(name="f", entry=ops.trace(lambda *x: ops.ragged_dot(*x, "rows"), map(Shape.of, ARGUMENTS)))


def opcodes_of(module):
    return {x.name for x in module.entry.walk()}


def compile_and_check(device, options):
    executable = device.compile(MODULE, options)
    np.testing.assert_array_equal(execute(device, executable, ARGUMENTS), run(MODULE, *ARGUMENTS))
    return executable


def test_a_library_backend_gets_a_plain_product():
    tiled_backend()
    executable = compile_and_check(get_devices("tiled")[0], xb.Options(cpu_fallback=True, verify=True))
    assert opcodes_of(executable.module) & {"dot_general", "ragged_dot"} == {"dot_general"}


@pytest.mark.parametrize("has_pass", [False, True])
def test_a_kernel_backend_gets_one_if_it_has_passes_of_its_own(has_pass):
    seen = []

    class Compiler(OpenClCompiler):
        def passes(self, executor):
            return [lambda op: seen.append(op.opcode)] if has_pass else []

    executable = compile_and_check(device_with(Compiler), xb.Options(verify=True))
    assert ("ragged_dot" in opcodes_of(executable.module)) != has_pass
    assert "ragged_dot" not in seen


def test_a_device_that_runs_products_itself_gets_one():
    device = device_with(native_ops={"dot_general"})
    module = device.compiler.optimized_module(MODULE, device.executor, xb.Options(verify=True))
    assert [x.name for x in module.entry.walk() if x.opcode == "native_call"] == ["dot_general"]
