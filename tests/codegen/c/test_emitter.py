import dataclasses
import itertools

import numpy as np
import pytest

from codegen.c import C_TARGET, emit_c
from codegen.c.opencl import emit_opencl
from codegen.ir import F32, I32, I64, POINTER, U8, U16, VOID, Builder, KernelModule
from codegen.llvm.jit import load_module
from tests.support.accuracy import arguments
from tests.support.c_compiler import SANITIZED, STRICT, CLibrary, needs_gcc
from tests.support.lanewise import HOST, add_map, assert_same_bits, call_map
from tests.support.math_module import add_math_library
from transfer.element_type import ELEMENT_TYPES
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.lowering.elementwise import lower_elementwise

PLAIN = dataclasses.replace(C_TARGET, triple=HOST.triple)
SCALAR_HOST = dataclasses.replace(
    HOST, vector_bytes=0, has_exponent_instructions=False, has_half_conversion=False
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_maps_agree(libraries, function, arrays, result_dtype):
    results = [call_map(library.function(function), 1, arrays, result_dtype) for library in libraries]
    assert_same_bits(*results, *arrays)


@needs_gcc
@pytest.mark.parametrize(
    ("target", "options"),
    [
        (PLAIN, STRICT + SANITIZED),
        (SCALAR_HOST, STRICT),
        # Outside its ISO modes, gcc contracts wherever it can.
        (PLAIN, ["-O2", "-march=native"]),
    ],
    ids=["plain", "host", "contracting"],
)
def test_math_has_the_bits_that_llvm_gives(target, options, tmp_path):
    module = KernelModule(target)
    functions = add_math_library(module, lanes=1)
    libraries = CLibrary(module, tmp_path, options), load_module(module)
    operands = {dtype: arguments("pow", dtype, 6000) for dtype in (np.float32, np.float64)}
    for function, dtype, arity in functions:
        assert_maps_agree(libraries, function, operands[dtype][:arity], dtype)


@needs_gcc
def test_integer_ops_wrap_as_in_llvm(tmp_path):
    binary = ["add", "subtract", "multiply", "divide", "remainder", "power", "minimum", "shift_left"]
    binary += ["shift_right_arithmetic", "shift_right_logical"]
    module, cases = KernelModule(PLAIN), []
    for type in (ELEMENT_TYPES[name] for name in ("s8", "u16", "s32", "u32", "s64", "u64")):
        info = np.iinfo(type.dtype)
        values = np.array([0, 1, 2, 7, 31, 32, 64, info.min, info.max - 1, info.max], type.dtype)
        pairs = [grid.ravel() for grid in np.meshgrid(*[np.concatenate([values, ~values])] * 2)]
        x, real = ops.parameter(Shape(type)), ops.parameter(Shape(ELEMENT_TYPES["f32"]))
        instructions = [(ops.elementwise(opcode, x, x), pairs) for opcode in binary]
        instructions += [
            (ops.elementwise(op, x), pairs[:1]) for op in ("abs", "popcnt", "count_leading_zeros")
        ]
        instructions += [(ops.compare(x, "LT", x), pairs), (ops.convert(x, real.element_type), pairs[:1])]
        instructions += [(ops.convert(real, type), arguments("exp", np.float32, 600))]
        for instruction, arrays in instructions:

            def lower(*operands, instruction=instruction):
                return lower_elementwise(instruction, operands)

            function = add_map(module, f"case_{len(cases)}", lower, [array.dtype for array in arrays], 1)
            cases.append((function, arrays, instruction.element_type.dtype))
    libraries = CLibrary(module, tmp_path, STRICT + SANITIZED), load_module(module)
    for case in cases:
        assert_maps_agree(libraries, *case)


def start(parameter_types, result_type=I64):
    return Builder(KernelModule(PLAIN), "f", parameter_types, result_type, exported=True)


def both(builder, folder):
    libraries = CLibrary(builder.module, folder, STRICT + SANITIZED), load_module(builder.module)
    return [library.function(builder.function) for library in libraries]


@needs_gcc
def test_control_flow(tmp_path):
    builder = start([I64, I64])
    limit, stride = builder.parameters
    total, rounds = builder.variable(0), builder.variable(0)
    with builder.forever():
        before = total.value
        rounds.set(rounds.value + 1)
        with builder.loop(1, stride, 2) as i:
            with builder.if_((i % 3).eq(0)):
                total.set(total.value + before)
            with builder.else_():
                total.set(total.value + i)
                builder.break_if(total.value > limit)
        with builder.if_(rounds.value > 5):
            builder.return_(-total.value)
    builder.return_(total.value * 10 + rounds.value)
    inputs = list(itertools.product([0, 20, 1000], range(9)))
    from_c, from_llvm = ([function(*pair) for pair in inputs] for function in both(builder, tmp_path))
    assert from_c == from_llvm
    assert {11, 0, -6} <= set(from_c)


@needs_gcc
def test_memory_and_calls(tmp_path):
    builder = start([POINTER, I64])
    module, (buffer, n) = builder.module, builder.parameters
    triple = Builder(module, "triple", [I64], I64)
    triple.return_(triple.parameters[0] * 3)
    table = builder.address_of(module.add_data(np.arange(10, 20, dtype=np.int64)))
    scratch = builder.local(I64, 3)
    builder.store(builder.load(I64, table, n + 1), scratch, 1)
    builder.prefetch(table, n - 1000, I64)
    builder.store(builder.constant(1.0, F32), buffer)
    builder.store(builder.load(I32, buffer) + 1, buffer, 1)
    with builder.if_(n > 1):
        builder.store(n.convert(I32), buffer, 2)
    heap = builder.call(module.external("malloc", [I64], POINTER), 8)
    builder.store(scratch, heap)
    second = builder.load(I64, builder.load(POINTER, heap), 1, since=builder.fence())
    builder.call(module.external("free", [POINTER]), heap)
    nothing = builder.load(U8, n.convert(POINTER), mask=n < 0).convert(I64)
    tripled = builder.call_indirect(builder.address_of(triple.function), I64, second)
    builder.return_(builder.call(triple.function, tripled) + nothing)
    for function in both(builder, tmp_path):
        for n in (1, 2):
            words = np.zeros(3, np.int32)
            assert function(words.ctypes.data, n) == 9 * (11 + n)
            assert words.tolist() == [0x3F800000, 0x3F800001, 2 * (n - 1)]


UNPRINTABLE = {
    "atomic_load": lambda builder, word: builder.atomic_load(I64, word),
    "atomic_store": lambda builder, word: builder.atomic_store(builder.index(1), word),
    "atomic_update": lambda builder, word: builder.atomic_update("add", word, builder.index(1)),
    "compare_exchange": lambda builder, word: builder.compare_exchange(word, word, word),
    "pause": lambda builder, word: builder.pause(),
    "copy": lambda builder, word: builder.copy(word, word, 0),
    "half_to_float": lambda builder, word: builder.store(
        builder.half_to_float(builder.load(U16, word)), word
    ),
    "float_to_half": lambda builder, word: builder.store(
        builder.float_to_half(builder.load(F32, word)), word
    ),
}


@pytest.mark.parametrize("emit", [emit_c, emit_opencl])
@pytest.mark.parametrize("op", UNPRINTABLE)
def test_an_op_that_c_lacks_is_refused_and_never_dropped(op, emit):
    builder = start([POINTER], VOID)
    UNPRINTABLE[op](builder, *builder.parameters)
    with pytest.raises(TypeError, match=f"the op {op} cannot be printed as C"):
        emit(builder.module)


@needs_gcc
def test_dead_code_and_tautologies_raise_no_warning(tmp_path):
    builder = start([I64, POINTER])
    x, pointer = builder.parameters
    unread = builder.variable(x * 12345)
    with builder.loop(0, x):
        unread.set(unread.value + builder.load(I64, pointer))
    builder.local(I64, 4)
    builder.address_of(builder.module.add_data(b"unused"))
    Builder(builder.module, "uncalled", [])
    y = x + 1
    builder.return_((y < y).convert(I64) + builder.maximum(x, x) + ((x > 0) <= True).convert(I64))
    assert not any(word in emit_c(builder.module) for word in ("12345", "uncalled", "data0"))
    assert [function(0, None) for function in both(builder, tmp_path)] == [1, 1]


def test_vectors_are_refused():
    builder = start([POINTER], VOID)
    builder.store(builder.constant(1, F32.with_lanes(4)), builder.parameters[0])
    with pytest.raises(TypeError, match="no vector type f32x4"):
        emit_c(builder.module)
