"""Cold functions compile for every host, whichever runs the test. A failure ends the process."""

import numpy as np
import pytest

from codegen.ir import F32, F64, I16, I64, POINTER, Builder, KernelModule
from codegen.llvm.jit import LoadedCode
from codegen.llvm.parallel_compiler import ParallelCompiler
from codegen.targets.host import host_target
from tests.support.elf import undefined_symbols
from tests.support.hosts import HOSTS

CONVERSIONS = [(I64, F32), (I64, F64), (I16, F64), (F64, I64), (I16, I16), (F32, F32)]
NUMPY_TYPES = {I16: np.int16, I64: np.int64, F32: np.float32, F64: np.float64}
PICKS = {
    "each lane six times": [lane // 6 * 3 for lane in range(24)],
    "each lane twice": [lane // 2 for lane in range(12)],
    "three lanes six times": [0, 1, 2] * 6,
    "three lanes eight times": [0, 1, 2] * 8,
}
ROWS = 3


def spreads(target, picks):
    """The objects and functions that convert these lanes of overlapping rows, for each of `CONVERSIONS`."""
    module = KernelModule(target)
    for number, (source, result) in enumerate(CONVERSIONS):
        builder = Builder(module, f"spread{number}", [POINTER, POINTER], exported=True)
        builder.function.is_cold = True
        for row in range(ROWS):
            loaded = builder.load(source.with_lanes(max(picks) + 1), builder.parameters[0], row)
            spread = builder.shuffle(loaded, picks).convert(result)
            builder.store(spread, builder.parameters[1], row * len(picks))
    with ParallelCompiler(module) as compiler:
        return compiler.finish(), module.functions


@pytest.mark.parametrize("name", PICKS)
@pytest.mark.parametrize("host", HOSTS)
def test_repeated_lanes_of_a_load_compile(host, name):
    objects, _ = spreads(HOSTS[host], PICKS[name])
    assert objects and not any(map(undefined_symbols, objects))


@pytest.mark.parametrize("name", PICKS)
def test_repeated_lanes_of_a_load_keep_their_values(name):
    objects, functions = spreads(host_target(), PICKS[name])
    library = LoadedCode(objects, [function.name for function in functions], {})
    offsets = np.add.outer(range(ROWS), PICKS[name])
    for function, (source, result) in zip(functions, CONVERSIONS, strict=True):
        numbers = np.arange(-5, 15).astype(NUMPY_TYPES[source])
        actual = np.zeros(offsets.shape, NUMPY_TYPES[result])
        library.function(function)(numbers.ctypes.data, actual.ctypes.data)
        np.testing.assert_array_equal(actual, numbers[offsets])
