import re

import numpy as np
import pytest

from codegen.llvm.emitter import emit_llvm
from codegen.llvm.jit import load_module
from codegen.llvm.machine_code import emit_assembly
from codegen.targets.host import describe_cpu
from tests.support.matrix_units import UNITS, target_with
from transfer import Shape
from transfer.element_type import BF16, C64, F8E4M3FN, F8E5M2, F32, S8, S32
from xla_backend.hlo import ir, ops
from xla_backend.runtime.profiling import ceilings, host_units
from xla_backend.runtime.registry import get_devices
from xla_backend.runtime.timings import Site

_TRIPLES = {"x86_64": "x86_64-unknown-linux-gnu", "aarch64": "aarch64-unknown-linux-gnu"}
_MULTIPLICATION = re.compile(r"\s(tdp|vdp|vpdp|v?pmadd|[su]dot|\w+mmla)")


@pytest.mark.parametrize("name", [name for name, x in UNITS.items() if x.architectures[0] in _TRIPLES])
def test_the_operations_counted_are_those_that_the_machine_code_does(name):
    offer = UNITS[name]
    unit = offer.unit
    vectors = {16: "", 32: "avx2", 64: "avx512f avx512bw avx512dq avx512vl"}[offer.vector_bytes]
    features = ",".join(f"+{x}" for x in f"{vectors} {offer.features}".split())
    cpu = "x86-64" if offer.architectures[0] == "x86_64" else "generic"
    target = describe_cpu(_TRIPLES[offer.architectures[0]], cpu, features)
    builder, operations = host_units.busy_task(unit, target, 1000)
    assembly = emit_assembly(emit_llvm(builder.module), target)
    loop = re.search(r"^(\.LBB\w+):.*\1$", assembly, re.MULTILINE | re.DOTALL)[0]
    in_a_trip = len(_MULTIPLICATION.findall(loop))
    assert operations == 1000 // in_a_trip * in_a_trip * 2 * unit.rows * unit.columns * unit.terms


@pytest.mark.parametrize("name", UNITS)
def test_a_busy_task_leaves_its_operands_alone(name):
    target = target_with(name)
    builder, _ = host_units.busy_task(target.matrix_units[0], target, 48)
    memory = np.full(2 * host_units.MEMORY_BYTES, 0x3E, np.uint8)
    load_module(builder.module).function(builder.function)(memory.ctypes.data, 0, 0)
    operands, _, *beyond = memory.reshape(4, -1)
    assert (np.array([operands, *beyond]) == 0x3E).all()


@pytest.mark.parametrize(
    ("types", "flops", "expected"),
    [
        ((BF16, BF16), 1, ("bf16 library", (BF16, BF16, BF16, "DEFAULT"))),
        ((S8, S8), 1, ("s8 library", (S8, S8, S32, "DEFAULT"))),
        ((F8E4M3FN, F8E5M2), 1, ("f8e4m3fn by f8e5m2 library", (F8E4M3FN, F8E5M2, BF16, "DEFAULT"))),
        ((F32, F32), 0, None),
        ((F32, S32), 1, None),
        ((C64, C64), 1, None),
        ((F32,), 1, None),
    ],
)
def test_a_library_call_is_rated_by_the_types_of_its_factors(types, flops, expected, monkeypatch):
    monkeypatch.setattr(ceilings, "_product_flops", lambda device, threads, kind: kind)
    operands = [ops.parameter(Shape(type, (4, 4))) for type in types]
    call = ops.native_call(ir.Instruction("acme.product", operands[0].shape, operands), flops)
    assert ceilings._unit_ceiling(get_devices("cpu")[0], None, Site(instruction=call)) == expected
