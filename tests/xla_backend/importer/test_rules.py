"""What the importer makes of single ops and regions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from tests.support.programs import module_of, run
from transfer.element_type import S32
from transfer.shape import TOKEN_SHAPE, Shape
from xla_backend.hlo import ops
from xla_backend.hlo.evaluator import evaluate
from xla_backend.hlo.ir import ArrayAttribute
from xla_backend.importer import import_module
from xla_backend.importer.rules.derived_math import log2
from xla_backend.importer.types import SPELLINGS
from xla_backend.runtime.call_registry import bind
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError

X = np.arange(6, dtype=np.float32).reshape(2, 3)
Y = np.random.default_rng(0).standard_normal((4, 3, 2)).astype(np.float32)


def _spell(array):
    shape = Shape.of(np.asarray(array))
    return f"tensor<{''.join(f'{size}x' for size in shape.dimensions)}{SPELLINGS[shape.element_type]}>"


def one_op(name, operands, results, attributes="", region=""):
    """A module of one op in generic form, with the types of the given arrays."""
    types, outputs = ", ".join(map(_spell, operands)), ", ".join(map(_spell, results))
    return import_module(f"""
        func.func @main({", ".join(f"%x{i}: {_spell(x)}" for i, x in enumerate(operands))}) -> ({outputs}) {{
          %y:{len(results)} = "{name if "." in name else f"stablehlo.{name}"}"(
            {", ".join(f"%x{i}" for i in range(len(operands)))})
            {region and f"({{{region}}})"} {{{attributes}}}
            : ({types}) -> ({outputs})
          return {", ".join(f"%y#{i}" for i in range(len(results)))} : {outputs} }}""")


def _body(opcode, scalar="tensor<f32>"):
    return f"""^bb0(%a: {scalar}, %b: {scalar}):
        %c = stablehlo.{opcode} %a, %b : {scalar}
        stablehlo.return %c : {scalar}"""


def _normalize(x, scale, offset):
    return (x - x.mean((0, 2), keepdims=True)) / jnp.sqrt(x.var((0, 2), keepdims=True) + 0.5) * scale[
        :, None
    ] + offset[:, None]


NORM = "epsilon = 0.5 : f32, feature_index = 1 : i64"
MOMENTS = [Y.mean((0, 2)), Y.var((0, 2))]
ONE_DEVICE = "replica_groups = dense<[[0]]> : tensor<1x1xi64>"
INT4 = jnp.int4.dtype

CASES = {
    "scalar clamp": ("clamp", [np.float32(1), X, np.float32(3)], lambda: [X.clip(1, 3)]),
    "scalar select": ("select", [np.False_, X, -X], lambda: [-X]),
    "dot": ("dot", [X, X[0]], lambda: [X @ X[0]]),
    "broadcast": ("broadcast", [X], lambda: [np.stack([X] * 4)], "broadcast_sizes = array<i64: 4>"),
    "map": ("map", [X, X + 1], lambda: [X * (X + 1)], "dimensions = array<i64: 0, 1>", _body("multiply")),
    "promoted reduce": (
        "reduce",
        [np.int8([100, 100, 100]), np.int8(0)],
        lambda: [np.int32(300)],
        "dimensions = array<i64: 0>",
        _body("add", "tensor<i32>"),
    ),
    "bytes to word": ("bitcast_convert", [np.uint8([[1, 2, 0, 0]])], lambda: [np.int32([513])]),
    "nibbles to byte": ("bitcast_convert", [np.array([[-1, 2]], INT4)], lambda: [np.uint8([0x2F])]),
    "byte to nibbles": ("bitcast_convert", [np.uint8([0x2F])], lambda: [np.array([[-1, 2]], INT4)]),
    "byte to flags": ("bitcast_convert", [np.uint8(5)], lambda: [np.array([1, 0, 1, 0, 0, 0, 0, 0], bool)]),
    "einsum": ("einsum", [Y, X], lambda: [np.einsum("abc,cb->ba", Y, X)], 'einsum_config = "abc,cb->ba"'),
    "unary einsum": ("unary_einsum", [Y], lambda: [Y.sum(1).T], 'einsum_config = "abc->ca"'),
    "index select": (
        "torch_index_select",
        [Y, np.int32([[1], [0], [0], [1]])],
        lambda: [np.take_along_axis(Y, np.int32([1, 0, 0, 1])[:, None, None], 2)],
        "dim = 2 : i64, batch_dims = 1 : i64",
    ),
    "batch norm": ("batch_norm_training", [Y, *X], lambda: [_normalize(Y, *X), *MOMENTS], NORM),
    "batch norm inference": ("batch_norm_inference", [Y, *X, *MOMENTS], lambda: [_normalize(Y, *X)], NORM),
    "batch norm gradient": (
        "batch_norm_grad",
        [Y, X[0], *MOMENTS, Y[::-1]],
        lambda: jax.vjp(_normalize, Y, *X)[1](Y[::-1]),
        NORM,
    ),
    "window reversal": (
        "convolution",
        [np.float32([[[1, 2, 4]]]), np.float32([[[1, 10]]])],
        lambda: [np.float32([[[12, 24]]])],
        "dimension_numbers = #stablehlo.conv<[b, f, 0]x[o, i, 0]->[b, f, 0]>,"
        "window_reversal = array<i1: true>, feature_group_count = 1 : i64, batch_group_count = 1 : i64",
    ),
    "all reduce": ("all_reduce", [X], lambda: [X], ONE_DEVICE, _body("add")),
    "all gather": ("all_gather", [X], lambda: [X], f"{ONE_DEVICE}, all_gather_dim = 0 : i64"),
    "nothing received": (
        "collective_permute",
        [X],
        lambda: [0 * X],
        "source_target_pairs = dense<> : tensor<0x2xi64>",
    ),
    "replica id": ("replica_id", [], lambda: [np.uint32(0)]),
    "expanded chlo": ("chlo.sinh", [X], lambda: [np.sinh(X)]),
    "marker": ("custom_call", [X], lambda: [X], 'call_target_name = "annotate_device_placement"'),
}


@pytest.mark.parametrize("case", CASES)
def test_value_of_one_op(case):
    name, operands, expect, *details = CASES[case]
    expected = [np.asarray(x) for x in expect()]
    for result, wanted in zip(
        run(one_op(name, operands, expected, *details), *operands), expected, strict=True
    ):
        assert result.dtype == wanted.dtype
        np.testing.assert_allclose(result.astype(float), wanted.astype(float), rtol=1e-5, atol=1e-6)


def test_a_collective_of_several_devices_is_refused():
    with pytest.raises(UnsupportedError, match=r"all_reduce.*several devices"):
        one_op("all_reduce", [X], [X], "replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>", _body("add"))


@pytest.mark.parametrize("distribution, mean, deviation", [("UNIFORM", 2, 3**-0.5), ("NORMAL", 1, 3)])
def test_rng_has_its_distribution(distribution, mean, deviation):
    operands = [np.float32(1), np.float32(3), np.int64([40000])]
    attribute = f"rng_distribution = #stablehlo<rng_distribution {distribution}>"
    module = one_op("rng", operands, [np.zeros(40000, np.float32)], attribute)
    (sample,) = evaluate(module.entry, operands, lambda call, arrays: bind(call, "cpu")(arrays))
    np.testing.assert_allclose([sample.mean(), sample.std()], [mean, deviation], rtol=0.04)


def _opcodes(module):
    return [instruction.opcode for instruction in module.entry.walk()]


def test_erf_and_top_k_stay_whole():
    def function(x):
        return lax.top_k(lax.erf(lax.sinh(x)), 2)

    portable = jax.export.export(jax.jit(function))(X).mlir_module_serialized
    for module in (module_of(function, X), import_module(portable)):
        assert {"erf", "top_k"} <= set(_opcodes(module))
        np.testing.assert_allclose(run(module, X / 4)[0], function(X / 4)[0], rtol=1e-6)


def test_a_loop_carries_only_what_changes():
    module = module_of(
        lambda x, y: lax.fori_loop(0, 3, lambda i, s: (s[0] * s[1] + y, s[1]), (x, 2 * x)), X, X
    )
    (loop,) = (x for x in module.entry.walk() if x.opcode == "while")
    carried = [shape for shape in loop.shape.tuple_shapes if shape.rank]
    assert len(carried) == 1 and sum(operand.rank == 2 for operand in loop.operands) == 3
    np.testing.assert_array_equal(run(module, X, X), [((X * 2 * X + X) * 2 * X + X) * 2 * X + X, 2 * X])


CAPTURES = """
    func.func @main(%p: tensor<i1>, %x: tensor<3xf32>, %y: tensor<3xf32>) -> tensor<f32> {
      %two = stablehlo.constant dense<2.0> : tensor<f32>
      %four = stablehlo.add %two, %two : tensor<f32>
      %chosen = "stablehlo.if"(%p) ({ stablehlo.return %x : tensor<3xf32> }, {
        %inner = "stablehlo.if"(%p) ({ stablehlo.return %x : tensor<3xf32> },
                                     { stablehlo.return %y : tensor<3xf32> }) : (tensor<i1>) -> tensor<3xf32>
        stablehlo.return %inner : tensor<3xf32> }) : (tensor<i1>) -> tensor<3xf32>
      %result = "stablehlo.reduce"(%chosen, %two) ({
        ^bb0(%a: tensor<f32>, %b: tensor<f32>):
          %larger = stablehlo.maximum %a, %b : tensor<f32>
          %capped = stablehlo.clamp %two, %larger, %four : tensor<f32>
          stablehlo.return %capped : tensor<f32>
      }) {dimensions = array<i64: 0>} : (tensor<3xf32>, tensor<f32>) -> tensor<f32>
      return %result : tensor<f32> }"""


@pytest.mark.parametrize("predicate, expected", [(True, 3), (False, 4)])
def test_regions_are_closed(predicate, expected):
    assert run(import_module(CAPTURES), np.bool_(predicate), X[0] + 1, X[1]) == [expected]


def test_a_function_is_imported_once():
    inner = jax.jit(lambda x: x * x)
    module = module_of(lambda x: inner(inner(x) + 1), X)
    first, second = (x for x in module.entry.instructions if x.opcode == "call")
    assert first.computations == second.computations


def test_sharding_on_one_device_vanishes():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ["i"])

    def function(x):
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec("i")))
        local = jax.shard_map(
            lambda x: lax.psum(x + lax.axis_index("i"), "i"),
            mesh=mesh,
            in_specs=PartitionSpec("i"),
            out_specs=PartitionSpec(),
        )
        return local(x * 2)

    source = jax.export.export(jax.jit(function))(X).mlir_module_serialized
    np.testing.assert_array_equal(run(import_module(source), X), [2 * X])


def test_a_dot_algorithm_rounds_the_operands():
    x = np.float32([1 + 2**-10])
    assert run(module_of(lambda x: lax.dot(x, x, precision="BF16_BF16_F32"), x), x) == [1]
    assert run(module_of(lambda x: lax.dot(x, x, precision="BF16_BF16_F32_X6"), x), x) == [x * x]


@pytest.mark.parametrize(
    ("algorithm", "precision"),
    [("BF16_BF16_F32", "DEFAULT"), ("BF16_BF16_F32_X3", "HIGHEST"), ("F32_F32_F32", "HIGHEST")],
)
def test_only_a_dot_algorithm_that_needs_f32_rules_out_matrix_units(algorithm, precision):
    module = module_of(lambda x: lax.dot(x, x, precision=algorithm), np.ones(3, np.float32))
    assert [x.attributes.precision for x in module.entry.walk() if x.opcode == "dot_general"] == [precision]


def test_effects_stay_in_order_and_tokens_are_empty_arrays():
    module = import_module("""
        func.func @main(%t: !stablehlo.token) -> !stablehlo.token {
          stablehlo.custom_call @first() {has_side_effect = true} : () -> ()
          %unused = stablehlo.custom_call @pure() : () -> tensor<f32>
          %new = stablehlo.create_token : !stablehlo.token
          %u = stablehlo.custom_call @second(%new) {has_side_effect = true}
            : (!stablehlo.token) -> !stablehlo.token
          %joined = stablehlo.after_all %t, %u : !stablehlo.token
          return %joined : !stablehlo.token }""")
    assert [x.attributes["call_target_name"] for x in module.entry.walk() if x.opcode == "custom_call"] == [
        "first",
        "second",
    ]
    assert module.entry.results[0].shape == TOKEN_SHAPE


def test_a_custom_call_has_typed_config_and_row_major_arrays():
    def function(x):
        call = jax.ffi.ffi_call(
            "target", x, input_layouts=[(1, 2, 0)], output_layouts=(1, 2, 0), input_output_aliases={0: 0}
        )
        return call(x, scale=np.float32(2), mode=np.uint8(200), name="é", sizes=np.int32([1, 2]), flag=True)

    def target(instruction, arrays):
        assert instruction.attributes["aliases"] == ((0, 0),)
        assert instruction.attributes["operand_layouts"] == ((0, 2, 1),)
        config = dict(instruction.attributes["config"])
        assert config["sizes"] == ArrayAttribute(S32, np.int32([1, 2]).tobytes())
        assert (config["name"], config["flag"], config["mode"].dtype) == ("é".encode(), True, np.uint8)
        np.testing.assert_array_equal(arrays[0], Y.transpose(1, 2, 0))
        return [arrays[0] * config["scale"]]

    np.testing.assert_array_equal(evaluate(module_of(function, Y).entry, [Y], target), [2 * Y])


def test_a_failed_shape_assertion_gives_its_message():
    with pytest.raises(InvalidArgumentError, match="size 7 is odd"):
        import_module("""func.func @main() {
            %no = stablehlo.constant dense<false> : tensor<i1>
            %size = stablehlo.constant dense<7> : tensor<i32>
            stablehlo.custom_call @shape_assertion(%no, %size)
              {has_side_effect = true, error_message = "size {0} is odd"} : (tensor<i1>, tensor<i32>) -> ()
            return }""")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_log2_is_exact_on_powers_of_two(dtype):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    x = np.append(np.ldexp(1.0, exponents), [0, -1, np.inf]).astype(dtype)
    (result,) = evaluate(ops.trace(log2, [Shape.of(x)]), [x])
    np.testing.assert_array_equal(result, [*exponents, -np.inf, np.nan, np.inf])


def test_log2_of_any_f32_is_close():
    x = np.random.default_rng(0).integers(1, 0x7F800000, 50_000, np.int32).view(np.float32)
    x = np.append(x, np.linspace(0.5, 2, 50_000, dtype=np.float32))
    (result,) = evaluate(ops.trace(log2, [Shape.of(x)]), [x])
    np.testing.assert_array_max_ulp(result, np.log2(x.astype(np.float64)).astype(np.float32), 2)
