"""The evaluator against stated values, NumPy and, where all three must agree, XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.programs import module_of, run
from transfer.element_type import BF16, ELEMENT_TYPES, F32, S32
from transfer.shape import Shape
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.ir import Instruction
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError
from xla_backend.tools.testing.comparison import mismatch

INF, NAN, LOWEST = np.inf, np.nan, -(2**31)


def _array(name, values):
    return np.array(values, ELEMENT_TYPES[name].dtype)


def _apply(function, *arrays):
    return evaluate(ops.trace(function, map(Shape.of, arrays)), arrays)


@pytest.mark.parametrize(
    "opcode, name, operands, expected",
    [
        ("divide", "s32", ([-7, 5, LOWEST], [2, 0, -1]), [-3, -1, LOWEST]),
        ("remainder", "s32", ([-7, 5, LOWEST], [2, 0, -1]), [-1, 5, 0]),
        ("divide", "u4", ([7, 15], [0, 15]), [15, 1]),
        ("divide", "s4", ([-8, 7], [-1, -2]), [-8, -3]),
        ("multiply", "s2", ([-2, -1], [-1, -1]), [-2, 1]),
        ("power", "s8", ([2, -1, 1, 3, 0], [-1, -3, -5, 5, 0]), [0, -1, 1, -13, 1]),
        ("power", "f32", ([-0.0, -INF, NAN], [0.5, 0.5, 0]), [0, INF, 1]),
        ("shift_left", "s32", ([-8, -8, 1], [32, -1, 31]), [0, 0, LOWEST]),
        ("shift_right_logical", "s4", ([-8, -8], [1, 4]), [4, 0]),
        ("shift_right_arithmetic", "u8", ([128, 128, 64], [1, 200, 8]), [192, 255, 0]),
        ("count_leading_zeros", "u64", ([0, 1, 2**64 - 1],), [64, 63, 0]),
        ("popcnt", "s4", ([-1, 5],), [4, 2]),
        ("maximum", "bf16", ([-0.0, 0.0, 1, -0.0], [0.0, -0.0, NAN, -0.0]), [0, 0, NAN, -0.0]),
        ("minimum", "f64", ([-0.0, 0.0, NAN], [0.0, -0.0, 1]), [-0.0, -0.0, NAN]),
        ("round_nearest_afz", "f32", ([0.49999997, -2.5, -0.25, INF],), [0, -3, -0.0, INF]),
        ("sign", "f16", ([-0.0, NAN, -3],), [-0.0, NAN, -1]),
        ("logistic", "f64", ([-745, INF, -INF],), [5e-324, 1, 0]),
        ("add", "f8e4m3fn", ([448, 16], [448, 1]), [NAN, 16]),
        ("add", "pred", ([True, False], [True, False]), [True, False]),
    ],
)
def test_corners_of_elementwise_ops(opcode, name, operands, expected):
    arrays = [_array(name, operand) for operand in operands]
    (result,) = _apply(lambda *x: ops.elementwise(opcode, *x), *arrays)
    assert not mismatch(result, _array(name, expected))
    (scalar,) = _apply(lambda *x: ops.elementwise(opcode, *x), *(x[0, ...] for x in arrays))
    assert not mismatch(scalar, _array(name, expected[0]))


@pytest.mark.parametrize(
    "source, values, target, expected",
    [
        ("f32", [NAN, 1e20, -INF, -1.9], "s32", [0, 2**31 - 1, LOWEST, -1]),
        ("f64", [2.0**64, 2.0**63, -1], "u64", [2**64 - 1, 2**63, 0]),
        ("bf16", [100, -100], "s4", [7, -8]),
        ("s32", [23, -1], "u4", [7, 15]),
        ("f64", [1 + 2**-8 + 2**-40, 1 + 2**-8, 1e300], "bf16", [1 + 2**-7, 1, INF]),
        ("s64", [2**62 + 2**54 + 1, -(2**62) - 2**54 - 1], "bf16", [2.0**62 + 2**55, -(2.0**62) - 2**55]),
        ("f32", [NAN, -0.0, 1e-45], "pred", [True, False, True]),
    ],
)
def test_conversions_round_once_or_saturate(source, values, target, expected):
    (result,) = _apply(lambda x: ops.convert(x, ELEMENT_TYPES[target]), _array(source, values))
    assert not mismatch(result, _array(target, expected))


def test_narrow_sums_accumulate_in_a_wider_type():
    def sums(x):
        prefix = ops.cumulative([x], 0, False, ops.combiner("add", BF16))
        return [ops.reduce_with("add", x, 0, [0]), ops.dot_general(x, x, ([0], [0])), *ops.unpack(prefix)]

    total, dot, prefix = _apply(sums, np.ones(1024, BF16.dtype))
    assert total == dot == 1024
    np.testing.assert_array_equal(prefix, np.arange(1, 1025).astype(BF16.dtype))


@pytest.mark.parametrize("reverse", [False, True])
def test_cumulative_keeps_the_order_of_operands(reverse):
    first_nonzero = ops.trace(lambda a, b: ops.select(ops.compare(a, "NE", 0), a, b), [Shape(S32)] * 2)
    (result,) = _apply(
        lambda x: ops.unpack(ops.cumulative([x], 0, reverse, first_nonzero)), np.int32([0, 4, 0, 7, 0])
    )
    assert result.tolist() == ([7, 7, 7, 7, 0] if reverse else [0, 4, 4, 4, 4])


def test_fusion_is_a_call():
    body = ops.trace(lambda x: [x, ops.elementwise("negate", x)], [Shape(F32)])
    shape = Shape.tuple_of([Shape(F32)] * 2)
    assert _apply(lambda x: ops.unpack(Instruction("fusion", shape, [x], None, [body])), np.float32(2)) == [
        2,
        -2,
    ]


def test_results_are_new_arrays_and_arguments_are_checked():
    identity, x = ops.trace(lambda x: x, [Shape(F32, (2,))]), np.float32([1, 2])
    assert not np.shares_memory(evaluate(identity, [x])[0], x)
    with pytest.raises(InvalidArgumentError, match=r"argument 0 should be f32\[2\]"):
        evaluate(identity, [x[:1]])
    with pytest.raises(UnsupportedError, match="'missing'"):
        _apply(lambda x: ops.unpack(ops.custom_call("missing", [x], [x.shape])), x)


RANDOM = np.random.default_rng(0)
X = RANDOM.integers(-9, 10, (4, 7, 6, 4)).astype(np.float32)
INDICES = RANDOM.integers(-2, 9, (4, 5), np.int32)


def _convolve(x, kernel, **options):
    numbers = ("NHWC", "HWIO", "NCHW")
    return lax.conv_general_dilated(x, kernel, (2, 1), [(-1, 2), (3, 0)], (2, 1), (1, 2), numbers, **options)


def test_a_body_that_is_not_elementwise():
    module = module_of(lambda x: lax.reduce(x, np.int32(0), jnp.gcd, [1]), INDICES)
    np.testing.assert_array_equal(run(module, INDICES * 6), [np.gcd.reduce(INDICES * 6, 1)])


EXACT = {
    "pad": lambda x, i: lax.pad(x, 5.0, [(0, -1, 0), (-3, 2, 1), (-4, -5, 2), (2, -9, 3)]),
    "gather": lambda x, i: (x[:, i, 1:3], jax.vmap(lambda x, i: x[i, :, i])(x, i), x.at[i].get(mode="clip")),
    "scatter": lambda x, i: (x.at[:, i].add(1), jax.vmap(lambda x, i: x.at[i, 2:].multiply(2))(x, i)),
    "scatter outside": lambda x, i: lax.scatter_add(
        x[0, :, 0, 0], i[..., None], jnp.ones((4, 5, 3)), lax.ScatterDimensionNumbers((2,), (), (0,))
    ),
    "window": lambda x, i: lax.reduce_window(
        x,
        -INF,
        lax.max,
        (1, 3, 2, 1),
        (2, 2, 1, 1),
        [(0, 0), (2, 1), (1, 0), (0, 0)],
        (1, 1, 2, 1),
        (1, 2, 1, 1),
    ),
    "pool gradient": lambda x, i: jax.grad(
        lambda x: lax.reduce_window(x, -INF, lax.max, (1, 3, 2, 1), (1, 2, 1, 1), "SAME").sum()
    )(x),
    "prefixes": lambda x, i: (jnp.cumsum(x.ravel()), lax.cummax(x, 1, reverse=True)),
    "argmax": lambda x, i: (x.argmax(), x.argmin(1)),
    "sort": lambda x, i: (
        jnp.argsort(x.ravel()),
        lax.sort([x, -x[::-1]], 1, num_keys=2),
        lax.top_k(x / x[0], 3)[1],
    ),
    "dot": lambda x, i: (jnp.einsum("abcd,dbca->db", x, x[::-1]), i @ i.T, (i > 2) @ (i > 5).T),
    "feature groups": lambda x, i: _convolve(x, x[:3, :2, :2], feature_group_count=2),
    "batch groups": lambda x, i: _convolve(x, x[:3, :2, :4], batch_group_count=2),
    "reduce precision": lambda x, i: [
        lax.reduce_precision(x * x * x / 64, e, m) for e, m in [(5, 4), (3, 0), (8, 2)]
    ],
    "control flow": lambda x, i: lax.scan(
        lambda c, k: (lax.switch(k, [jnp.abs, jnp.flip], c), c.sum(0)), x, i[0]
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_agrees_with_xla(name):
    x = X if name != "sort" else np.where(X == 0, np.float32(1), X)
    expected = jax.tree.leaves(jax.jit(EXACT[name])(x, INDICES))
    for result, wanted in zip(run(module_of(EXACT[name], x, INDICES), x, INDICES), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("algorithm", list(lax.RandomAlgorithm))
def test_random_bits_are_xlas(algorithm):
    def draw(key):
        shapes, dtypes = [(), (5,), (3, 4, 2), (3, 7, 5), (0, 2)], [np.uint8, np.uint16, np.uint32, np.uint64]
        return [lax.rng_bit_generator(key, shape, dtype, algorithm) for shape in shapes for dtype in dtypes]

    key = np.uint64([0x123456789ABCDEF0, 2**64 - 3])
    with jax.enable_x64():
        results, expected = run(module_of(draw, key), key), jax.tree.leaves(jax.jit(draw)(key))
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("left_side", [False, True])
@pytest.mark.parametrize("transpose_a", ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"])
def test_cholesky_and_triangular_solve(lower, left_side, transpose_a):
    b = RANDOM.standard_normal((2, 5, 5, 2)).view(np.complex128)[..., 0]
    square, triangle = b @ b.conj().mT + np.eye(5), np.tril if lower else np.triu
    (factor,) = _apply(lambda a: ops.cholesky(a, lower), triangle(square))
    np.testing.assert_allclose(factor, np.linalg.cholesky(square, upper=not lower), atol=1e-12)
    assert np.isnan(_apply(lambda a: ops.cholesky(a, lower), -square)[0][0, 2, 2])
    options = {"left_side": left_side, "lower": lower, "unit_diagonal": False, "transpose_a": transpose_a}
    (x,) = _apply(lambda a, b: ops.triangular_solve(a, b, **options), square, b)
    a = {
        "NO_TRANSPOSE": triangle(square),
        "TRANSPOSE": triangle(square).mT,
        "ADJOINT": triangle(square).mT.conj(),
    }
    np.testing.assert_allclose(a[transpose_a] @ x if left_side else x @ a[transpose_a], b, atol=1e-12)


def test_fft_follows_its_definition():
    x = X[0, :, :, 0].T
    spectrum, restored = _apply(lambda x: [y := ops.fft(x, "RFFT", [7]), ops.fft(y, "IRFFT", [7])], x)
    np.testing.assert_allclose(
        spectrum, x @ np.exp(-2j * np.pi * np.outer(range(7), range(4)) / 7), atol=1e-5
    )
    np.testing.assert_allclose(restored, x, atol=1e-5)
