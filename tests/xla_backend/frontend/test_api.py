import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stream_executor
import transfer
import xla_backend as xb
from tests.support.process import run_python
from tests.support.public_interface import signatures
from tests.support.repository import ROOT
from tests.support.tiled_example import tiled_backend

MANUAL = ROOT / "docs" / "api.md"
VECTOR = np.arange(4, dtype=np.float32)
STABLEHLO = """
func.func @main(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %0 = stablehlo.add %x, %y : tensor<4xf32>
  return %0 : tensor<4xf32>
}"""
HLO = """HloModule sum
ENTRY main {
  x = f32[4] parameter(0)
  y = f32[4] parameter(1)
  ROOT z = f32[4] add(x, y)
}"""


def test_the_public_names_and_signatures_are_those_pinned():
    assert signatures() == (ROOT / "tests" / "xla_backend" / "public_interface.txt").read_text().splitlines()


@pytest.mark.parametrize("package", [xb, stream_executor, transfer], ids=lambda package: package.__name__)
def test_the_public_names_are_documented(package):
    for name in package.__all__:
        assert getattr(package, name).__doc__
        assert re.search(rf"`{name}\b", MANUAL.read_text()), name


def test_pytrees_scalars_and_unused_arguments(platform):
    def function(tree, scale, unused):
        return {"y": tree["x"] * scale, "rest": (tree["n"] + 1, None)}

    for form in (function, jax.jit(function, donate_argnums=0)):
        executable = xb.compile(form, {"x": VECTOR, "n": 1}, 2.0, VECTOR, platform=platform)
        result = executable({"x": VECTOR.astype(np.float64)[::-1], "n": 5}, 3, VECTOR)
        assert_array_equal(result["y"], 3 * VECTOR[::-1], strict=True)
        assert result["rest"] == (6, None)


def test_static_arguments_random_keys_and_effects(platform):
    seen = []

    def function(key, count):
        jax.debug.callback(lambda bits: seen.append(bits.tolist()), jax.random.key_data(key), ordered=True)
        return jax.random.split(key, count)

    key = jax.random.key(7)
    keys = xb.compile(jax.jit(function, static_argnums=1), key, 3, platform=platform)(key)
    assert_array_equal(jax.random.key_data(keys), jax.random.key_data(jax.random.split(key, 3)))
    assert seen == [[0, 7]]


def test_every_form_of_a_module(platform, tmp_path):
    (tmp_path / "sum.mlir").write_text(STABLEHLO)
    portable = jax.export.export(jax.jit(jnp.add))(VECTOR, VECTOR).mlir_module_serialized
    for source in (
        STABLEHLO,
        STABLEHLO.encode(),
        HLO,
        portable,
        tmp_path / "sum.mlir",
        f"{tmp_path}/sum.mlir",
    ):
        assert_array_equal(xb.compile(source, platform=platform)(VECTOR, VECTOR[::-1]), [3, 3, 3, 3])


def test_an_export_with_symbolic_shapes_for_several_platforms(platform):
    def function(tree, unused, offset):
        sign = jax.lax.platform_dependent(cpu=lambda: 1.0, tpu=lambda: -1.0)
        return [sign * tree["x"].sum(1) + tree["x"].shape[0] + offset]

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32)
    exported = jax.export.export(jax.jit(function), platforms=["tpu", "cpu"])({"x": rows}, 0, 1.0)
    arguments = {"x": np.ones((3, 2), np.float32)}, 0, 0.5
    assert_array_equal(xb.compile(exported, *arguments, platform=platform)(*arguments), [[5.5] * 3])
    with pytest.raises(xb.InvalidArgumentError, match="example arguments"):
        xb.compile(exported, platform=platform)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((VECTOR,), "takes 2 arguments, not 1"),
        ((VECTOR, VECTOR[:3]), r"argument 1 of main must be f32\[4\], not f32\[3\]"),
        ((VECTOR.astype(np.int32), VECTOR), r"argument 0 of main must be f32\[4\], not s32\[4\]"),
        ((VECTOR, "text"), "argument 1 is no usable array"),
    ],
)
def test_wrong_arguments(platform, arguments, message):
    with pytest.raises(xb.InvalidArgumentError, match=message):
        xb.compile(STABLEHLO, platform=platform)(*arguments)


def test_scalars_and_structures_that_do_not_fit():
    executable = xb.compile(lambda pair: pair[0] + pair[1], (1, 2), platform="interpreter")
    for argument, message in [
        ([1, 2], "structure"),
        ((1.5, 2), r"must be s32\[\]"),
        ((1 << 40, 2), "no usable"),
    ]:
        with pytest.raises(xb.InvalidArgumentError, match=message):
            executable(argument)


@pytest.mark.parametrize(
    ("source", "message"),
    [(42, "cannot compile a int"), ("missing.mlir", "cannot read missing.mlir"), ("func.func {", "")],
)
def test_what_is_no_program(source, message):
    with pytest.raises(xb.InvalidArgumentError, match=message or None):
        xb.compile(source)


def test_a_failing_call_is_an_execution_error(platform):
    executable = xb.compile(lambda x: jax.pure_callback(lambda x: [1, 2][int(x)], x, x), 0, platform=platform)
    with pytest.raises(xb.ExecutionError, match="index out of range"):
        executable(5)
    with pytest.raises(xb.ExecutionError, match="out of memory"):
        xb.compile(lambda x: jnp.broadcast_to(x, (1 << 26, 1 << 26)), 0, platform=platform)(0)


def test_dumps(tmp_path):
    xb.compile(lambda x: jnp.sin(x) + 1, VECTOR, options=xb.Options(dump_dir=tmp_path))
    dumps = sorted(tmp_path.glob("*/*.hlo"))
    assert dumps[0].name == "000.input.hlo" and len(dumps) > 1
    assert all("sine" in dump.read_text() for dump in dumps)


def test_options_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("XLA_BACKEND_THREADS", "3")
    monkeypatch.setenv("XLA_BACKEND_DUMP_DIR", "dumps")
    assert xb.Options.from_environment() == xb.Options(threads=3, dump_dir=Path("dumps"), verify=True)
    for text in ("many", "0"):
        monkeypatch.setenv("XLA_BACKEND_THREADS", text)
        with pytest.raises(xb.InvalidArgumentError, match="XLA_BACKEND_THREADS"):
            xb.Options.from_environment()


def test_a_missing_method_fails_by_name():
    class Incomplete(xb.Compiler):
        def run_hlo_passes(self, module, executor, options):
            return module

    with pytest.raises(xb.InvalidArgumentError, match="Incomplete does not implement run_backend"):
        dataclasses.replace(tiled_backend().BACKEND, compiler=Incomplete)
    with pytest.raises(xb.InvalidArgumentError, match="executor must be a subclass of StreamExecutor"):
        dataclasses.replace(tiled_backend().BACKEND, executor=Incomplete)


def test_one_call_makes_a_jax_platform():
    program = """if True:
        import jax, xla_backend as xb
        from xla_backend.backends.interpreter import BACKEND
        xb.register_backend("mine", BACKEND)
        result = jax.jit(lambda x: 2 * x)(3.0)
        print(result, result.device.platform)
    """
    assert run_python("-c", program, JAX_PLATFORMS="xb_mine").stdout == "6.0 xb_mine\n"


def test_a_registered_backend_with_its_own_layouts():
    xb.register_backend("registered", tiled_backend().BACKEND)
    matrix = np.arange(15, dtype=np.float32).reshape(3, 5)
    executable = xb.compile(lambda x: x @ x.T, matrix, platform="registered")
    assert_array_equal(executable(matrix), matrix @ matrix.T)
    for name, message in [("cpu", "already"), ("Bad-Name", "lower-case")]:
        with pytest.raises(xb.InvalidArgumentError, match=message):
            xb.register_backend(name, tiled_backend().BACKEND)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_executable_keeps_the_numpy_array_that_it_closed_over(dtype, platform, tmp_path):
    weights, x = np.arange(100_000, dtype=dtype), np.ones(100_000, np.float32)
    direct = xb.compile(lambda x: x * weights, x, platform=platform)
    exported = xb.compile(jax.export.export(jax.jit(lambda x: x * weights))(x), platform=platform)
    weights[:] = 7
    direct.save(tmp_path / "saved.xbx")
    for executable in (direct, exported, xb.load(tmp_path / "saved.xbx")):
        np.testing.assert_array_equal(executable(x), np.arange(100_000))


def test_an_executable_outlives_the_jax_arrays_that_it_closed_over():
    weights, keys = jnp.arange(100_000.0), jax.random.split(jax.random.key(0), 1000)
    key_data = np.array(jax.random.key_data(keys))
    executable = xb.compile(lambda x: (x * weights, jax.random.key_data(keys)), 1.0)
    weights.delete()
    keys.delete()
    scaled, data = executable(2.0)
    np.testing.assert_array_equal(scaled, 2 * np.arange(100_000))
    np.testing.assert_array_equal(data, key_data)
