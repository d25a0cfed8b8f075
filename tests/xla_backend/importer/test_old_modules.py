"""Modules as older versions of JAX and XLA saved them."""

from pathlib import Path

import flatbuffers
import jax
import numpy as np
import pytest

import xla_backend as xb
from tests.support.programs import run
from tests.xla_backend.importer.old_modules import programs
from xla_backend.importer import import_module
from xla_backend.importer.older_jax import forms

FOLDER = Path(programs.__file__).parent
ARGUMENTS = programs.REAL, programs.COMPLEX


def check(executable, name):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(getattr(programs, name.partition("-")[0]))(*ARGUMENTS)
    for result, wanted in zip(jax.tree.leaves(executable(*ARGUMENTS)), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "name",
    [
        "factorize-0.4.18.portable",
        "transform-0.4.18.portable",
        "pool-0.4.18.mlir",
        "pool-0.4.18.mhlo",
        "solve-0.4.38.mlir",
        "invert-0.8.2.export",
    ],
)
def test_results(name):
    check(xb.compile(FOLDER / name), name)


def test_an_optimised_dump_runs_and_can_be_saved(tmp_path):
    name = "pool-0.4.30.optimized"
    executable = xb.compile(FOLDER / name)
    check(executable, name)
    executable.save(tmp_path / "pool.xbx")
    check(xb.load(tmp_path / "pool.xbx", platform="interpreter"), name)


def test_an_artifact_that_names_mlir_as_its_producer():
    name = "transform-0.4.18.portable"
    artifact = (FOLDER / name).read_bytes()
    assert b"StableHLO_v0.9.0" in artifact
    module = import_module(artifact.replace(b"StableHLO_v0.9.0", b"MLIRxxx-trunk"))
    check(lambda *arguments: run(module, *arguments), name)


@pytest.mark.parametrize(
    "name, message",
    [
        ("solve-0.4.18.bytecode", "plain bytecode of MLIR18.* print it as text"),
        ("solve-0.4.38.hlo", "printed without the backend_config of lapack_strsm_ffi"),
    ],
)
def test_what_is_lost_is_named(name, message):
    with pytest.raises(xb.Error, match=message):
        xb.compile(FOLDER / name)


def test_an_export_file_takes_the_arguments_that_its_function_ignores():
    function = jax.jit(lambda key, x, unused, y: x - y, donate_argnums=3)
    key, x = jax.random.key(0), np.float32([5, 7])
    arguments = x, np.zeros((3, 1), np.int8), np.float32([1, 2])
    file = jax.export.export(function, platforms=["tpu", "cpu"])(key, *arguments).serialize()
    assert xb.compile(file)(jax.random.key_data(key), *arguments).tolist() == [4, 5]


def _ducc_descriptor(axis_count, is_forward):
    builder = flatbuffers.Builder()
    axes = builder.CreateNumpyVector(np.arange(axis_count, dtype=np.uint32))
    builder.StartObject(7)
    builder.PrependUOffsetTRelativeSlot(5, axes, 0)
    builder.PrependBoolSlot(6, is_forward, False)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


def _ducc_call(descriptor):
    table, array = f"tensor<{len(descriptor)}xui8>", "tensor<2x4xcomplex<f32>>"
    return f"""func.func @main(%x: {array}) -> {array} {{
        %table = stablehlo.constant dense<{list(descriptor)}> : {table}
        %0 = stablehlo.custom_call @ducc_fft(%table, %x) : ({table}, {array}) -> {array}
        return %0 : {array} }}"""


@pytest.mark.parametrize(
    "axis_count, is_forward, expected", [(1, True, np.fft.fft), (2, False, np.fft.ifft2)]
)
def test_the_descriptor_of_an_fft(axis_count, is_forward, expected):
    x = np.arange(8, dtype=np.complex64).reshape(2, 4) ** 2
    module = import_module(_ducc_call(_ducc_descriptor(axis_count, is_forward)))
    np.testing.assert_allclose(run(module, x), [expected(x)], atol=1e-4)


def test_a_damaged_descriptor_is_refused():
    whole = _ducc_descriptor(1, True)
    table = int.from_bytes(whole[:4], "little")
    damaged = [whole[:size] for size in range(1, len(whole) - 4)]
    damaged += [whole[:at] + b"\xff\xff\xff\x7f" + whole[at + 4 :] for at in (0, table, len(whole) - 8)]
    for descriptor in (*damaged, _ducc_descriptor(0, True), _ducc_descriptor(3, True)):
        with pytest.raises(xb.InvalidArgumentError, match="its descriptor is malformed"):
            import_module(_ducc_call(descriptor))


def _bitcast(source, result):
    return f"""func.func @main(%x: tensor<2x3x4xf32>) -> tensor<4x6xi32> {{
        %0 = mhlo.bitcast %x {{source_layout = dense<{source}> : tensor<3xindex>, {result}}}
            : (tensor<2x3x4xf32>) -> tensor<4x6xi32>
        return %0 : tensor<4x6xi32> }}"""


def test_a_bitcast_keeps_the_stored_bytes():
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    module = import_module(_bitcast([0, 2, 1], "result_layout = dense<[0, 1]> : tensor<2xindex>"))
    np.testing.assert_array_equal(run(module, x), [x.transpose(1, 2, 0).reshape(6, 4).T.view(np.int32)])


def _calling(target):
    return f"""func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {{
        %0 = stablehlo.custom_call @"{target}"(%x) : (tensor<2xf32>) -> tensor<2xf32>
        return %0 : tensor<2xf32> }}"""


REFUSED = {
    "before XLA's optimisations": _bitcast([2, 1, 0], 'xla_shape = "s32[4,6]{1,0:T(8,128)}"'),
    "no permutation": _bitcast([0, 0, 1], "result_layout = dense<[0, 1]> : tensor<2xindex>"),
    "part of XLA's runtime": _calling("__cudnn$convForward"),
    "Python function of the process": _calling("xla_python_cpu_callback"),
    "should take 3 scalars": _calling("lapack_spotrf"),
    "must be known at compile time": _calling("dynamic_ducc_fft"),
    "lower the function for cpu": _calling("cusolver_potrf_ffi"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(xb.Error, match=message):
        xb.compile(REFUSED[message])


@pytest.mark.parametrize(
    "old, new",
    [
        ("strides = dense<1> : tensor<2xi64>", "strides = array<i64: 1, 1>"),
        ("dimensions = dense<> : tensor<0xi64>", "dimensions = array<i64>"),
        ("window_reversal = dense<[true, false]> : tensor<2xi1>", "window_reversal = array<i1: true, false>"),
        ('"strides = dense<1> : tensor<2xi64>"', None),
        ("acme.strides = dense<1> : tensor<2xi64>", None),
    ],
)
def test_lists_of_dimensions_in_old_text(old, new):
    assert forms.with_arrays(old) == (new or old)
