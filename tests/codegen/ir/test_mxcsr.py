import numpy as np
import pytest

from codegen.c import C_TARGET
from codegen.ir import F32, I64, POINTER, U32, Builder, KernelModule, mxcsr
from codegen.llvm.jit import load_module
from codegen.targets.host import host_target

needs_x86 = pytest.mark.skipif(host_target().architecture != "x86_64", reason="only x86-64 flushes")
SMALL = np.float32(2.0**-70)
SUBNORMAL = np.float32(2.0**-140)


def start():
    return Builder(KernelModule(host_target()), "f", [POINTER, I64], exported=True)


def run(builder, *numbers, dtype=np.float32):
    data = np.zeros(8, dtype)
    data[: len(numbers)] = numbers
    load_module(builder.module).function(builder.function)(data.ctypes.data, 3)
    return data.tolist()


@needs_x86
@pytest.mark.parametrize("is_in_loop", [False, True])
def test_arithmetic_stays_on_its_side(is_in_loop):
    builder = start()
    data, count = builder.parameters
    x, y, z = (builder.load(F32, data, number) for number in range(3))
    with builder.loop(0, count if is_in_loop else 1):
        before = x * x
        with builder.flushing_subnormals():
            inside = y * y
            operand = z * 2.0**100
        after = y * y
        for number, value in enumerate([before, inside, operand, after], 3):
            builder.store(value, data, number)
    assert run(builder, SMALL, SMALL, SUBNORMAL)[3:7] == [SUBNORMAL, 0, 0, SUBNORMAL]


@needs_x86
def test_a_value_that_is_only_used_inside_is_made_outside():
    builder = start()
    data, count = builder.parameters
    x = builder.load(F32, data)
    square = x * x
    total = builder.variable(0, F32)
    with builder.flushing_subnormals(), builder.loop(0, count):
        builder.store(square, data, 1)
        total.set(total.value + square)
    builder.store(total.value, data, 2)
    assert run(builder, SMALL)[1:3] == [SUBNORMAL, 0]


@needs_x86
@pytest.mark.parametrize("mode", [mxcsr.DEFAULT, mxcsr.DEFAULT | 0x6000, mxcsr.DEFAULT | 0x8000])
def test_the_mode_is_put_back_even_when_nested(mode):
    builder = start()
    data, _ = builder.parameters
    own = mxcsr.read(builder)
    mxcsr.write(builder.constant(mode, U32))
    with builder.flushing_subnormals():
        with builder.flushing_subnormals():
            builder.store(mxcsr.read(builder), data, 0)
        builder.store(mxcsr.read(builder), data, 1)
    builder.store(mxcsr.read(builder), data, 2)
    mxcsr.write(own)
    assert run(builder, dtype=np.uint32)[:3] == [mode | mxcsr.FLUSHING] * 2 + [mode]


def test_other_targets_get_no_instruction():
    builder = Builder(KernelModule(C_TARGET), "f", [])
    with builder.flushing_subnormals():
        pass
    assert builder.root.instructions == []
