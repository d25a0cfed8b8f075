"""`result_accuracy` is met or refused, however the module spells it."""

import math

import jax
import jax.numpy as jnp
import ml_dtypes
import mpmath
import numpy as np
import pytest
from jax import lax

import xla_backend as xb
from tests.support.accuracy import arguments, reference, ulp_errors
from tests.support.aot.host import call_object
from tests.support.opencl_devices import device_with
from tests.support.programs import module_of
from xla_backend.backends.interpreter import InterpreterCompiler
from xla_backend.passes.result_accuracy import COMPLEX_ULPS, REAL_ULPS
from xla_backend.runtime.registry import get_devices

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ONE_ULP, HIGHEST = lax.Tolerance(ulps=1), lax.AccuracyMode.HIGHEST
(X,) = arguments("tanh", np.float32, 30_000)
ROUNDED_ONCE = 0.501
ONE_ULP_TEXT = "#stablehlo.result_accuracy<ulps = 1, mode = #stablehlo.result_accuracy_mode<TOLERANCE>>"


def tanh_with(accuracy):
    return lambda x: lax.tanh(x, accuracy=accuracy)


def largest_error(result, name="tanh"):
    return ulp_errors(np.asarray(result), reference(name, X)).max()


@pytest.mark.parametrize("platform", ["cpu", "interpreter", "opencl"])
@pytest.mark.parametrize("accuracy", [ONE_ULP, lax.Tolerance(rtol=1e-7), lax.Tolerance(atol=4e-8)])
def test_a_tight_bound_is_met(accuracy, platform):
    assert largest_error(xb.compile(tanh_with(accuracy), X, platform=platform)(X)) < ROUNDED_ONCE


def test_it_is_met_through_jax_in_a_loop(device):
    def in_a_loop(x):
        return lax.map(tanh_with(ONE_ULP), x[None])[0]

    assert largest_error(jax.jit(in_a_loop)(X)) < ROUNDED_ONCE


def test_it_is_met_ahead_of_time_and_once_saved(tmp_path):
    (result,) = call_object(xb.compile_ahead_of_time(tanh_with(ONE_ULP), X), tmp_path, [X], [X])
    assert largest_error(result) < ROUNDED_ONCE
    xb.compile(tanh_with(ONE_ULP), X, platform="interpreter").save(tmp_path / "saved.xbx")
    assert largest_error(xb.load(tmp_path / "saved.xbx", platform="cpu")(X)) < ROUNDED_ONCE
    with pytest.raises(xb.UnsupportedError, match="cannot keep"):
        xb.compile_ahead_of_time(tanh_with(lax.Tolerance(rtol=1e-9)), X)


@pytest.mark.parametrize(
    "accuracy",
    [
        lax.AccuracyMode.DEFAULT,
        HIGHEST,
        lax.Tolerance(ulps=2),
        lax.Tolerance(rtol=2e-7),
        lax.Tolerance(atol=1e-7),
    ],
)
def test_a_bound_that_the_usual_function_keeps_changes_nothing(accuracy):
    result = xb.compile(tanh_with(accuracy), X)(X)
    assert result.tobytes() == xb.compile(lax.tanh, X)(X).tobytes()
    assert 1 < largest_error(result) < 2


@pytest.mark.parametrize(
    ("function", "dtype", "tolerance", "is_kept"),
    [
        (lax.exp, np.float32, {"rtol": 5e-8}, False),
        (lax.exp, np.float32, {"atol": 1.0}, False),
        (lax.exp, np.float32, {"atol": 1e-30, "rtol": 1e-7}, True),
        (lax.log, np.float32, {"atol": 1e-5}, True),
        (lax.log, np.float32, {"atol": 1e-6}, False),
        (lax.exp, np.float64, {"ulps": 1}, False),
        (lax.exp, np.float64, {"ulps": 2}, True),
        (lax.sqrt, np.float64, {"ulps": 1}, True),
        (lax.exp, jnp.bfloat16, {"ulps": 1}, True),
        (lax.exp, jnp.bfloat16, {"rtol": 1e-3}, False),
        (lax.sin, np.float16, {"atol": 1e-3}, True),
        (lax.sin, ml_dtypes.float8_e4m3fn, {"atol": 1e-3}, False),
        (lax.exp, np.complex64, {"ulps": 1}, True),
        (lax.sin, np.complex64, {"atol": 1.0}, False),
        (lax.exp, np.complex128, {"ulps": 1}, False),
        (lax.exp, np.complex128, {"rtol": 1e-14}, True),
    ],
)
def test_which_bounds_are_kept(function, dtype, tolerance, is_kept):
    def program(x):
        return function(x, accuracy=lax.Tolerance(**tolerance))

    with jax.enable_x64():
        x = np.ones(2, dtype)
        if is_kept:
            assert xb.compile(program, x, platform="interpreter")(x).dtype == dtype
            return
        with pytest.raises(xb.UnsupportedError, match=r"test_result_accuracy.py:\d+ may be .* cannot keep"):
            xb.compile(program, x, platform="interpreter")


def test_a_device_without_f64_keeps_only_what_f32_does():
    device = device_with(has_f64=False)
    assert "double" not in device.compile(module_of(tanh_with(lax.Tolerance(ulps=2)), X), xb.Options()).text(
        "kernel"
    )
    with pytest.raises(xb.UnsupportedError, match=r"may be 1\.63 ulps off"):
        device.compile(module_of(tanh_with(ONE_ULP), X), xb.Options(demote_f64=True))


def test_a_backends_own_tolerances_count():
    class Rough(InterpreterCompiler):
        def tolerances(self, executor):
            return xb.Tolerances(ulps={"tanh": 50})

    with jax.enable_x64():
        module = module_of(tanh_with(lax.Tolerance(ulps=10)), np.ones(2))
    with pytest.raises(xb.UnsupportedError, match=r"may be 51\.5 ulps off"):
        Rough().compile(module, get_devices("interpreter")[0].executor, xb.Options())


def hlo(opcode, accuracy):
    shape = f"f32[{X.size}]"
    root = f"ROOT y = {shape} {opcode}(x), result_accuracy={accuracy}"
    return f"HloModule m\nENTRY e {{ x = {shape} parameter(0)\n{root} }}"


def test_hlo_asks_too():
    for opcode in ("tanh", "erf"):
        executable = xb.compile(hlo(opcode, "{tolerance={atol=0,rtol=1e-7,ulps=0}}"))
        assert largest_error(executable(X), opcode) < ROUNDED_ONCE
    result = xb.compile(hlo("sinh", "{tolerance={atol=0,rtol=0,ulps=30}}"))(X)
    assert ulp_errors(result, np.sinh(X.astype(np.float64))).max() <= 30
    with pytest.raises(xb.UnsupportedError, match=r"sinh of f32.* may be 26 ulps off"):
        xb.compile(hlo("sinh", "{tolerance={atol=0,rtol=0,ulps=3}}"))


def test_the_body_of_a_map_asks_too():
    type = f"tensor<{X.size}xf32>"
    executable = xb.compile(f"""func.func @main(%x: {type}) -> {type} {{
      %y = "stablehlo.map"(%x) ({{ ^bb0(%a: tensor<f32>):
        %b = stablehlo.tanh %a {{result_accuracy = {ONE_ULP_TEXT}}} : tensor<f32>
        stablehlo.return %b : tensor<f32> }}) {{dimensions = array<i64: 0>}} : ({type}) -> {type}
      return %y : {type} }}""")
    assert largest_error(executable(X)) < ROUNDED_ONCE


def composite(name):
    type = f"tensor<{X.size}xf32>"
    return f"""
    func.func @main(%x: {type}) -> {type} {{
      %y = stablehlo.composite "{name}" %x {{
        composite_attributes = {{result_accuracy = {ONE_ULP_TEXT}}}, decomposition = @f}} : ({type}) -> {type}
      %unused = chlo.sinh %x : {type} -> {type}
      return %y : {type} }}
    func.func private @f(%x: {type}) -> {type} {{
      %y = chlo.erf %x : {type} -> {type}
      return %y : {type} }}"""


def test_a_composite_asks_too():
    assert largest_error(xb.compile(composite("chlo.erf"))(X), "erf") < ROUNDED_ONCE
    with pytest.raises(xb.UnsupportedError, match=r"acme\.erf .* has no known bound"):
        xb.compile(composite("acme.erf"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["acos", "acosh", "asin", "asinh", "atanh", "cosh", "sinh"])
def test_the_errors_of_functions_that_mlir_expands(name, dtype):
    (x,) = arguments(name, dtype, 30_000)
    with jax.enable_x64():
        result = xb.compile(getattr(lax, name), x)(x)
    errors = ulp_errors(result, getattr(np, name)(x.astype(np.longdouble)))
    assert errors.max() <= REAL_ULPS[name][dtype is np.float64]


def test_complex_logistic_beside_a_pole():
    z = (np.geomspace(1e-12, 1, 50) + 3j * math.pi).astype(np.complex64)
    result = xb.compile(lambda z: lax.logistic(z, accuracy=ONE_ULP), z)(z)
    with mpmath.workprec(200):
        exact = np.array([complex(1 / (1 + mpmath.exp(-mpmath.mpc(complex(x))))) for x in z])
    assert (abs(result - exact) / abs(exact)).max() <= COMPLEX_ULPS["logistic"][0] * np.finfo(np.float32).eps
