"""Loading code does not depend on where the system has room for it. A failure ends the process."""

import ctypes

import numpy as np
import pytest

from codegen.ir import F64, POINTER, Builder, KernelModule
from codegen.llvm.emitter import emit_llvm_part
from codegen.llvm.jit import LoadedCode
from codegen.llvm.machine_code import ObjectJob
from codegen.targets.host import host_target
from tests.support.address_space import scattered_holes
from xla_backend.tools.scaffold.template.xb_acme.driver import Code


def object_of(builder):
    job = ObjectJob(emit_llvm_part(builder.module, [builder.function]), host_target())
    job.run()
    return job.result()


def scaling(module):
    """Its factor lies in a section of constants, apart from its code."""
    builder = Builder(module, "scale", [F64], F64, exported=True)
    builder.return_(builder.parameters[0] * 1.25)
    return builder


@pytest.mark.parametrize("page_count", [1, 2, 3, 4])
def test_code_reaches_its_constants_and_data_and_other_objects(page_count):
    module = KernelModule(host_target())
    scale, main = scaling(module), Builder(module, "main", [F64], F64, exported=True)
    data, pointer = module.add_data(np.array([100.0])), main.local(POINTER, 1)
    main.store(main.address_of(scale.function), pointer)
    once = main.call(scale.function, main.parameters[0] + 0.5)
    twice = main.call_indirect(main.load(POINTER, pointer), F64, once)
    main.return_(twice + main.load(F64, main.address_of(data)))
    objects = [object_of(scale), object_of(main)]
    with scattered_holes(page_count):
        library = LoadedCode(objects, ["main"], {data.name: data.content})
    assert library.function(main.function)(15.5) == 125


def test_a_new_backend_reaches_its_constants():
    object_code = object_of(scaling(KernelModule(host_target())))
    with scattered_holes(1):
        code = Code(object_code, ["scale"])
    assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(code.addresses["scale"])(4) == 5
