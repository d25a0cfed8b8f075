import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from codegen.ir import Builder, KernelModule
from tests.support.accuracy import any_floats, special_values
from tests.support.lanewise import HOST, PLAIN, assert_same_bits, run_map
from transfer.element_type import BF16, ELEMENT_TYPES, F16, F32, F64, PRED, S32, S64, U8, U32, U64, Kind
from transfer.shape import Shape
from xla_backend.hlo import opcodes, ops
from xla_backend.hlo.evaluator import evaluate
from xla_backend.lowering.elementwise import elementwise_cost, lower_elementwise
from xla_backend.lowering.types import NARROW_FLOATS, constant, register_type
from xla_backend.support.errors import UnsupportedError

INTEGERS = [type for type in ELEMENT_TYPES.values() if type.is_integer]
FLOATS = [type for type in ELEMENT_TYPES.values() if type.is_float]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(build, *arrays, **options):
    """Lowers the graph that `build` makes of scalars, and maps it over the arrays."""
    computation = ops.trace(build, [Shape(Shape.of(array).element_type) for array in arrays])

    def lower(*operands):
        values = dict(zip(computation.parameters, operands, strict=True))
        for op in computation.instructions[len(operands) :]:
            if op.opcode == "constant":
                values[op] = constant(operands[0].builder, op.attributes["value"])
            else:
                values[op] = lower_elementwise(op, [values[operand] for operand in op.operands])
        return values[computation.results[0]]

    return run_map(lower, *arrays, result_dtype=computation.results[0].element_type.dtype, **options)


def apply(opcode, *arrays, **options):
    return run(lambda *operands: ops.elementwise(opcode, *operands), *arrays, **options)


def convert(array, type, **options):
    return run(lambda x: ops.convert(x, type), array, **options)


def bounds(type):
    info = ml_dtypes.iinfo(type.dtype)
    return int(info.min), int(info.max)


def wrap(numbers, type):
    return np.array([number % (1 << type.bits) for number in numbers], f"u{type.byte_size}").view(type.dtype)


def samples(type):
    """Every value of a narrow float; otherwise the corners and some others."""
    random = np.random.default_rng(0)
    if type in NARROW_FLOATS:
        return wrap(range(1 << type.bits), type)
    if type.is_float:
        moderate = random.normal(size=2000) * 2 ** random.uniform(-30, 70, 2000)
        limits = np.outer([-1, 1], 2.0 ** np.arange(66)).astype(type.dtype).ravel()
        parts = [special_values(type.dtype), limits, np.nextafter(limits, 0 * limits), moderate]
        return np.concatenate([*parts, any_floats(random, type.dtype.type, 2000)]).astype(type.dtype)
    lowest, highest = bounds(type)
    corners = [*range(-3, 8), type.bits - 1, type.bits, type.bits + 1, lowest, lowest + 1, highest]
    return wrap(corners + [int.from_bytes(random.bytes(8)) >> shift for shift in range(0, 64, 3)], type)


def pairs(values):
    values = values if len(values) <= 256 else np.random.default_rng(0).choice(values, 256)
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def quotient(x, y):
    return int(Fraction(x, y)) if y else -1


def signed(x, width):
    return (x + (1 << width - 1)) % (1 << width) - (1 << width - 1)


INTEGER_RULES = {
    "add": lambda x, y, _: x + y,
    "multiply": lambda x, y, _: x * y,
    "minimum": lambda x, y, _: min(x, y),
    "xor": lambda x, y, _: x ^ y,
    "divide": lambda x, y, _: quotient(x, y),
    "remainder": lambda x, y, _: x - quotient(x, y) * y,
    "power": lambda x, y, width: pow(x, abs(y), 1 << width) if y >= 0 or abs(x) == 1 else 0,
    "shift_left": lambda x, y, width: x << min(y % (1 << width), width),
    "shift_right_logical": lambda x, y, width: x % (1 << width) >> min(y % (1 << width), width),
    "shift_right_arithmetic": lambda x, y, width: signed(x, width) >> min(y % (1 << width), width),
    "abs": lambda x, _: abs(x),
    "negate": lambda x, _: -x,
    "not": lambda x, _: ~x,
    "sign": lambda x, _: (x > 0) - (x < 0),
    "popcnt": lambda x, width: (x % (1 << width)).bit_count(),
    "count_leading_zeros": lambda x, width: width - (x % (1 << width)).bit_length(),
}


def expected_integers(opcode, type, *arrays):
    return wrap([INTEGER_RULES[opcode](*map(int, row), type.bits) for row in zip(*arrays, strict=True)], type)


@pytest.mark.parametrize("type", INTEGERS, ids=repr)
def test_integer_ops(type):
    for opcode in INTEGER_RULES:
        arrays = pairs(samples(type)) if opcode in opcodes.BINARY else [samples(type)]
        expected = expected_integers(opcode, type, *arrays)
        for lanes in (1, 8):
            assert_same_bits(apply(opcode, *arrays, lanes=lanes), expected, *arrays)


@pytest.mark.parametrize("opcode", ["divide", "remainder", "power", "shift_left", "shift_right_arithmetic"])
@pytest.mark.parametrize("number", [-1, 0, 1, 7, 32])
def test_integer_ops_with_a_constant(opcode, number):
    for type in (S32, U8, ELEMENT_TYPES["s4"]):
        x = samples(type)
        y = wrap([number] * len(x), type)
        actual = run(lambda x, y=y: ops.elementwise(opcode, x, ops.constant(y[0])), x)
        assert_same_bits(actual, expected_integers(opcode, type, x, y), x)


@pytest.mark.parametrize("opcode", ["divide", "remainder"])
def test_a_constant_divisor_needs_no_guard(opcode):
    builder = Builder(KernelModule(HOST), "f", [register_type(S32)])
    instruction = ops.elementwise(opcode, ops.parameter(Shape(S32)), 7)
    lower_elementwise(instruction, [builder.parameters[0], constant(builder, np.int32(7))])
    assert [value.op for value in builder.root.instructions] == [opcode]


@pytest.mark.parametrize("name", ["s1", "u1", "s2", "u2", "s4", "u4", "f4e2m1fn", "f6e2m3fn", "f6e3m2fn"])
def test_the_upper_bits_of_a_sub_byte_element_are_ignored(name):
    clean = samples(ELEMENT_TYPES[name])
    dirty = (clean.view(np.uint8) | (0xFF << ELEMENT_TYPES[name].bits & 0xBF)).view(clean.dtype)
    assert_same_bits(convert(dirty, F32), clean.astype(np.float32))


def test_predicates():
    x, y = pairs(np.array([False, True]))
    for opcode, rule in {"add": operator.or_, "multiply": operator.and_, "xor": operator.xor}.items():
        assert_same_bits(apply(opcode, x, y), rule(x, y))
    assert_same_bits(apply("not", x), ~x)
    assert_same_bits(run(lambda x, y: ops.compare(x, "LT", y), x, y), x < y)


@pytest.mark.parametrize("type", FLOATS, ids=repr)
def test_float_arithmetic_rounds_to_its_type(type):
    x, y = pairs(samples(type))
    wide = np.float64 if type is F64 else np.float32
    rules = {"add": np.add, "multiply": np.multiply, "divide": np.divide, "remainder": np.fmod}
    for opcode, rule in rules.items():
        expected = rule(x.astype(wide), y.astype(wide))
        # A type without NaN stores one as a zero of either sign.
        known = ~np.isnan(expected) if type.bits < 8 else slice(None)
        assert_same_bits(apply(opcode, x, y)[known], expected.astype(type.dtype)[known], x[known], y[known])


@pytest.mark.parametrize("type", [BF16, F16], ids=repr)
@pytest.mark.parametrize("target", [HOST, PLAIN], ids=["host", "plain"])
def test_each_op_of_a_chain_rounds(type, target):
    x, y = pairs(samples(type))

    def chain(x, y):
        total = ops.elementwise("add", ops.elementwise("multiply", x, y), 3)
        return ops.elementwise("divide", ops.elementwise("maximum", total, y), x)

    assert_same_bits(run(chain, x, y, target=target), np.maximum(x * y + type.dtype.type(3), y) / x, x, y)


@pytest.mark.parametrize("type", [F32, BF16], ids=repr)
def test_sign_clamp_and_is_finite(type):
    x = samples(type)
    assert_same_bits(apply("sign", x), np.where(x == 0, x, np.sign(x)))
    assert_same_bits(apply("is_finite", x), np.isfinite(x))
    assert_same_bits(run(lambda x: ops.elementwise("clamp", -1, x, 2), x), np.clip(x, -1, 2).astype(x.dtype))


@pytest.mark.parametrize("type", FLOATS, ids=repr)
def test_comparisons(type):
    x, y = pairs(samples(type))
    wide_x, wide_y = x.astype(np.float64), y.astype(np.float64)
    assert_same_bits(run(lambda x, y: ops.compare(x, "LE", y), x, y), wide_x <= wide_y)

    def rank(values):
        magnitudes = np.where(np.isnan(values), np.nan, np.abs(values)).view(np.int64)
        return np.where(np.signbit(values), -1 - magnitudes, magnitudes)

    actual = run(lambda x, y: ops.compare(x, "LT", y, total_order=True), x, y)
    known = ~(np.isnan(wide_x) & np.isnan(wide_y))
    assert_same_bits(actual[known], (rank(wide_x) < rank(wide_y))[known], x[known], y[known])


def midpoints(type):
    """As f64: halfway between neighbouring values, the two past the largest included."""
    values = np.unique(samples(type).astype(np.float64))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    return (values[:-1] + values[1:]) / 2


@pytest.mark.parametrize("type", NARROW_FLOATS, ids=repr)
@pytest.mark.parametrize("target", [HOST, PLAIN], ids=["host", "plain"])
def test_narrow_floats_convert_as_ml_dtypes_does(type, target):
    codes = samples(type)
    assert_same_bits(convert(codes, F32, target=target), codes.astype(np.float32), codes)
    ties = midpoints(type).astype(np.float32)
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    x = np.concatenate([samples(F32), nans, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    assert_same_bits(convert(x, type, target=target), x.astype(type.dtype), x)


@pytest.mark.parametrize("type", NARROW_FLOATS, ids=repr)
def test_doubles_round_once(type):
    ties = midpoints(type)
    for direction in (-np.inf, np.inf):
        expected = np.nextafter(ties.astype(np.float32), direction).astype(type.dtype)
        assert_same_bits(convert(np.nextafter(ties, direction), type), expected, ties)


@pytest.mark.parametrize("type", [S32, U32, S64, U64], ids=repr)
def test_integers_round_once(type):
    lowest, highest = bounds(type)
    ties = np.array([tie for tie in midpoints(BF16) if lowest < tie < highest and abs(tie) > 1024])
    for step in (-1, 0, 1):
        nudged = (ties * (1 + step * np.sign(ties) * 2.0**-20)).astype(np.float32)
        x = wrap([int(tie) + step for tie in ties], type)
        assert_same_bits(convert(x, BF16), nudged.astype(BF16.dtype), x)


@pytest.mark.parametrize("type", INTEGERS, ids=repr)
def test_conversions_to_and_from_integers(type):
    lowest, highest = bounds(type)
    for x in (samples(F32), samples(F64)):
        expected = wrap([0 if v != v else int(min(max(v, lowest), highest)) for v in x.tolist()], type)
        assert_same_bits(convert(x, type), expected, x)
    assert_same_bits(convert(samples(S64), type), wrap(samples(S64).tolist(), type))
    x = samples(type)
    exact = x.astype(np.int64 if type.kind is Kind.SIGNED else np.uint64)
    for result in (F32, F64, F16, PRED, S64):
        assert_same_bits(convert(x, result), exact.astype(result.dtype), x)


@pytest.mark.parametrize("type", [F32, F64], ids=repr)
@pytest.mark.parametrize("narrower", [F16, ELEMENT_TYPES["f8e5m2"], ELEMENT_TYPES["f8e4m3"]], ids=repr)
def test_reduce_precision(type, narrower):
    x, info = samples(F32).astype(type.dtype), ml_dtypes.finfo(narrower.dtype)
    actual = run(lambda x: ops.reduce_precision(x, info.nexp, info.nmant), x)
    tiny = float(info.tiny)
    flushes = np.abs(x) < tiny * (1 - float(info.eps) / 4)
    assert_same_bits(actual, np.where(flushes, x * 0, x.astype(narrower.dtype).astype(x.dtype)), x)


@pytest.mark.parametrize("type", FLOATS, ids=repr)
def test_reduce_precision_agrees_with_the_evaluator(type):
    x = samples(type)
    for widths in [(1, 0), (3, 0), (4, 3), (5, 2), (8, 0), (8, 7), (11, 52)]:

        def reduce(x, widths=widths):
            return ops.reduce_precision(x, *widths)

        (expected,) = evaluate(ops.trace(reduce, [Shape.of(x)]), [x])
        assert_same_bits(run(reduce, x), expected, x)


def test_select_bitcast_and_constants_keep_a_signalling_nan():
    for type, bits in ((F32, 0x7F800001), (BF16, 0x7F81), (F16, 0x7C01)):
        nan, unsigned = wrap([bits], type), ELEMENT_TYPES[f"u{type.bits}"]

        def choose(mask, x, nan=nan, unsigned=unsigned):
            return ops.bitcast_convert(ops.select(mask, x, ops.constant(nan[0])), unsigned)

        assert run(choose, np.array([True, False]), nan.repeat(2)).tolist() == [bits, bits]


@pytest.mark.parametrize("opcode", sorted((opcodes.UNARY | opcodes.BINARY) - {"complex"}))
def test_every_op_takes_scalars_beside_vectors(opcode):
    is_bitwise = opcode.startswith("shift") or opcode in ("and", "or", "xor", "not", "popcnt")
    dtype = np.int32 if is_bitwise or opcode == "count_leading_zeros" else np.float32
    x = np.arange(-8, 8).astype(dtype)
    if opcode in opcodes.UNARY:
        assert_same_bits(apply(opcode, x, lanes=1), apply(opcode, x))
        return
    three = np.full_like(x, 3)
    assert_same_bits(run(lambda x: ops.elementwise(opcode, x, 3), x), apply(opcode, x, three))
    assert_same_bits(run(lambda x: ops.elementwise(opcode, 3, x), x), apply(opcode, three, x))


def test_an_op_that_the_type_lacks_is_named():
    with pytest.raises(UnsupportedError, match=r"sine\(s32"):
        apply("sine", samples(S32))


def test_costs_rank_ops():
    x = ops.parameter(Shape(F32))
    costs = [elementwise_cost(ops.elementwise(name, x)) for name in ("abs", "sqrt", "exponential", "tan")]
    assert costs == sorted(set(costs))
