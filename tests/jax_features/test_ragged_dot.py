"""`lax.ragged_dot_general` gives what it gives on JAX's own `cpu`, and arrives as an op of its own."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

from tests.support.cpu import whole_numbers
from tests.support.programs import run
from transfer.shape import Shape
from xla_backend.hlo.cost_analysis import estimate_cost
from xla_backend.importer import import_module
from xla_backend.passes.ragged_dot_expander import RaggedDotExpander

X, W = whole_numbers(11, 6), whole_numbers(4, 6, 5)
SIZES = {
    "exact": [3, 1, 5, 2],
    "empty groups": [0, 11, 0, 0],
    "no rows": [0, 0, 0, 0],
    "too few": [2, 0, 3, 1],
    "too many": [6, 4, 9, 3],
    "overlapping": [7, -5, 6, 2],
    "starting below zero": [-3, 8, -20, 30],
    "wrapping around": [2**31 - 1, 2**31 - 1, 5, 4],
}


def on(platform, function, *arguments):
    return jax.device_get(jax.jit(function)(*jax.device_put(arguments, jax.devices(platform)[0])))


def assert_as_on_cpu(platform, function, *arguments):
    compare = functools.partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(compare, on(f"xb_{platform}", function, *arguments), on("cpu", function, *arguments))


def text_for(platform, function, *arguments):
    jax.devices("xb_cpu")
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def opcodes_of(module):
    return {x.opcode for x in module.entry.walk()}


def with_gradients(x, w, sizes):
    y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
    return y, *pull_back(jnp.sign(y))


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_any_sizes_forwards_and_backwards(platform, sizes):
    assert_as_on_cpu(platform, with_gradients, X, W, np.int32(sizes))


def test_vmap(platform):
    sizes = np.int32([SIZES["too few"], SIZES["overlapping"]])
    assert_as_on_cpu(platform, jax.vmap(with_gradients), np.stack([X, -X]), np.stack([W, W[::-1]]), sizes)


def _general(seed):
    """A product with its dimensions in any order, and its operands."""
    dice = random.Random(seed)
    mode = ("rows", "terms", "rows", "terms", "batch")[seed % 5]
    kinds = {
        "batch": "ab"[: dice.randint(mode == "batch", 2)],
        "rows": "mno",
        "terms": "ijk",
        "columns": "xy",
    }
    kinds |= {kind: kinds[kind][: dice.randint(kind == mode, 3)] for kind in ("rows", "terms", "columns")}
    extents = {label: dice.randint(1, 4) for label in "abmnoijkxyg"}
    left = [*kinds["batch"], *kinds["rows"], *kinds["terms"]]
    right = [*kinds["batch"], *kinds["terms"], *kinds["columns"], *("g" if mode == "rows" else "")]
    dice.shuffle(left)
    dice.shuffle(right)
    kinds["rows"] = "".join(label for label in left if label in kinds["rows"])
    ragged = dice.choice(kinds[mode])
    before = kinds["batch"] * (mode != "batch") + kinds[mode].partition(ragged)[0]
    paired = [[[side.index(x) for x in kinds[kind]] for side in (left, right)] for kind in ("terms", "batch")]
    groups = [right.index("g")] if mode == "rows" else []
    numbers = lax.RaggedDotDimensionNumbers(paired, [left.index(ragged)], groups)
    sizes_shape = [extents[label] for label in (before if dice.random() < 0.6 else "") + "g"]
    sizes = np.random.default_rng(seed).integers(-1, 3, sizes_shape, np.int32)
    lhs, rhs = (whole_numbers(*(extents[label] for label in side), seed=seed) for side in (left, right))
    return functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers), lhs, rhs, sizes


@pytest.mark.parametrize("seed", range(15))
def test_any_dimension_numbers(seed):
    function, *arguments = _general(seed)
    expected = on("cpu", function, *arguments)
    np.testing.assert_array_equal(on("xb_cpu", function, *arguments), expected, strict=True)
    module = import_module(text_for("xb_cpu", function, *arguments))
    for form in (module, RaggedDotExpander().run(module)):
        np.testing.assert_array_equal(run(form, *arguments)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("left", "right", "options"),
    [
        (jnp.bfloat16, jnp.bfloat16, {}),
        (np.float16, np.float16, {"preferred_element_type": np.float32}),
        (jnp.bfloat16, np.int8, {"preferred_element_type": np.float32}),
        (np.int8, np.int8, {}),
        (np.uint8, np.int8, {"preferred_element_type": np.int32}),
        (jnp.float8_e4m3fn, jnp.float8_e5m2, {"preferred_element_type": np.float32}),
        (np.bool_, np.bool_, {}),
        (np.float32, np.complex64, {"preferred_element_type": np.complex64}),
    ],
)
def test_element_types(left, right, options):
    function = functools.partial(lax.ragged_dot, **options)
    assert_as_on_cpu("cpu", function, X.astype(int).astype(left), W.astype(right), np.int32(SIZES["too few"]))


def test_complex_numbers(platform):
    x, w = (np.complex64(array + 1j * array[::-1]) for array in (X, W))
    assert_as_on_cpu(platform, lax.ragged_dot, x, w, np.int32(SIZES["overlapping"]))


def test_a_dot_algorithm_rounds_the_operands(device):
    x = X + np.float32(2**-12) * (X != 0)
    sizes = np.int32(SIZES["exact"])
    result = lax.ragged_dot(x, W, sizes, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)
    np.testing.assert_array_equal(result, on("cpu", lax.ragged_dot, X, W, sizes))


@pytest.mark.parametrize(("type", "rows"), [(np.uint32, 11), (np.uint8, 256), (np.int8, 128), (np.int8, 300)])
def test_sizes_of_other_types(type, rows):
    assert_as_on_cpu(
        "cpu", with_gradients, whole_numbers(rows, 6), W, np.array([5, 120, -100, 127]).astype(type)
    )


@pytest.mark.parametrize("shapes", [[(0, 3), (2, 3, 4)], [(5, 0), (2, 0, 4)], [(5, 3), (0, 3, 4)]])
def test_empty_operands(platform, shapes):
    assert_as_on_cpu(platform, with_gradients, *map(np.ones, shapes), np.ones(shapes[1][0], np.int32))


def test_a_nan_stays_in_its_group(platform):
    """Here we part from JAX's masked product, in which zero times NaN spoils every row."""
    sizes = np.int32([3, 0, 4, 2])
    x, w = X.copy(), W.copy()
    x[9:] = w[1] = w[2] = np.nan
    expected = on("cpu", lax.ragged_dot, X, W, sizes).copy()
    expected[3:7] = np.nan
    np.testing.assert_array_equal(on(f"xb_{platform}", lax.ragged_dot, x, w, sizes), expected)


def test_its_work_does_not_grow_with_the_groups():
    module = import_module(text_for("xb_cpu", lax.ragged_dot, X, W, np.int32(SIZES["exact"])))
    assert 0 <= estimate_cost(module.entry)["flops"] - 2 * X.size * W.shape[-1] <= 16


@pytest.mark.parametrize("is_serialized", [False, True])
def test_chlo_ragged_dot_beside_an_op_that_mlir_expands(is_serialized):
    def function(x, w, sizes):
        return *with_gradients(x, w, sizes), lax.nextafter(x, x)

    arguments = X, W, np.int32(SIZES["overlapping"])
    source = text_for("tpu", function, *arguments)
    assert "chlo.ragged_dot" in source
    if is_serialized:
        source = export.export(jax.jit(function), platforms=["tpu"])(*arguments).mlir_module_serialized
    module = import_module(source)
    assert "dot_general" not in opcodes_of(module)
    jax.tree.map(
        np.testing.assert_array_equal, tuple(run(module, *arguments)), on("cpu", function, *arguments)
    )


@pytest.mark.parametrize("target", ["xb_cpu", "tpu"])
def test_an_export_with_any_number_of_rows(target):
    jax.devices("xb_cpu")
    sizes = np.int32(SIZES["too many"])
    rows = jax.ShapeDtypeStruct(export.symbolic_shape("m, 6"), np.float32)
    exported = export.export(jax.jit(with_gradients), platforms=[target])(rows, W, sizes)
    expected = on("cpu", with_gradients, X, W, sizes)
    module = import_module(exported.mlir_module_serialized, [Shape.of(x) for x in (X, W, sizes)])
    jax.tree.map(np.testing.assert_array_equal, tuple(run(module, X, W, sizes)), expected)
    if target == "xb_cpu":
        jax.tree.map(np.testing.assert_array_equal, on(target, exported.call, X, W, sizes), expected)


def test_an_export_whose_other_arrays_have_symbolic_sizes():
    def function(x, other):
        return lax.ragged_dot(x, W, np.int32(SIZES["exact"])) + other.sum()

    jax.devices("xb_cpu")
    other = jax.ShapeDtypeStruct(export.symbolic_shape("m"), np.float32)
    exported = export.export(jax.jit(function), platforms=["xb_cpu", "cpu"])(X, other)
    for platform in exported.platforms:
        np.testing.assert_array_equal(on(platform, exported.call, X, X[0]), on("cpu", function, X, X[0]))
