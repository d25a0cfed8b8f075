"""Runs functions of kernel values over NumPy arrays."""

import ctypes
import dataclasses

import numpy as np

from codegen.ir import BOOL, POINTER, U8, Builder, KernelModule
from codegen.llvm.jit import load_module
from codegen.targets.host import host_target
from transfer.element_type import ElementType
from xla_backend.lowering.types import memory_type, register_type

HOST = host_target()
PORTABLE = dataclasses.replace(HOST, has_exponent_instructions=False)
PLAIN = dataclasses.replace(PORTABLE, has_fma=False, has_rounding=False, has_half_conversion=False)
TARGETS = {"host": HOST, "portable": PORTABLE, "plain": PLAIN}
"""This processor, with ever fewer of its optional instructions in use."""


def add_map(module, name, function, dtypes, lanes):
    """Adds `void name(count, result, *operands)`, for a count that is a multiple of the lanes."""
    index_type = Builder(KernelModule(module.target), "", []).index_type
    builder = Builder(module, name, [index_type] + [POINTER] * (len(dtypes) + 1), exported=True)
    count, result, *pointers = builder.parameters
    types = [ElementType.from_dtype(dtype) for dtype in dtypes]
    with builder.loop(0, count, lanes) as i:
        operands = [
            builder.load(memory_type(type).with_lanes(lanes), pointer, i).convert(register_type(type))
            for type, pointer in zip(types, pointers, strict=True)
        ]
        value = builder.splat(function(*operands), lanes)
        builder.store(value.convert(U8) if value.type.scalar is BOOL else value, result, i)
    return builder.function


def call_map(native, lanes, arrays, result_dtype):
    count = len(arrays[0])
    padded = [np.concatenate([array, np.zeros(-count % lanes, array.dtype)]) for array in arrays]
    result = np.empty(len(padded[0]), result_dtype)
    native(ctypes.c_int64(len(result)), *(ctypes.c_void_p(array.ctypes.data) for array in [result, *padded]))
    return result[:count]


def compile_map(function, dtypes, result_dtype=None, target=HOST, lanes=8):
    """`function` as a function of arrays."""
    module = KernelModule(target)
    entry = add_map(module, "map", function, dtypes, lanes)
    native = load_module(module).function(entry)
    return lambda *arrays: call_map(native, lanes, arrays, result_dtype or dtypes[0])


def run_map(function, *arrays, **options):
    return compile_map(function, [array.dtype for array in arrays], **options)(*arrays)


def assert_same_bits(actual, expected, *operands):
    """Any NaN equals any other."""
    assert actual.dtype == expected.dtype
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (actual.view(bits) != expected.view(bits)) & ((actual == actual) | (expected == expected))
    assert not wrong.any(), [array[wrong][:5] for array in (*operands, actual, expected)]
