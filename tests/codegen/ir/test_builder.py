import numpy as np
import pytest

from codegen.ir import F32, I32, I64, POINTER, Builder, KernelModule
from codegen.llvm.jit import LoadedCode, load_module
from codegen.llvm.parallel_compiler import ParallelCompiler
from codegen.targets.host import host_target


def start(parameter_types, result_type=I64):
    return Builder(KernelModule(host_target()), "f", parameter_types, result_type, exported=True)


def finish(builder):
    return load_module(builder.module).function(builder.function)


def test_variables_flow_through_loops_branches_and_breaks():
    builder = start([I64])
    number, steps = builder.variable(builder.parameters[0]), builder.variable(0)
    with builder.forever():
        builder.break_if(number.value.eq(1))
        with builder.if_((number.value & 1).eq(0)):
            number.set(number.value >> 1)
        with builder.else_():
            number.set(number.value * 3 + 1)
        steps.set(steps.value + 1)
    builder.return_(steps.value)
    assert list(map(finish(builder), [1, 6, 27])) == [0, 8, 111]


def test_a_counted_loop_may_not_run():
    builder = start([I64])
    total = builder.variable(7)
    with builder.loop(2, builder.parameters[0], 3) as i:
        total.set(total.value + i)
    builder.return_(total.value)
    assert list(map(finish(builder), [0, 2, 3, 9])) == [7, 7, 9, 22]


def test_invariants_leave_loops_but_not_branches():
    builder = start([I64])
    (x,) = builder.parameters
    with builder.loop(0, x):
        assert (x * x).block is builder.root
        with builder.if_(x > 3):
            assert (x * 5).block is builder.block


@pytest.mark.parametrize("lanes", [1, 3, 8, 13])
def test_masked_and_gathered_accesses(lanes):
    builder = start([POINTER, POINTER])
    source, destination = builder.parameters
    lane = builder.constant_vector(range(lanes), I32)
    masked = builder.load(F32.with_lanes(lanes), source, 1, mask=lane + builder.load(I32, source) < 2)
    builder.store(masked + builder.gather(F32, source, lane * 2), destination)
    builder.return_(0)
    data, result = np.arange(32, dtype=np.float32), np.zeros(lanes, np.float32)
    finish(builder)(data.ctypes.data, result.ctypes.data)
    np.testing.assert_array_equal(result, [2 * i + (i + 1 if i < 2 else 0) for i in range(lanes)])


@pytest.mark.parametrize("count", [4, 4000])
def test_data_and_locals(count):
    builder = start([I64])
    table = builder.address_of(builder.module.add_data(np.arange(count, dtype=np.int64) * 3))
    slot = builder.local(I64, 1)
    builder.store(builder.load(I64, table, builder.parameters[0]), slot)
    builder.return_(builder.load(I64, slot))
    with ParallelCompiler(builder.module) as compiler:
        objects = compiler.finish(promote_locals=True)
    library = LoadedCode(objects, ["f"], {data.name: data.content for data in builder.module.data})
    assert library.function(builder.function)(count - 1) == 3 * (count - 1)


def test_mixed_types_are_refused():
    builder = start([I64, F32])
    with pytest.raises(TypeError, match="expected s64, got f32"):
        builder.parameters[0] + builder.parameters[1]
