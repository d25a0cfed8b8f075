"""The calls of cuBLASLt and cuDNN that programs become. NumPy and the CPU library stand in for those."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xla_backend as xb
from stream_executor import dnn
from tests.support.cuda import absent_gpu, library_calls, optimized
from tests.support.dnn import download, upload
from tests.support.library_cases import (
    CONVOLUTIONS,
    FP8_PRODUCTS,
    INTEGER_PRODUCTS,
    PRODUCTS,
    integer_product,
    operands,
    random_product,
)
from tests.support.programs import module_of, run
from xla_backend.hlo.evaluator import evaluate


@pytest.fixture(autouse=True)
def needs_the_bindings():
    absent_gpu()


def _matrices(array, gemm, matrix, rows, columns):
    strides = (1, matrix.pitch) if matrix.is_transposed else (matrix.pitch, 1)
    flat = array.astype(np.float32).ravel()
    shape, steps = (gemm.batch, rows, columns), [4 * x for x in (matrix.batch_stride, *strides)]
    return np.ndarray(shape, np.float32, flat, strides=steps)


def _multiply(gemm, lhs, rhs, *extras):
    scale, bias = np.float32(extras[0] if gemm.has_scale else 1), extras[-1] if gemm.has_bias else 0
    lhs = _matrices(lhs, gemm, gemm.lhs, gemm.rows, gemm.depth)
    total = scale * lhs @ _matrices(rhs, gemm, gemm.rhs, gemm.depth, gemm.columns) + np.float32(bias)
    return np.asarray(jax.nn.gelu(total)) if gemm.activation == "gelu" else total


def _convolve(call, *arrays):
    handle, result = dnn.Handle(), call.operation.tensors[call.names[-1]]
    memories = {name: upload(handle, array) for name, array in zip(call.names, arrays, strict=False)}
    memory = memories[call.names[-1]] = handle.stream.executor.allocate(result.byte_size)
    handle.run(call.operation, **memories, alpha=call.alpha, beta=call.beta)
    return download(handle, memory, result.dtype)


def _serve(instruction, arrays):
    call, (shape,) = instruction.attributes["library_call"], instruction.shape.tuple_shapes
    result = (_convolve if hasattr(call, "operation") else _multiply)(call, *arrays)
    return [result.astype(shape.element_type.dtype).reshape(shape.dimensions)]


def check(function, arguments):
    """The calls of the optimised program, which must give the same values."""
    module, expected = optimized(function, *arguments), run(module_of(function, *arguments), *arguments)
    for actual, wanted in zip(evaluate(module.entry, arguments, _serve), expected, strict=True):
        assert_array_equal(actual, wanted, strict=True)
    return library_calls(module)


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    function, shapes = PRODUCTS[name]
    (gemm,) = check(function, operands(shapes))
    assert gemm.has_bias == (name == "bias")


@pytest.mark.parametrize("name", INTEGER_PRODUCTS)
def test_integer_products_are_contiguous_along_the_sum(name):
    (gemm,) = check(*integer_product(name))
    assert (gemm.lhs.is_transposed, gemm.rhs.is_transposed) == (False, True)
    assert gemm.lhs.pitch % 4 == gemm.rhs.pitch % 4 == 0


@pytest.mark.parametrize(
    ("types", "library_types"),
    [
        ("float8_e4m3fn float8_e5m2 bfloat16", "bfloat16 bfloat16"),
        ("float8_e4m3fn float8_e4m3fn float16", "bfloat16 float32"),
        ("float32 float32 bfloat16", "float32 float32"),
        ("int8 int8 int8", "int8 int32"),
    ],
)
def test_other_types_are_widened_for_the_library(types, library_types):
    *operand_types, result_type = types.split()
    arguments = [
        x.astype(type) for x, type in zip(operands([(132, 96), (96, 120)]), operand_types, strict=True)
    ]
    (gemm,) = check(lambda x, y: jax.lax.dot(x, y, preferred_element_type=result_type), arguments)
    assert [gemm.lhs_type, gemm.result_type] == library_types.split()


@pytest.mark.parametrize("name", FP8_PRODUCTS)
def test_fp8_products(name):
    function, arguments, expected = FP8_PRODUCTS[name]
    (gemm,) = check(function, arguments)
    assert {field: getattr(gemm, field) for field in expected} == expected
    if gemm.lhs_type.startswith("float8"):
        assert (gemm.lhs.is_transposed, gemm.rhs.is_transposed) == (False, True)


def test_fp8_is_widened_for_a_gpu_without_it():
    function, arguments, _ = FP8_PRODUCTS["plain"]
    module = module_of(function, *arguments)
    for architecture, type in ("sm_86", "bfloat16"), ("sm_89", "float8_e4m3fn"):
        device = absent_gpu(architecture)
        (gemm,) = library_calls(device.compiler.run_hlo_passes(module, device.executor, xb.Options()))
        assert gemm.lhs_type == type


@pytest.mark.parametrize(
    ("rows", "dtype", "is_ours"),
    [
        (4, jnp.bfloat16, True),
        (100, jnp.bfloat16, True),
        (400, jnp.bfloat16, False),
        (4, np.float32, True),
        (100, np.float32, False),
    ],
)
def test_few_rows_dequantise_in_our_own_kernel(rows, dtype, is_ours):
    x, w, scale = map(jax.ShapeDtypeStruct, [(rows, 512), (512, 1024), (1024,)], [dtype, np.int8, dtype])
    module = optimized(lambda x, w, scale: x @ (w.astype(x.dtype) * scale), x, w, scale)
    assert bool(library_calls(module)) != is_ours
    assert sum(x.opcode == "fusion" for x in module.entry.instructions) == 1


@pytest.mark.parametrize(("formula", "is_ours"), [("ik,kj->ij", True), ("ik,jk->ij", False)])
def test_few_rows_of_bytes_stay_ours_if_the_library_would_need_a_copy(formula, is_ours):
    x, w = (jax.ShapeDtypeStruct(shape, np.int8) for shape in [(32, 512), (512, 512)])
    module = optimized(lambda x, w: jnp.einsum(formula, x, w, preferred_element_type=np.int32), x, w)
    assert bool(library_calls(module)) != is_ours


@pytest.mark.parametrize("seed", range(20))
def test_random_products(seed):
    check(*random_product(seed))


@pytest.mark.parametrize("name", ["transposed operands", "transposed result", "interleaved batch", "bias"])
def test_strides_spare_every_copy(name):
    function, shapes = PRODUCTS[name]
    module = optimized(function, *operands(shapes))
    assert "fusion" not in {instruction.opcode for instruction in module.entry.instructions}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_only_the_tanh_form_of_gelu_is_an_epilogue(dtype):
    def layer(x, y, bias):
        return jax.nn.gelu(x @ y + bias)

    arguments = operands(PRODUCTS["bias"][1], dtype)
    module = optimized(layer, *arguments)
    assert [gemm.activation for gemm in library_calls(module)] == ["gelu"]
    if dtype is np.float32:
        assert_allclose(evaluate(module.entry, arguments, _serve)[0], layer(*arguments), atol=1e-5)
    for other in (
        lambda x, y, bias: jax.nn.gelu(x @ y + bias, approximate=False),
        lambda x, y, bias: jax.nn.relu(x @ y + bias),
        lambda x, y, bias: (jax.nn.gelu(x @ y + bias), x @ y + bias),
    ):
        assert [gemm.activation for gemm in library_calls(optimized(other, *arguments))] == ["identity"]


def test_precision_and_the_products_that_stay_ours():
    x, y = operands(PRODUCTS["plain"][1])
    for precision, may_use_tf32 in (("default", True), ("highest", False)):
        (gemm,) = library_calls(optimized(lambda x, y, p=precision: jnp.dot(x, y, precision=p), x, y))
        assert gemm.may_use_tf32 == may_use_tf32
    for shapes, dtype in [
        ([(8, 16), (16, 32)], np.float32),
        ([(4096,), (4096, 4096)], np.float32),
        ([(0, 512), (512, 512)], np.float32),
        ([(130, 96), (96, 120)], np.int32),
    ]:
        assert not library_calls(optimized(jnp.matmul, *(jax.ShapeDtypeStruct(x, dtype) for x in shapes)))


def test_a_nan_survives_a_scale_of_zero():
    shapes = CONVOLUTIONS["residual with channels first"][1]
    x, w, side = operands([*shapes, shapes[0]])
    side[0, 0, 0, 0] = np.nan
    check(lambda x, w, side: jax.lax.conv(x, w, (1, 1), "SAME") + 0 * side, [x, w, side])


@pytest.mark.parametrize(
    ("layout", "x", "w", "padding", "spread", "dilation"),
    [
        (("NHWC", "HWIO", "NHWC"), (3, 9, 12, 16), (3, 4, 16, 24), ((2, 1), (2, 2)), (2, 2), (1, 1)),
        (None, (2, 16, 9, 12), (24, 16, 2, 3), ((-1, 5), (0, -2)), (3, 1), (2, 3)),
        (None, (4, 16, 70), (16, 16, 5), ((7, 0),), (4,), (2,)),
    ],
)
def test_the_filter_gradient_of_a_transposed_convolution(layout, x, w, padding, spread, dilation):
    def gradient(x, w):
        def convolve(w):
            return jax.lax.conv_general_dilated(x, w, [1] * len(spread), padding, spread, dilation, layout)

        y, pull_back = jax.vjp(convolve, w)
        return pull_back(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 5)

    (call,) = check(gradient, operands([x, w]))
    assert (call.operation.kind, call.operation.convolution.strides) == ("backward_filter", spread)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    function, shapes, count = CONVOLUTIONS[name]
    calls = check(function, operands(shapes))
    assert len(calls) == count
    for operation in (call.operation for call in calls):
        assert all(operation.tensors[role].strides[1] == 1 for role in "xwy")
        assert operation.destination == "y" or all(x == y for x, y in operation.convolution.padding)
    is_fused = any(call.operation.kind == "fused_forward" for call in calls[:1])
    assert is_fused == name.startswith(("relu", "residual"))
