"""Products on targets that save memory, with plain models of their units, between guard pages."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from codegen.llvm.emitter import emit_llvm
from codegen.targets.arm32_units import HELIUM_8, HELIUM_16, SMLAD_8, SMLAD_16
from codegen.targets.costs import Costs
from codegen.targets.costs.simd import SimdCosts
from tests.support.cpu import TARGETS, check, execute, optimize, whole_numbers
from tests.support.programs import module_of
from tests.support.quantized_layers import quantized_layer
from xla_backend.backends.native.program import emit_program


def modelled(unit):
    """A unit that adds its terms to one sum, in instructions that any processor has."""
    terms = unit.terms

    def text(pair):
        bits = int(pair[0][1:])
        words = f"<{terms * bits // 32} x i32>" if terms * bits > 32 else "i32"
        narrow, wide = f"<{terms} x i{bits}>", f"<{terms} x i32>"
        lines = []
        for side, format in zip(("lhs", "rhs"), pair, strict=True):
            lines.append(f"%{side}_narrow = bitcast {words} %{side} to {narrow}")
            lines.append(f"%{side}_wide = {'sz'[format[0] == 'u']}ext {narrow} %{side}_narrow to {wide}")
        lines.append(f"%terms = mul {wide} %lhs_wide, %rhs_wide")
        lines.append(f"%total = call i32 @llvm.vector.reduce.add.v{terms}i32({wide} %terms)")
        return "\n".join([*lines, "%result = add i32 %sums, %total"])

    return unit._replace(instructions=tuple((formats, text(formats)) for formats, _ in unit.instructions))


PLAIN = dataclasses.replace(TARGETS["scalar"], saves_memory=True, matrix_units=())
WORDS = dataclasses.replace(PLAIN, matrix_units=tuple(map(modelled, [SMLAD_8, SMLAD_16])))
VECTORS = dataclasses.replace(
    PLAIN, integer_vector_bytes=16, matrix_units=tuple(map(modelled, [HELIUM_8, HELIUM_16]))
)
CRAMPED = Costs(simd=SimdCosts(most_in_place_scratch_bytes=96, task_work=64))
VARIANTS = [
    PLAIN,
    WORDS,
    VECTORS,
    dataclasses.replace(WORDS, costs=CRAMPED),
    dataclasses.replace(VECTORS, saves_code=True),
    # A Linux target has such units too, under the schedules that pack.
    dataclasses.replace(WORDS, saves_memory=False),
    dataclasses.replace(VECTORS, saves_memory=False),
]


@pytest.mark.parametrize("seed", range(42))
def test_random_layers(seed):
    check(*quantized_layer(seed), target=VARIANTS[seed % len(VARIANTS)])


def convolve(x, w):
    layouts = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x.astype(np.int32) - 3, jnp.int32(w), (1, 1), "SAME", None, None, layouts)


def multiply(x, w):
    return jnp.matmul(x, w, preferred_element_type=np.int32)


@pytest.mark.parametrize("target", [WORDS, VECTORS])
@pytest.mark.parametrize(
    ("function", "shapes"), [(convolve, [(1, 5, 5, 400), (3, 3, 400, 6)]), (multiply, [(9, 3001), (3001, 7)])]
)
def test_a_deep_product_takes_the_unit_and_little_scratch(function, shapes, target):
    x, w = (whole_numbers(*shape, dtype=np.int8) for shape in shapes)
    with_constant = emit_program(check(lambda x: function(x, jnp.asarray(w)), x, target=target), target)
    assert "vector.reduce.add" in emit_llvm(with_constant.kernels)
    assert sum(data.content.nbytes for data in with_constant.kernels.data) <= w.nbytes + 4 * w.shape[-1]
    for program in (with_constant, emit_program(check(function, x, w, target=target), target)):
        assert program.workspace_bytes(1) <= target.costs.simd.most_in_place_scratch_bytes + 512


def test_weights_that_are_read_in_two_ways_are_kept_once():
    w = whole_numbers(40, 40, dtype=np.int8)
    optimized = check(lambda x: (multiply(x, w), multiply(x, jnp.asarray(w).T)), w[:9], target=WORDS)
    constants = (data.content for data in emit_program(optimized, WORDS).kernels.data)
    assert sum(x.nbytes for x in constants if x.itemsize == 1) == w.nbytes


def test_a_long_sum_of_floats_does_not_drift():
    x, w = np.full((4, 50_000), 0.1, np.float32), np.ones((50_000, 4), np.float32)
    check(jnp.matmul, x, w, target=PLAIN, rtol=1e-5)


def test_the_parts_of_a_transposed_convolution_share_their_scratch():
    x, w = whole_numbers(1, 5, 5, 40, dtype=np.int8), whole_numbers(5, 5, 40, 8, dtype=np.int8)
    optimized = check(lambda x: lax.conv_transpose(x, w, (3, 3), "SAME"), x, target=WORDS)
    assert emit_program(optimized, WORDS).workspace_bytes(1) <= WORDS.costs.simd.most_in_place_scratch_bytes


def test_the_bits_of_floats_do_not_depend_on_the_threads():
    x, w = np.random.default_rng(0).standard_normal((2, 300, 300), np.float32)
    results = []
    for threads in (1, 5):
        target = dataclasses.replace(PLAIN, thread_count=threads)
        results += execute(optimize(module_of(jnp.matmul, x, w), target), [x, w], target)
    np.testing.assert_array_equal(*results)
