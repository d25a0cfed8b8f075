"""Each form of source, the entry's attributes, and bad input."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jaxlib.mlir import ir

from tests.support.programs import module_of, run, text_of
from transfer.element_type import ELEMENT_TYPES, F32, S32
from transfer.shape import Shape
from xla_backend.importer import import_module, parsing
from xla_backend.importer.bindings import bytecode_of
from xla_backend.importer.types import SPELLINGS
from xla_backend.support.errors import InvalidArgumentError, UnsupportedError
from xla_backend.tools.testing.random_programs.dice import ALL_TYPES

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def _bytecode(text):
    with parsing.make_context():
        return bytecode_of(ir.Module.parse(text))


def _doubled_sums(x):
    return (x * 2).sum(1)


SOURCES = {
    "text": lambda: text_of(_doubled_sums, X),
    "encoded text": lambda: text_of(_doubled_sums, X).encode(),
    "bytecode": lambda: _bytecode(text_of(_doubled_sums, X)),
    "portable artifact": lambda: export.export(jax.jit(_doubled_sums))(X).mlir_module_serialized,
    "hlo": lambda: jax.jit(_doubled_sums).lower(X).as_text("hlo"),
}


@pytest.mark.parametrize("form", SOURCES)
def test_each_form_of_source(form):
    np.testing.assert_array_equal(run(import_module(SOURCES[form]()), X), [[6, 24]])


@pytest.mark.parametrize(
    "form, encoding", [("text", x) for x in ("utf-8", "utf-16-le", "utf-16-be")] + [("hlo", "utf-16-be")]
)
def test_text_with_a_byte_order_mark(form, encoding):
    text = "\ufeff// é 😀 ((\n" + SOURCES[form]()
    np.testing.assert_array_equal(run(import_module(text.encode(encoding)), X), [[6, 24]])


def test_a_string_may_hold_a_lone_surrogate():
    np.testing.assert_array_equal(run(import_module("// \udce9\n" + SOURCES["text"]()), X), [[6, 24]])


def test_threads_import_at_once():
    texts = [text_of(lambda x, k=k: x + k, X) for k in range(4)] * 10
    with ThreadPoolExecutor(4) as pool:
        modules = list(pool.map(import_module, texts))
    assert [run(module, X)[0][0, 0] for module in modules] == [0, 1, 2, 3] * 10


def test_hlo_text_with_tuples_and_a_loop():
    module = import_module("""
        // A comment may come first.
        HloModule powers
        condition {
          state = (s32[], f32[2]) parameter(0)
          count = s32[] get-tuple-element(state), index=0
          three = s32[] constant(3)
          ROOT goes_on = pred[] compare(count, three), direction=LT
        }
        body {
          state = (s32[], f32[2]) parameter(0)
          count = s32[] get-tuple-element(state), index=0
          x = f32[2] get-tuple-element(state), index=1
          one = s32[] constant(1)
          next = s32[] add(count, one)
          twice = f32[2] add(x, x)
          copied = f32[2] copy(twice)
          ROOT result = (s32[], f32[2]) tuple(next, copied)
        }
        ENTRY main {
          start = (s32[], f32[2]) parameter(0)
          ROOT loop = (s32[], f32[2]) while(start), condition=condition, body=body
        }""")
    count, x = run(module, np.int32(1), np.float32([1, 2]))
    assert (count, x.tolist()) == (3, [4, 8])


@pytest.mark.parametrize("element_type", ALL_TYPES, ids=str)
@pytest.mark.parametrize("count", [1, 5, 1000])
def test_constants_keep_their_bits(element_type, count):
    size = count * element_type.byte_size
    data = np.random.default_rng(count).integers(0, 2 ** min(element_type.bits, 8), size, np.uint8)
    spelled = f"tensor<{count}x{SPELLINGS[element_type]}>"
    elements = data.astype(bool).tolist() if element_type.name == "pred" else f'"0x{data.tobytes().hex()}"'
    module = import_module(f"""func.func @main() -> {spelled} {{
        %0 = stablehlo.constant dense<{str(elements).lower()}> : {spelled}
        return %0 : {spelled} }}""")
    (result,) = run(module)
    assert result.dtype == element_type.dtype and result.tobytes() == data.tobytes()


@pytest.mark.parametrize(
    "name, text, value", [("f32", "2.5", 2.5), ("s4", "-3", -3), ("c64", "(1.0,2.0)", 1 + 2j)]
)
def test_a_splat_is_a_broadcast_scalar(name, text, value):
    spelled = f"tensor<99999x99999x{SPELLINGS[ELEMENT_TYPES[name]]}>"
    module = import_module(f"""func.func @main() -> {spelled} {{
        %0 = stablehlo.constant dense<{text}> : {spelled}
        return %0 : {spelled} }}""")
    constant, broadcast = module.entry.instructions
    assert (constant.attributes["value"].item(), broadcast.opcode) == (value, "broadcast_in_dim")


def test_a_constant_held_as_a_resource():
    module = import_module("""
        func.func @main() -> tensor<3xi16> {
          %0 = stablehlo.constant dense_resource<weights> : tensor<3xi16>
          return %0 : tensor<3xi16> }
        {-# dialect_resources: { builtin: { weights: "0x08000000010002000300" } } #-}""")
    np.testing.assert_array_equal(run(module), [[1, 2, 3]])


def test_donation_and_memory_kinds():
    module = import_module("""
        func.func @main(%a: tensor<4xi32> {jax.buffer_donor = true},
                        %b: tensor<4xf32> {jax.buffer_donor = true},
                        %c: tensor<4xf32> {tf.aliasing_output = 2 : i32, mhlo.memory_kind = "pinned_host"},
                        %d: tensor<9xf32> {jax.buffer_donor = true})
            -> (tensor<4xf32> {mhlo.memory_kind = "device"}, tensor<4xf32>, tensor<4xf32>) {
          return %b, %b, %b : tensor<4xf32>, tensor<4xf32>, tensor<4xf32> }""")
    assert module.aliases == {0: 1, 1: 0, 2: 2}
    assert module.donated_parameters == {0, 1, 2, 3}
    assert (module.parameter_memory_kinds, module.result_memory_kinds) == ({2: "pinned_host"}, {0: "device"})


def test_locations_name_the_users_line():
    def function(x):
        return jax.lax.sin(x)

    (result,) = module_of(function, X).entry.results
    assert result.location == f"{__file__}:{function.__code__.co_firstlineno + 1}"


def _symbolic(function, shape, **options):
    argument = jax.ShapeDtypeStruct(export.symbolic_shape(shape), np.float32)
    return export.export(jax.jit(function), **options)(argument).mlir_module_serialized


SYMBOLIC = {
    "reshape": lambda x: x.reshape(-1)[1:] / x.shape[0],
    "iota": lambda x: jnp.concatenate([x, x]) + jnp.arange(2 * x.shape[0])[:, None],
    "loop": lambda x: jax.lax.scan(lambda total, row: (total + row, total * x.shape[0]), x[0], x)[1],
    "window": lambda x: jnp.cumsum(jnp.pad(x, 1), 0),
    "complex constant": lambda x: (x * 2j).imag,
    "top k": lambda x: jax.lax.top_k(x.T, x.shape[0])[0],
    "gather": lambda x: x[::-1][jnp.array([1, 0])] + jnp.sinh(x).sum(),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_shapes_are_specialised(name):
    source = _symbolic(SYMBOLIC[name], "b, 3")
    for x in (X, np.concatenate([X, X, X[:1]])):
        (result,) = run(import_module(source, [Shape.of(x)]), x)
        np.testing.assert_allclose(result, jax.jit(SYMBOLIC[name])(x), rtol=1e-6)


def test_specialising_keeps_the_sign_of_a_constant_zero():
    source = _symbolic(lambda x: x + 1 / jax.lax.sign(np.float32(-0.0)), "b, 3")
    np.testing.assert_array_equal(run(import_module(source, [Shape.of(X)]), X), [X - np.inf])


@pytest.mark.parametrize("shape", ["b, 3", "2, 3"])
@pytest.mark.parametrize("index, expected", [(0, X + 1), (1, X * 2)])
def test_the_platform_index_is_bound(shape, index, expected):
    def function(x):
        return jax.lax.platform_dependent(x, cuda=lambda x: x + 1, cpu=lambda x: x * 2)

    source = _symbolic(function, shape, platforms=["cuda", "cpu"])
    np.testing.assert_array_equal(
        run(import_module(source, [Shape.of(X)], platform_index=index), X), [expected]
    )


@pytest.mark.parametrize(
    "shapes, message",
    [
        (None, "give example arguments"),
        ([], "takes 1 arguments, not 0"),
        ([Shape(F32, (3, 3))], "Division had remainder 1"),
        ([Shape(F32, (4, 2))], r"argument 0 has the shape f32\[4,2\]"),
        ([Shape(S32, (4, 3))], r"argument 0 has the shape s32\[4,3\]"),
    ],
)
def test_arguments_that_do_not_fit_symbolic_shapes(shapes, message):
    with pytest.raises(InvalidArgumentError, match=message):
        import_module(_symbolic(lambda x: x.reshape(2, -1), "2*b, 3"), shapes)


def _main(line, spelled="tensor<2xf32>"):
    return f"func.func @main(%x: {spelled}) -> {spelled} {{\n{line}\nreturn %x : {spelled} }}"


BAD_SOURCES = {
    "empty": ("", InvalidArgumentError, "function @main"),
    "prose": ("not a module", InvalidArgumentError, "malformed"),
    "binary": (b"\xff\xfe\x00", InvalidArgumentError, "malformed.*byte 2 is not valid utf-16"),
    "Latin-1": ("// é".encode("latin-1"), InvalidArgumentError, "Text is UTF-8.*byte 3 is not valid utf-8"),
    "damage after a mark": (b"\xef\xbb\xbf// \xff", InvalidArgumentError, "byte 6 is not valid utf-8"),
    "UTF-16 with no mark": (_main("").encode("utf-16-le"), InvalidArgumentError, r"order mark.*'\\x00'"),
    "UTF-32": (_main("").encode("utf-32"), InvalidArgumentError, r"Text is UTF-8.*'\\x00'"),
    "bytecode header": (b"ML\xefR\x01", InvalidArgumentError, "malformed"),
    "hlo": ("HloModule m\nENTRY e { ROOT x = f32[] add(y, y) }", InvalidArgumentError, "malformed"),
    "hlo shapes": (
        "HloModule m\nENTRY e { x = f32[2] parameter(0)\nROOT y = f32[3] add(x, x) }",
        InvalidArgumentError,
        "malformed",
    ),
    "hlo that aborts XLA": (
        "HloModule m\nENTRY e { ROOT x = f32[2,3] parameter(1) }",
        InvalidArgumentError,
        "invalid parameter number",
    ),
    "types": (_main("%0 = stablehlo.abs %x : tensor<3xf32>"), InvalidArgumentError, "malformed"),
    "unknown op": (_main("%0 = stablehlo.frobnicate %x"), UnsupportedError, r"2:.*stablehlo\.frobnicate"),
    "lacking op": (
        _main(
            '%t = stablehlo.create_token : !stablehlo.token\n%0 = "stablehlo.outfeed"(%t) : '
            '(!stablehlo.token) -> !stablehlo.token loc("model.py":7:1)'
        ),
        UnsupportedError,
        r"stablehlo\.outfeed.* at model\.py:7",
    ),
    "lacking type": (_main("", "tensor<2x!quant.uniform<i8:f32, 0.5>>"), UnsupportedError, "quant"),
    "odd width": (_main("", "tensor<2xi7>"), UnsupportedError, "i7"),
    "unranked": (_main("", "tensor<*xf32>"), UnsupportedError, r"tensor<\*xf32>"),
    "recursion": (
        _main("%0 = call @main(%x) : (tensor<2xf32>) -> tensor<2xf32>"),
        UnsupportedError,
        "recursive",
    ),
    "declaration": ("func.func private @main()", UnsupportedError, "0 blocks"),
    "einsum": (
        _main(
            '%0 = stablehlo.einsum %x, %y, config = "a,a->" : (tensor<2xf32>, tensor<3xf32>) -> tensor<f32>'
        ).replace("%0", "%y = stablehlo.iota dim = 0 : tensor<3xf32>\n%0"),
        InvalidArgumentError,
        "einsum.*sizes of paired dimensions",
    ),
    "top k": (
        _main(
            "%0:2 = stablehlo.custom_call @mhlo.topk(%x) : (tensor<2xf32>) -> (tensor<5xf32>, tensor<5xi32>)"
        ),
        InvalidArgumentError,
        "k exceeds",
    ),
    "marker": (_main("stablehlo.custom_call @mhlo.erf() : () -> ()"), InvalidArgumentError, "custom_call"),
    "alias": (
        "func.func @main(%x: tensor<f32> {tf.aliasing_output = 3 : i32}) { return }",
        InvalidArgumentError,
        "aliases result 3",
    ),
}


@pytest.mark.parametrize("name", BAD_SOURCES)
def test_bad_input_is_an_error_that_names_it(name):
    source, error, message = BAD_SOURCES[name]
    with pytest.raises(error, match=f"(?s){message}"):
        import_module(source)


def test_bytecode_that_is_not_trusted():
    source = SOURCES["portable artifact"]()
    np.testing.assert_array_equal(run(import_module(source, is_trusted=False), X), [[6, 24]])
    with pytest.raises(InvalidArgumentError, match="malformed"):
        import_module(source[:-9], is_trusted=False)


@pytest.mark.parametrize("form", ["bytecode", "portable artifact"])
def test_a_truncated_file_is_an_error(form):
    source = SOURCES[form]()
    for length in range(5, len(source), 37):
        with pytest.raises(InvalidArgumentError):
            import_module(source[:length])
